"""A connection when its processes are stopped or killed, and tpunb's own log."""

import contextlib
import os
import signal

import numpy as np
import psutil
import pytest

import tpunb
from tests.support.processes import ctrl_c, kill_gateway, survivors, wait_until

BIG = 64 * 2**20


@contextlib.contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def agent_of(tpu, rank):
    """From the host's own log, as a simulated worker's parent is the fork server."""
    started = f"agent] Started a worker as process {tpu.info.hosts[rank].pid}."
    (line,) = tpu.logs(rank, internal=True, grep=started)[f"host {rank}"].splitlines()
    return psutil.Process(int(line.partition("[")[2].split()[0]))


def test_a_killed_gateway_costs_nothing(tpu):
    tpu.run("mine = host")
    kill_gateway()
    assert tpu.eval("mine, float(x.sum())") == [(host, 2016.0) for host in range(4)]
    controller = psutil.Process(tpu._session.controller_pid)
    tpu.disconnect()
    wait_until(lambda: not survivors([controller]))


def test_a_stopped_worker_is_named_and_an_interrupted_transfer_leaves_nothing_behind(tpu):
    tpu.run(f"big = np.ones({BIG}, np.uint8)")
    agents = [agent_of(tpu, rank) for rank in (0, 2)]
    before = [agent.memory_info().rss for agent in agents]
    with stopped(tpu.info.hosts[2].pid):
        status = tpu.status()
        assert [host.state for host in status.hosts] == ["idle", "idle", "stopped", "idle"]
        assert "has stopped host 2" in repr(status)

        def has_grown(n):
            return lambda: agents[n].memory_info().rss > before[n] + 0.9 * BIG and tpu.status().running

        with pytest.raises(KeyboardInterrupt, match="host 2: running, .*SIGSTOP"), ctrl_c(has_grown(1), 0.2, 0.5):
            tpu.push({"pushed": np.ones(BIG, np.uint8)})
    tpu.run("pass")
    with (
        stopped(tpu.info.hosts[2].pid),
        pytest.raises(KeyboardInterrupt, match="host 2: running, .*SIGSTOP"),
        ctrl_c(has_grown(0), 0.2, 0.5),
    ):
        tpu.pull("big")
    wait_until(lambda: all(agent.memory_info().rss < old + BIG / 4 for agent, old in zip(agents, before)))
    assert tpu.pull("big").sum() == BIG


def test_a_transfer_with_a_host_that_does_not_answer_names_it(tpu, monkeypatch):
    monkeypatch.setattr("tpunb.transport.link.HANDSHAKE_SECONDS", 1)
    with (
        stopped(agent_of(tpu, 1).pid),
        pytest.raises(tpunb.TpunbError, match="with host 1 broke off .it doesn't answer"),
    ):
        tpu.push({"big": np.ones(2**20)}, hosts=1)


def test_the_internal_log_has_every_process_and_a_workers_survives_its_crash(tpu):
    tpu.run("import logging; logging.getLogger('tpunb').warning('noted on %d', host)")
    with pytest.raises(tpunb.HostLostError):
        tpu.run("if host == 3: os._exit(9)")
    logs = tpu.logs(internal=True)
    assert list(logs) == ["notebook", "controller", "host 0", "host 1", "host 2", "host 3"]
    assert "Connected in" in logs["notebook"] and "exited with status 9" in logs["controller"]
    assert "noted on 3" in logs["host 3"] and "noted on" not in tpu.logs()[3]
