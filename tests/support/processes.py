"""Waiting for other processes, and interrupting this one."""

import contextlib
import signal
import socket
import sys
import threading
import time

import psutil
import pytest

import tpunb


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.02)
    return result


def survivors(processes):
    alive = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive


@contextlib.contextmanager
def ctrl_c(when, *delays):
    """Presses Ctrl-C in this process after each delay, counted from when `when()` first holds."""
    over = threading.Event()

    def press():
        wait_until(lambda: over.is_set() or when())
        for delay in delays or (0,):
            if not over.wait(delay):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    thread = threading.Thread(target=press)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _tpunb_children():
    return {child.pid for child in psutil.Process().children() if "tpunb" in " ".join(child.cmdline())}


@contextlib.contextmanager
def refused(message):
    """Expects a ConnectError with that message, which leaves no process behind."""
    before = _tpunb_children()
    with pytest.raises(tpunb.ConnectError, match=message):
        yield
    assert _tpunb_children() <= before


def slow_python(directory, before):
    """An interpreter that first runs a shell command."""
    (python := directory / "python").write_text(f'#!/bin/sh\n{before}\nexec {sys.executable} "$@"')
    python.chmod(0o755)
    return str(python)


def kill_gateway():
    (gateway,) = [child for child in psutil.Process().children() if "tpunb.gateway" in " ".join(child.cmdline())]
    gateway.kill()
    wait_until(lambda: not survivors([gateway]))
