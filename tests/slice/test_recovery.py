"""Lost hosts and restarts."""

import os
import signal
from pathlib import Path

import psutil
import pytest

import tpunb
from tests.slice.test_connection import agent_of
from tests.support.loaders import start_loaders
from tests.support.processes import ctrl_c, survivors, wait_until


def recovers(tpu):
    old = [psutil.Process(host.pid) for host in tpu.info.hosts if psutil.pid_exists(host.pid)]
    tpu.restart(replay=True)
    assert tpu.eval("float(x.sum())") == [2016.0] * len(tpu.info.hosts)
    assert not survivors(old)


@pytest.mark.parametrize(
    ("victim", "death", "cause"),
    [
        (2, "import ctypes; ctypes.string_at(0)", "SIGSEGV"),
        (0, "os._exit(7)", "exited with status 7"),
    ],
)
def test_a_worker_that_dies_in_a_cell(tpu, victim, death, cause):
    crashed, restarted = start_loaders(tpu, victim, 1)
    tpu.run("print('old news')")
    with pytest.raises(tpunb.HostLostError, match=f"(?s)Lost host {victim}: .*{cause}.*last words") as caught:
        tpu.run(f"if host == {victim}:\n    print('last words'); {death}\nx.sum()")
    assert caught.value.hosts == (victim,) and "old news" not in str(caught.value)
    with pytest.raises(tpunb.HostLostError):
        tpu.run("1", hosts=3)
    wait_until(lambda: not crashed.remains())
    recovers(tpu)
    assert not restarted.remains()


def test_the_kernel_would_kill_a_worker_before_its_agent_or_the_controller(tpu):
    def score(pid):
        return int(Path(f"/proc/{pid}/oom_score_adj").read_text())

    assert [score(host.pid) for host in tpu.info.hosts] == [1000] * 4
    assert score(agent_of(tpu, 0).pid) == score(tpu._session.controller_pid) == score(os.getpid())


def test_a_spawned_child_imports_the_workers_tpunb(tpu):
    tpu.run("import multiprocessing\npool = multiprocessing.get_context('spawn').Pool(1)", hosts=0)
    tpu.run("with pool: assert pool.apply(eval, ['__import__(\"tpunb\").__file__']) == tpunb.__file__", hosts=0)


def test_a_worker_killed_between_cells(tpu):
    os.kill(tpu.info.hosts[1].pid, signal.SIGKILL)
    wait_until(lambda: tpu.status().hosts[1].state.startswith("lost"))
    with pytest.raises(tpunb.HostLostError, match="Lost host 1 between cells: .*SIGKILL"):
        tpu.run("1")
    recovers(tpu)


def test_restart_frees_hosts_that_are_stopped_or_hung_in_a_collective(tpu):
    def stopped():
        return psutil.Process(tpu.info.hosts[3].pid).status() == psutil.STATUS_STOPPED

    with pytest.raises(KeyboardInterrupt, match="host 3: running, .*SIGSTOP"), ctrl_c(stopped, 0.5, 0.5):
        tpu.run(f"host == 3 and os.kill(os.getpid(), {signal.SIGSTOP.value}), float(x.sum())", guard=False)
    assert tpu.status().hosts[3].state == "stopped"
    recovers(tpu)
