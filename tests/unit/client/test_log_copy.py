"""A live run's file, when things happen to it or to its disk."""

import contextlib
import json
import resource
import shutil
import threading

import pytest

from tests.unit.client.test_runs import VERSION_1
from tpunb.client.runs import store
from tpunb.client.runs.log_copy import LogCopy
from tpunb.controller.runs.log import RunLog

HEADER = json.loads(VERSION_1.partition("\n")[0])


class Live:
    """A controller's log, and a notebook's copy of it."""

    def __init__(self, directory):
        self.log, self.lines = RunLog(), []
        self.copy = LogCopy(*store.create(HEADER, directory))

    def grow(self):
        for _ in range(100):
            self.lines.append(b'{"type":"note","text":"%d"}\n' % len(self.lines))
            self.log.append(self.lines[-1])
        self.copy.catch_up(self.log.read, threading.Lock())

    def check(self):
        assert list(self.copy.lines()) == self.lines
        assert store.read_header(self.copy.path)["id"] == HEADER["id"]


@contextlib.contextmanager
def room_for(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


MISHAPS = {
    "the directory is deleted": lambda path: shutil.rmtree(path.parent),
    "it is renamed": lambda path: path.rename(path.with_name("renamed.jsonl")),
    "it gets CRLF": lambda path: path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n")),
    "it gets a BOM": lambda path: path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes()),
    "it is cut short": lambda path: path.write_bytes(path.read_bytes()[:-1000]),
    "it is emptied": lambda path: path.write_bytes(b""),
}


@pytest.mark.parametrize("reattach", [False, True])
@pytest.mark.parametrize("mishap", MISHAPS)
def test_the_file_ends_up_equal_to_the_log(tmp_path, mishap, reattach):
    live = Live(tmp_path / "runs")
    live.grow()
    MISHAPS[mishap](live.copy.path)
    if reattach:
        live.copy = LogCopy(live.copy.path, HEADER)
    live.grow()
    live.check()
    assert live.copy.path == tmp_path / "runs" / "old.jsonl"


def test_another_runs_file_under_the_same_name_is_left_alone(tmp_path):
    live = Live(tmp_path)
    live.grow()
    live.copy.path.write_text(other := VERSION_1.replace('"id":"ab"', '"id":"cd"'))
    live.grow()
    live.check()
    assert (tmp_path / "old.jsonl").read_text() == other


@pytest.mark.parametrize("then", ["there is room", "the user deletes the directory to make room"])
def test_a_full_disk_loses_nothing(tmp_path, then):
    live = Live(tmp_path / "runs")
    with room_for(1000):
        live.grow()
        live.grow()
    assert live.copy.disk_error and live.copy.path.stat().st_size == 1000
    for skipped in (0, 10, 150):
        assert list(live.copy.lines(len(b"".join(live.lines[:skipped])))) == live.lines[skipped:]
    if then != "there is room":
        shutil.rmtree(tmp_path / "runs")
    live.grow()
    assert live.copy.disk_error is None and live.copy.path.read_bytes().partition(b"\n")[2] == b"".join(live.lines)
