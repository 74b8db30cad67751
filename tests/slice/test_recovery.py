"""Lost hosts and restarts."""

import os
import signal

import psutil
import pytest

import tpunb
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
    with pytest.raises(tpunb.HostLostError, match=f"(?s)Lost host {victim}: .*{cause}.*last words") as caught:
        tpu.run(f"if host == {victim}:\n    print('last words'); {death}\nx.sum()")
    assert caught.value.hosts == (victim,)
    with pytest.raises(tpunb.HostLostError):
        tpu.run("1", hosts=3)
    recovers(tpu)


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
