"""Asks git for the commit and the uncommitted changes. It writes nothing, and runs none of a repository's programs."""

from __future__ import annotations

import os
import re
import selectors
import subprocess
import time
from pathlib import Path
from typing import Any

from tpunb.model.units import format_bytes
from tpunb.process.redaction import hide
from tpunb.provenance.sources import may_store

SECONDS = 0.5  # for all commands together, as the run's start waits
_MOST_BYTES, _MOST_FILES = 128 * 1024, 200
_ENVIRONMENT = {"GIT_OPTIONAL_LOCKS": "0", "GIT_TERMINAL_PROMPT": "0", "GIT_LITERAL_PATHSPECS": "1"}
_ENVIRONMENT |= {"GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": "none"}  # a partial clone would go to its remote
_SETTINGS = ("core.fsmonitor=", f"core.hooksPath={os.devnull}", "core.quotePath=false", "core.bigFileThreshold=1m")
# Unlike `git diff`, this never refreshes the index.
_DIFF = ("diff-index", "--no-ext-diff", "--no-textconv", "--no-renames", "--no-color", "--ignore-submodules=dirty")


class _NoAnswer(Exception):
    pass


class _Git:
    def __init__(self, root: Path) -> None:
        self.root, self.deadline = root, time.monotonic() + SECONDS
        self.settings = list(_SETTINGS)

    def ask(self, *words: str) -> str:
        """The answer ends soon after `_MOST_BYTES`."""
        command = ["git", *(word for setting in self.settings for word in ("-c", setting)), *words]
        own = {name: value for name, value in os.environ.items() if not re.match("GIT_(?!CONFIG_)", name)}
        quiet: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "stdout": subprocess.PIPE}
        try:
            process = subprocess.Popen(command, cwd=self.root, env=own | _ENVIRONMENT, **quiet)
        except OSError:
            raise _NoAnswer("git can't be started") from None
        assert process.stdout
        answer = b""
        try:
            with selectors.DefaultSelector() as selector:
                selector.register(process.stdout, selectors.EVENT_READ)
                while len(answer) <= _MOST_BYTES:
                    if not selector.select(max(0, self.deadline - time.monotonic())):
                        raise subprocess.TimeoutExpired(command, SECONDS)
                    answer += (piece := os.read(process.stdout.fileno(), 2**16))
                    if not piece and process.wait(SECONDS):
                        raise _NoAnswer(f"`git {words[0]}` failed")
                    if not piece:
                        break
        except subprocess.TimeoutExpired:
            raise _NoAnswer(f"git took over {SECONDS:g} s") from None
        finally:
            process.kill()
            process.stdout.close()
            process.wait()
        return answer.decode(errors="replace")


def describe(place: Path, cuts: list[str], base: str = os.curdir) -> dict[str, Any] | None:
    """Gives None outside a repository. The names of the run's source are relative to `base`."""
    root = next((folder for folder in (place, *place.parents) if os.path.exists(folder / ".git")), None)
    if root is None:
        return None
    git, found = (
        _Git(root),
        dict[str, Any](commit=None, branch=None, uncommitted=None, base=os.path.relpath(base, root)),
    )
    try:
        commit, _, branch = git.ask("rev-parse", "HEAD", "--abbrev-ref", "HEAD").strip().partition("\n")
        found |= {"commit": commit, "branch": None if branch == "HEAD" else branch}
        found["uncommitted"] = _uncommitted(git, commit, cuts)
    except _NoAnswer as cause:
        cuts.append(f"The {'uncommitted changes are' if found['commit'] else 'commit is'} unknown, as {cause}.")
    return found


def _uncommitted(git: _Git, commit: str, cuts: list[str]) -> dict[str, str | None]:
    for driver in set(re.findall(r"(?m)^filter\.(.+)\.\w+$", git.ask("config", "--list", "--name-only"))):
        git.settings += [f"filter.{driver}.{setting}" for setting in ("clean=", "process=", "required=false")]
    counts = [row.split("\t", 2) for row in git.ask(*_DIFF, "--numstat", "-z", commit, "--").split("\0")[:-1]]
    changed = [(name, added != "-") for added, removed, name in counts if (added, removed) != ("0", "0")]
    if len(changed) > _MOST_FILES:
        cuts.append(f"Only the first {_MOST_FILES} files with uncommitted changes are stored.")
    patches: dict[str, str | None] = {name: None for name, _ in changed[:_MOST_FILES]}
    if wanted := [name for name, is_text in changed[:_MOST_FILES] if is_text and may_store(name)]:
        answer = git.ask(*_DIFF, "--patch", commit, "--", *wanted)
        pieces = re.split(r"(?m)^diff --git ", answer)[1:]
        if len(answer.encode()) > _MOST_BYTES:
            pieces.pop()
            cuts.append(
                f"Uncommitted changes are stored up to {format_bytes(_MOST_BYTES)}. Later files are only named."
            )
        names = {f"a/{name} b/{name}": name for name in wanted}
        for piece in pieces:
            if time.monotonic() > git.deadline + SECONDS:
                cuts.append("Hiding secrets in the uncommitted changes took too long. Later files are only named.")
                break
            if (name := names.get(piece.partition("\n")[0])) and "\n@@" in piece:
                patches[name] = _hide_in_patch(piece[piece.find("\n@@") + 1 :], git.root / name)
    return patches


def _hide_in_patch(patch: str, file: Path) -> str | None:
    """Takes its lines from both whole versions without their secrets, as a secret's name may be outside the patch."""
    try:
        new = file.read_bytes().decode(errors="replace").split("\n") if file.is_file() else []
    except OSError:
        return None
    old: list[str] = []
    rows, at = [], 0  # each line of the patch, with its places in the old and the new version
    for line in patch.removesuffix("\n").split("\n"):
        if hunk := re.match(r"@@ \S+ \+(\d+)(,0)?\S* @@", line):  # after which git copies a part of an earlier line
            line, start = hunk[0], int(hunk[1]) - (not hunk[2])
            old += new[at:start]
            at = start
        rows.append((line := line or " ", len(old), at))
        if line[0] in " -":
            old.append(line[1:])
        if line[0] in " +":
            if at >= len(new) or new[at].rstrip("\r") != line[1:].rstrip("\r"):
                return None  # it is a link, or was saved again just now
            at += 1
    old, new = (hide("\n".join(lines), file.suffix == ".py").split("\n") for lines in (old + new[at:], new))
    shown = []
    for line, in_old, in_new in rows:
        if line[0] == "-" or (line[0] == " " and old[in_old] != line[1:]):
            line = line[0] + old[in_old]
        elif line[0] in " +":
            line = line[0] + new[in_new]
        shown.append(line.rstrip("\r") + "\n")
    return "".join(shown)
