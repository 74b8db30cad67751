"""Which of a project's files are synced."""

import subprocess

import pytest

from tests.support.slices import write_files as write
from tpunb.client.sync import watcher
from tpunb.client.sync.project import Project
from tpunb.client.sync.selection import select


def sent(root):
    return sorted(entry.name.partition("/")[2] for entry in Project(root).entries() if entry.kind.is_sent)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_what_is_ignored_is_what_git_ignores(tmp_path, newline):
    names = [
        "a.py",
        "gen_1.py",
        "gen_keep.py",
        "build/b.py",
        "sub/build/c.py",
        "sub/top.py",
        "top.py",
        "sub/d.py",
        "sub/gen_2.py",
        "sub/e/f.py",
    ]
    write(tmp_path / "repo", dict.fromkeys(names, ""))
    rules = {
        ".gitignore": "\ufeffgen_*\n!gen_keep.py\nbuild/\n/top.py\n# d.py\n!\n",
        "sub/.gitignore": "!gen_2.py\ne/**\n",
    }
    write(tmp_path / "repo", {name: text.replace("\n", newline) for name, text in rules.items()})
    subprocess.run(["git", "init", "-q"], cwd=tmp_path / "repo", check=True)
    for root in (tmp_path / "repo", tmp_path / "repo/sub"):
        listed = subprocess.check_output(["git", "ls-files", "-o", "--exclude-standard", "*.py"], cwd=root, text=True)
        assert sent(root) == sorted(listed.split())


def test_a_link_beside_its_target_is_sent_too_and_one_that_leads_back_up_is_not(tmp_path):
    write(tmp_path, {"lib_v2/a.py": ""})
    (tmp_path / "lib").symlink_to("lib_v2")
    (tmp_path / "lib_v2/up").symlink_to("..")
    assert sent(tmp_path) == ["lib/a.py", "lib_v2/a.py"]


def test_a_directory_that_is_asked_for_is_sent_although_git_ignores_it(tmp_path):
    write(tmp_path, {".git/HEAD": "", ".gitignore": "scratch/", "scratch/a.py": ""})
    assert sent(tmp_path) == [] and sent(tmp_path / "scratch") == ["a.py"]


def test_small_files_get_the_room_that_code_leaves_and_the_rest_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {"a.py": 50, "big.yaml": 45, "small.yaml": 10, "rows.csv": 30, "model.npz": 1, "old.py": 1}
    write(tmp_path, {name: "#" * size for name, size in files.items()} | {".gitignore": "old.py"})
    selection = select({0: Project(tmp_path)}, limit=100)
    assert sorted(name.rpartition("/")[2] for name in selection.chosen) == ["a.py", "rows.csv", "small.yaml"]
    assert selection.describe_left_out().splitlines()[1:4] == [
        "  model.npz: not code, settings or a text dataset",
        "  big.yaml: over 1 MiB, or past the limit of all files",
        "  old.py: listed in .gitignore",
    ]


@pytest.mark.parametrize("encoding", ["UTF-16", "UTF-32"])
def test_a_script_in_a_wide_encoding_is_told_to_be(encoding):
    assert f"is saved as {encoding}," in watcher._syntax_error("wide.py", "print(1)".encode(encoding))
    assert "None" not in watcher._syntax_error("wide.py", "print(1)".encode(f"{encoding}-le"))
