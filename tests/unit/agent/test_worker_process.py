"""How a worker's end is explained when its container is full. The worker here only sleeps."""

import asyncio
import os
import signal

import pytest

from tests.support.cgroups import fake_container
from tests.support.processes import slow_python
from tpunb.agent.capture import Capture
from tpunb.agent.log_buffer import LogBuffer
from tpunb.agent.sweeper import Sweeper
from tpunb.agent.worker_process import WorkerLaunch, WorkerProcess
from tpunb.transport.blob_store import BlobStore
from tpunb.transport.identity import Identity


@pytest.fixture
def container(tmp_path, monkeypatch):
    return fake_container(tmp_path, monkeypatch, limit=10**6)


def cause_of_exit(directory, act):
    async def watch():
        launch = WorkerLaunch("jax", slow_python(directory, "exec sleep 600"), dict(os.environ), "", None)
        capture, cause = Capture(LogBuffer(), 10, lambda message: None), asyncio.Future()
        worker = WorkerProcess(launch, capture, BlobStore("127.0.0.1", Identity.create()), Sweeper(), cause.set_result)
        try:
            await asyncio.sleep(0.15)  # in which the agent has looked at the container
            assert not cause.done()
            act(worker)
            return await asyncio.wait_for(cause, 30)
        finally:
            await worker.kill()

    return asyncio.run(watch())


@pytest.mark.parametrize(("kills", "words"), [(0, "by another process"), (1, "the host ran out of memory")])
def test_the_kernels_count_tells_why_a_worker_was_killed(container, tmp_path, kills, words):
    def kill(worker):
        container.write("memory.events", f"oom {kills}\noom_kill {kills}")
        os.kill(worker.pid, signal.SIGKILL)

    container.use(10**6)  # the kernel would choose the worker, so the agent leaves that to it
    assert words in cause_of_exit(tmp_path, kill)


def test_the_agent_kills_the_worker_before_the_kernel_kills_the_whole_container(container, tmp_path):
    container.write("memory.oom.group", 1)
    container.use(950_000)
    assert "the host ran out of memory" in cause_of_exit(tmp_path, lambda _: container.use(980_000))
