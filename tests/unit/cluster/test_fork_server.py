"""A process from the fork server must be what a fresh interpreter would be, or not be made at all."""

import os
import signal
import tempfile
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tests.support.processes import survivors, wait_until
from tpunb.cluster.local import fork_server


@pytest.fixture(scope="module")
def server():
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:  # a socket's path must be short
        (library := Path(directory, "sitecustomize.py")).touch()
        env = os.environ | {"PYTHONPATH": directory, "TPU_WORKER_ID": "0", "TPU_NAME": "slice"}
        with fork_server.start(address := f"{directory}/forks", env, directory) as process:
            fork_server.connect(address).close()  # so that it has looked at the libraries before a test changes them
            yield SimpleNamespace(address=address, env=env, library=library)
            process.kill()


@pytest.fixture
def fork(server, tmp_path):
    def fork(code, env=server.env):
        with (tmp_path / "out").open("ab") as out:
            launch = fork_server.Launch(code, ["word"], env, str(tmp_path), {1: out.fileno(), 4: out.fileno()})
            return fork_server.fork(fork_server.connect(server.address), launch)

    return fork


def test_it_has_its_own_arguments_environment_directory_and_descriptors(server, fork, tmp_path):
    env = {name: value for name, value in server.env.items() if name != "TPU_NAME"} | {"TPU_WORKER_ID": "3"}
    code = """
import os, sys
print(sys.argv[1:], os.getenv("TPU_WORKER_ID"), os.getenv("TPU_NAME"), os.getcwd(), os.getsid(0) == os.getpid())
print("jax" in sys.modules, "tpunb" in sys.modules)
os.write(4, b"on four")
sys.exit(7)
"""
    assert fork(code, env).wait() == 7
    assert (tmp_path / "out").read_text().splitlines() == [f"['word'] 3 None {tmp_path} True", "True False", "on four"]


def test_its_streams_know_that_they_are_pipes(server):
    read_end, write_end = os.pipe()
    code = "import sys; sys.stdout.reconfigure(encoding='utf-16-le'); print(sys.__stdout__.seekable(), end='')"
    launch = fork_server.Launch(code, [], server.env, None, {1: write_end})
    assert fork_server.fork(fork_server.connect(server.address), launch).wait() == 0
    os.close(write_end)
    with open(read_end, encoding="utf-16-le") as pipe:
        assert pipe.read() == "False"


def test_each_draws_other_random_numbers(fork, tmp_path):
    for _ in range(2):
        assert fork("import random, numpy; print(random.random(), numpy.random.random())").wait() == 0
    assert len(set((tmp_path / "out").read_text().split())) == 4


def test_a_signal_is_its_exit_status(fork):
    (process := fork("import time; time.sleep(600)")).terminate()
    assert process.wait() == -signal.SIGTERM


def test_it_ends_when_its_agent_does(fork):
    process = fork("import time; time.sleep(600)")
    watched = [psutil.Process(process.pid), psutil.Process(process.pid).parent()]
    assert survivors(watched) == watched
    process._monitor.close()
    wait_until(lambda: not survivors(watched))


def test_a_variable_that_imports_may_read_needs_a_fresh_interpreter(server, fork):
    assert fork("pass", server.env | {"JAX_ENABLE_X64": "1"}) is None


def test_a_library_that_has_changed_needs_a_fresh_interpreter(server, fork):
    assert fork("pass").wait() == 0
    status = server.library.stat()
    os.utime(server.library, ns=(status.st_atime_ns, status.st_mtime_ns + 10**9))
    declined = fork("pass") is None
    os.utime(server.library, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert declined


def test_a_new_package_needs_a_fresh_interpreter(server, fork):
    (added := server.library.with_name("zstandard-1.0.dist-info")).mkdir()
    declined = fork("pass") is None
    added.rmdir()
    assert declined


def test_a_server_that_is_gone():
    assert fork_server.connect("/no/such/socket") is None
