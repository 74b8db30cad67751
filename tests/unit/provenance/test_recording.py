"""What is stored of a run's source, variables, repository and packages."""

import dataclasses
import enum
import importlib.metadata
import json
import linecache
import os
import shutil
import subprocess

import numpy as np
import pytest

from tests.support.slices import write_files
from tpunb.client.runs import describing
from tpunb.files.synced import DirectoryId, SyncedPath
from tpunb.protection.pinning.reading import reads_of_cell
from tpunb.provenance import definitions, flags, git, machine, sources
from tpunb.scripts.script import Script


def synced(files, place="/home/p"):
    path = SyncedPath(0, place, ("p",), DirectoryId("", 0, 0), (place,))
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
    assert found["source"] == {"cell": "a", "small.py": "b"} and found["digests"]["secrets.py"] == "[hidden]"
    assert list(found["digests"]) == ["big.py", "secrets.py"]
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


@pytest.mark.parametrize(
    ("line", "stored"),
    [
        ("--data train.json --out results.json --save_to=used.yaml", []),
        ("--config a.json results.json --save_every 9 used.yaml", ["a.json", "results.json", "used.yaml"]),
        ("out=x configs/b.json", ["configs/b.json"]),
        ("--secrets_file .secrets/prod.json --config secrets/prod.yaml --data big.yaml", []),
    ],
)
def test_of_the_files_on_a_command_line_only_settings_are_stored(tmp_path, monkeypatch, line, stored):
    (place := tmp_path / "p").mkdir()
    monkeypatch.chdir(place)
    names = "train.json results.json used.yaml a.json configs/b.json .secrets/prod.json secrets/prod.yaml"
    write_files(place, dict.fromkeys(names.split(), "1") | {"big.yaml": "#" * 496_000})
    files = synced({"t.py": "import model", "model.py": "x = 1\n" * 10_000}, str(place))
    lines = describing.first_lines(Script("t.py", line.split(), False, "0/p/t.py", ""), {}, files)
    entry = json.loads(lines.splitlines()[0])
    parts = entry.get("parts", entry)
    assert list(parts["source"]) == ["t.py", *stored, "model.py"] and bool(parts["cuts"]) == (not stored)


def test_the_usual_values_of_a_config_are_stored_and_the_others_named():
    @dataclasses.dataclass(slots=True)
    class Slots:
        rate: float = 0.1

    config = {"type": np.float32, "dtype": np.dtype("int8"), "kind": enum.Enum("Kind", "ADAM").ADAM, "act": json.dumps}
    config |= {"layers": [(3, 64)], "rates": {100: 0.1}, "long": [0] * 17, "slots": Slots(), "blocks": [{"a": 1}]}
    config |= {"array": np.ones(2), "schedule": lambda step: 1, "data": [0] * 1000}
    assert flags.of_values({"c": config}, cuts := []) == {
        "c.type": "numpy.float32",
        "c.dtype": "int8",
        "c.kind": "Kind.ADAM",
        "c.act": "json.dumps",
        "c.layers": "[[3, 64]]",
        "c.rates.100": "0.1",
        "c.long": str([0] * 17),
        "c.slots.rate": "0.1",
        "c.blocks.0.a": "1",
    }
    assert cuts == ["Only small, plain values are stored, which leaves out c.array, c.schedule and c.data."]
    assert flags.is_setting("dtype", np.float32) and not flags.is_setting("float32", np.float32)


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


def test_a_patch_hides_what_the_source_would(repository, tmp_path):
    def files(value):
        return {
            "a b.py": f'API_KEY = (\n    "hunter{value}"\n)\n',
            "touched.py": f'ACCOUNT_KEY = "{"9f8a" * 30}"' + "\n" * 7 + f"x = {value}\n",
            "sub/c.yaml": "secrets:\n" + "".join(f"  {name}: hunter2\n" for name in "abcde") + f"rate: {value}\n",
            "secrets/prod.yaml": f"db: hunter{value}\n",
        }

    write_files(tmp_path, files(2) | {"gone.py": "password = 'hunter2'\n"})
    repository("add", "."), repository("commit", "-m", "second")
    write_files(tmp_path, files(3))
    (tmp_path / "gone.py").unlink()
    found = git.describe(tmp_path, [], str(tmp_path / "sub"))
    assert found["base"] == "sub" and found["uncommitted"] == {
        "a b.py": '@@ -1,3 +1,3 @@\n API_KEY = (\n-    "[hidden]"\n+    "[hidden]"\n )\n',
        "gone.py": "@@ -1 +0,0 @@\n-password = '[hidden]'\n",
        "secrets/prod.yaml": None,
        "sub/c.yaml": "@@ -4,4 +4,4 @@\n   c: [hidden]\n   d: [hidden]\n   e: [hidden]\n-rate: 2\n+rate: 3\n",
        "touched.py": "@@ -5,4 +5,4 @@\n \n \n \n-x = 2\n+x = 3\n",
    }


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
