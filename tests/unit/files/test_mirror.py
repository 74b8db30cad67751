"""Synced files on a disk that several workers share."""

import os
import py_compile
import random
from concurrent.futures import ThreadPoolExecutor
from importlib.machinery import SourceFileLoader
from pathlib import Path

import pytest

from tpunb.files.mirror import Mirror
from tpunb.files.synced import DirectoryId, SyncedPath
from tpunb.files.working_copy import MANIFEST

PATHS = [SyncedPath(0, "/laptop/project", ("project",), DirectoryId("laptop", 0, 0), ("/laptop/project",))]


@pytest.fixture
def workers(tmp_path):
    (tmp_path / "work").mkdir()
    return [Mirror(tmp_path / "mirror", tmp_path / "work") for _ in range(4)]


def send(worker, files):
    named = {f"0/project/{name}": data for name, data in files.items()}
    return worker.update(worker.changes_in(named, is_whole=True), PATHS)


def files_in(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and path.name != MANIFEST)
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def random_project(generator, directory=Path()):
    """It has so few names that files and directories keep taking each other's places."""
    files = {}
    for name in "ab":
        kind = generator.choice(["nothing", "file", "directory"][: 4 - len(directory.parts)])
        if kind == "file":
            files[str(directory / name)] = generator.randbytes(4)
        elif kind == "directory":
            files |= random_project(generator, directory / name)
    return files


def test_workers_that_take_an_edit_at_one_moment_leave_exactly_its_files(workers, tmp_path):
    generator = random.Random(0)
    with ThreadPoolExecutor(len(workers)) as pool:
        for _ in range(100):
            project = random_project(generator)
            assert list(pool.map(send, workers, [project] * 4)) == [None] * 4
            assert files_in(tmp_path / "mirror/0/project") == files_in(tmp_path / "work") == project


@pytest.mark.parametrize(("missed", "latest"), [("part", "part/new.txt"), ("part/old.txt", "part")])
def test_a_worker_that_an_interrupt_left_behind_can_be_first_to_take_the_next_edit(workers, tmp_path, missed, latest):
    ahead, behind, *_ = workers
    send(ahead, {missed: b"missed"})
    for worker in (behind, ahead):
        send(worker, {latest: b"latest"})
        assert files_in(tmp_path / "mirror/0/project") == {latest: b"latest"}
    assert files_in(tmp_path / "work") == {latest: b"latest"}


def test_a_file_replaces_a_package_in_which_python_left_bytecode(workers, tmp_path):
    send(workers[0], {"part/code.py": b""})
    (cache := tmp_path / "mirror/0/project/part/__pycache__").mkdir()
    (cache / "code.cpython-311.opt-1.pyc").touch()
    send(workers[0], {"part": b"flat"})
    assert files_in(tmp_path / "mirror/0/project") == {"part": b"flat"}


def test_an_original_that_was_edited_within_a_second_is_not_imported_from_its_old_bytecode(tmp_path):
    original = tmp_path / "project" / "rates.py"
    original.parent.mkdir()
    paths = [SyncedPath(0, str(original.parent), ("project",), DirectoryId.of(tmp_path), (str(original.parent),))]
    mirror, found = Mirror(tmp_path / "mirror", tmp_path), []
    for rate in (1, 2):
        original.write_text(f"rate = {rate}")
        os.utime(original, (0, 0))
        mirror.update({"0/project/rates.py": original.read_bytes()}, paths)
        found.append(SourceFileLoader("rates", str(original)).get_code("rates").co_consts[0])
        py_compile.compile(str(original))
    assert found == [1, 2]
