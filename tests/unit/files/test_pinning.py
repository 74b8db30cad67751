"""A run on the notebook's own disk reads the files that it started with."""

import importlib
import linecache
import os
import pickle
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from tests.support.slices import write_files
from tpunb.files import pinning
from tpunb.files.mirror import Mirror
from tpunb.files.pinning import pinned
from tpunb.files.synced import DirectoryId, SyncedPath

FILES = {"rate.txt": "1", "pinned_late.py": "n = 1", "pinned_pkg/__init__.py": "n = 1", "pinned_pkg/gone.py": "n = 1"}


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    write_files(project := tmp_path / "project", FILES)
    monkeypatch.chdir(project)
    monkeypatch.syspath_prepend(project)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    mirror = Mirror(tmp_path / "mirror", project)
    path = SyncedPath(0, str(project), ("project",), DirectoryId.of(project), (str(project),))
    mirror.update({f"0/project/{name}": text.encode() for name, text in FILES.items()}, [path])
    yield mirror
    for name in [name for name in sys.modules if name.startswith("pinned_")]:
        del sys.modules[name]


def edit_all():
    write_files(Path.cwd(), {name: text.replace("1", "5") for name, text in FILES.items()})


def test_edits_reach_no_reader_until_the_run_has_ended(mirror):
    edit_all()
    os.remove("pinned_pkg/gone.py")
    notes, source = [], os.path.abspath("pinned_late.py")
    with pinned(mirror, "run", notes.append), open("rate.txt") as file:
        assert (file.read(), Path("rate.txt").read_text(), np.loadtxt("rate.txt")) == ("1", "1", 1)
        modules = [importlib.import_module(name) for name in ("pinned_late", "pinned_pkg", "pinned_pkg.gone")]
        assert [module.n for module in modules] == [1] * 3 and modules[0].__file__ == source
        assert linecache.getline(source, 1) == "n = 1\n"
        kept_open = open
    assert len(notes) == 4 and "rate.txt has changed" in notes[0]
    with kept_open("rate.txt") as file:
        assert (file.read(), importlib.reload(modules[0]).n, linecache.getline(source, 1)) == ("5", 5, "n = 5\n")


@pytest.mark.parametrize(
    "write",
    [
        lambda: Path("rate.txt").write_text("7"),
        lambda: (Path("new").write_text("7"), Path("new").replace("rate.txt")),
        lambda: (os.write(number := os.open("rate.txt", os.O_WRONLY), b"7"), os.close(number)),
        lambda: subprocess.check_call("sleep 0.02; printf 7 > rate.txt", shell=True),
    ],
)
def test_what_the_run_writes_it_reads_back_also_in_a_retry(mirror, write):
    with pinned(mirror, "run", pytest.fail):
        write()
        assert Path("rate.txt").read_text() == "7"
    with pinned(mirror, "run", pytest.fail):
        assert Path("rate.txt").read_text() == "7"


def test_a_file_that_is_opened_for_each_example_is_compared_only_when_it_changes(mirror, monkeypatch):
    compared = []
    monkeypatch.setattr(pinning, "_plain_open", lambda *args, plain=open: compared.append(args) or plain(*args))
    monkeypatch.setattr(pinning, "_SETTLED_NS", 20_000_000)
    time.sleep(0.03)
    with pinned(mirror, "run", lambda _: None):
        assert {Path("rate.txt").read_text() for _ in range(10)} == {"1"} and len(compared) == 2
        subprocess.Popen("printf 5 > rate.txt", shell=True).wait()  # as an editor does
        assert Path("rate.txt").read_text() == "1" and len(compared) == 4


def test_the_patched_functions_pass_for_the_builtins(mirror):
    with pinned(mirror, "run", pytest.fail):
        with type("Reader", (), {"opener": open})().opener("rate.txt") as file:
            assert file.read() == "1"
        assert {os.open, os.rename} <= os.supports_dir_fd and pickle.loads(pickle.dumps(open)) is open
