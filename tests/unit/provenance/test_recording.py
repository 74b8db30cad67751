"""What is stored of a run's source, variables, repository and packages."""

import importlib.metadata
import linecache
import os
import shutil
import subprocess

import pytest

from tests.support.slices import write_files
from tpunb.files.synced import DirectoryId, SyncedPath
from tpunb.protection.pinning.reading import reads_of_cell
from tpunb.provenance import definitions, flags, git, machine, sources


def synced(files):
    path = SyncedPath(0, "/home/p", ("p",), DirectoryId("", 0, 0), ("/home/p",))
    return sources.SyncedFiles({f"0/p/{name}": text.encode() for name, text in files.items()}, [path])


def test_a_script_has_the_files_that_it_may_use_and_no_others():
    used = {
        "train.py": "import os, a as unused\nfrom pkg import (\n  b,  # unused\n)\ndef f():\n  import late.c\nopen('x.yaml')",
        "a.py": "importlib.import_module('named'); import train",
        "pkg/__init__.py": "",
        "pkg/b.py": "from .deep.d import *",
        "pkg/deep/d.py": "from .. import e\n@hydra.main(config_path='../../conf')",
        "pkg/e.py": "",
        "late/c.py": "",
        "named.py": "",
        "conf/model/big.yaml": "",
        "x.yaml": "_target_: models.Big",
        "models.py": "# we don't import unused\nopen('results.json', 'w')",
    }
    files = synced(used | dict.fromkeys(["unused.py", "pkg/other.py", "y.yaml", "results.json"], ""))
    found = list(files.read(files.reached_from(["/home/p/train.py"])))
    assert found[0] == "train.py" and sorted(found) == sorted(used)


def test_source_is_bounded_and_what_is_left_out_is_named():
    cuts, files = [], {"big.py": b"#" * sources.MOST_BYTES, "small.py": b"b", "secrets.py": b"A = 'hunter2'"}
    found = sources.stored({"cell": "a"}, files, cuts)
    assert found["source"] == {"cell": "a", "small.py": "b"} and list(found["digests"]) == ["big.py"]
    assert "big.py" in cuts[0] and "secrets.py" in cuts[1]


def test_a_cell_has_the_functions_and_the_plain_variables_that_it_reads(monkeypatch):
    earlier = """
import argparse, functools
rate, unread, step, weights = 0.1, 5, 99, list(range(1000))
config = argparse.Namespace(sizes=(2, 3), inner={"name": "a"})
class Model:
    width = 8
    def apply(self): return config
def make(decay):
    @functools.cache
    def update(): return rate * decay, Model().apply(), weights
    return update
update = make(0.5)
def unused(): return unread
"""
    monkeypatch.setitem(linecache.cache, "<earlier>", (0, None, earlier.splitlines(True), "<earlier>"))
    exec(compile(earlier, "<earlier>", "exec"), namespace := {"__name__": "__main__"})
    cell = "for step in range(3):\n    print(step, update())"
    variables, found = definitions.describe({"cell": cell}, reads_of_cell(cell, namespace), namespace, synced({}), [])
    assert variables == {
        "rate": "0.1",
        "config.sizes": "[2, 3]",
        "config.inner.name": "'a'",
        "Model.width": "8",
        "update.decay": "0.5",
    }
    assert list(found["source"]) == ["cell", "def make.<locals>.update", "def Model.apply"]
    assert found["source"]["def Model.apply"] == "def apply(self): return config\n"


def test_the_forms_of_flags():
    line = "a.yaml --lr -1e-3 --dims 1 2 -v --b=c=d e.f=1 last"
    assert flags.of_command_line(line.split()) == {
        "argument 1": "a.yaml",
        "--lr": "-1e-3",
        "--dims": "1 2",
        "-v": "",
        "--b": "c=d",
        "e.f": "1",
        "argument 2": "last",
    }


def test_the_versions_are_those_of_the_packages_metadata():
    packages = machine.describe()["packages"]
    for name in ("numpy", "ray", "typing-extensions", "ipython"):
        assert packages[name] == importlib.metadata.version(name)


@pytest.fixture
def repository(tmp_path, monkeypatch):
    if not shutil.which("git"):
        pytest.skip("needs git")
    monkeypatch.setattr(git, "SECONDS", 60)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)

    def run(*words):
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@b", *words]
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout.strip()

    write_files(tmp_path, dict.fromkeys(["a b.py", "touched.py", "sub/c.yaml", ".env", "book.ipynb"], "x = 1\n"))
    run("init", "-b", "trunk"), run("add", "."), run("commit", "-m", "first")
    return run


def test_the_commit_and_the_changes_are_stored_without_secrets(repository, tmp_path):
    repository("remote", "add", "origin", "https://me:hunter2@example.com/a")
    edits = {"a b.py": "x = 2\n", "touched.py": "x = 1\n", "sub/c.yaml": "token: hunter2\n", "book.ipynb": "hunter2"}
    write_files(tmp_path, edits | {".env": "A=hunter2\n"})
    os.utime(tmp_path / "touched.py", (1, 1))
    found = git.describe(tmp_path / "sub", cuts := [])
    assert (found["commit"], found["branch"], cuts) == (repository("rev-parse", "HEAD"), "trunk", [])
    assert sorted(found["uncommitted"]) == [".env", "a b.py", "book.ipynb", "sub/c.yaml"]
    assert found["uncommitted"]["a b.py"] == "@@ -1 +1 @@\n-x = 1\n+x = 2\n" and "hunter2" not in str(found)


def test_git_runs_none_of_the_repositorys_programs_and_writes_nothing(repository, tmp_path):
    program = tmp_path / "program"
    write_files(tmp_path, {"program": f"#!/bin/sh\ntouch {tmp_path}/ran\n", ".gitattributes": "* diff=d filter=f\n"})
    program.chmod(0o755)
    shutil.copy(program, tmp_path / ".git/hooks/post-index-change")
    for name in ("core.fsmonitor", "diff.external", "diff.d.command", "diff.d.textconv", "filter.f.clean"):
        repository("config", name, str(program))
    write_files(tmp_path, {"a b.py": "x = 2\n"})
    os.utime(tmp_path / "touched.py", (1, 1))
    index = (tmp_path / ".git/index").read_bytes()
    assert list(git.describe(tmp_path, [])["uncommitted"]) == ["a b.py"]
    assert not (tmp_path / "ran").exists() and (tmp_path / ".git/index").read_bytes() == index


def test_a_large_change_is_cut_between_files(repository, tmp_path):
    write_files(tmp_path, {"a b.py": "x = 2\n", "touched.py": "y = 1\n" * 100_000})
    found = git.describe(tmp_path, cuts := [])["uncommitted"]
    assert found["a b.py"] and found["touched.py"] is None and "only named" in cuts[0]


@pytest.mark.parametrize(
    ("program", "cause"), [(None, "can't be started"), ("exit 128", "failed"), ("exec /bin/sleep 600", "took over")]
)
def test_without_an_answer_the_commit_is_unknown(tmp_path, monkeypatch, program, cause):
    (tmp_path / ".git").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(git, "SECONDS", 0.05 if cause == "took over" else 60)
    if program:
        (tmp_path / "git").write_text(f"#!/bin/sh\n{program}\n")
        (tmp_path / "git").chmod(0o755)
    assert git.describe(tmp_path, cuts := [])["commit"] is None and cause in cuts[0]
