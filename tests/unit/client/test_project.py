"""Which of a project's files are synced."""

import subprocess

import pytest

from tpunb.client.sync.project import Project


def write(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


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
        assert sorted(name.partition("/")[2] for name, _ in Project(root).files()) == sorted(listed.split())
