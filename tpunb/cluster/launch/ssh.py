"""`tpunb up` and `down` on many hosts from one place, over ssh or gcloud."""

from __future__ import annotations

import importlib.metadata
import platform
import re
import shlex
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from tpunb.cluster import tokens
from tpunb.cluster.launch.installing import LAUNCHER, install_script
from tpunb.cluster.launch.shells import Shell
from tpunb.cluster.launch.up import JOINING, NO_HEAD, NO_INPUT
from tpunb.model.errors import ConnectError
from tpunb.model.grouping import group_by_value
from tpunb.model.units import count_of
from tpunb.process.source import archive

INSTALL_SECONDS = 1800.0
_AT_ONCE = 64
Say = Callable[[str], None]


class Hosts:
    """A group of hosts on which tpunb is started or stopped together. A dry run only prints the commands."""

    def __init__(self, shells: list[Shell], dry_run: bool, say: Say) -> None:
        self._shells, self._dry_run, self._say = shells, dry_run, say

    def _run(self, doing: str, scripts: Sequence[str], data: bytes, seconds: float) -> list[str]:
        """Runs the first script on the first host, and so on, and returns their outputs.

        There may be fewer scripts than hosts. Once all scripts have ended, one ConnectError reports every failure.
        """
        shells = self._shells[: len(scripts)]
        comment_mark = "# " if self._dry_run else ""
        self._say(f"{comment_mark}{doing} on {count_of(len(shells), 'host')}.")
        if self._dry_run:
            for shell, script in zip(shells, scripts):
                self._say(shlex.join(shell.command(script)))
            return [""] * len(shells)

        def run(shell: Shell, script: str) -> tuple[bool, str]:
            is_ok, text = shell.run(script, data, seconds)
            return shell.run(script, data, seconds) if not is_ok and NO_INPUT in text else (is_ok, text)

        with ThreadPoolExecutor(_AT_ONCE) as pool:
            results = list(pool.map(run, shells, scripts))
        if failed := {position: text[-1200:] for position, (is_ok, text) in enumerate(results) if not is_ok}:
            reports = (
                f"{', '.join(shells[n].name for n in positions)}:\n{text}".replace("\n", "\n    ")
                for text, positions in group_by_value(failed).items()
            )
            heading = f"{doing} failed on {len(failed)} of {count_of(len(shells), 'host')}. A rerun is safe."
            raise ConnectError("\n  ".join([heading, *reports]))
        return [text for _, text in results]

    def up(self, flags: list[str], python: str | None, packages: Sequence[str], seconds: float) -> None:
        """Installs tpunb on every host, runs `tpunb up` there with `flags`, and prints the cluster's status."""
        count = len(self._shells)
        if hint := self._shells[0].hint:
            self._say(hint)
        self._run("Logging in", ["true"], b"", 300)  # alone, as gcloud hands out its key on first use
        script = install_script(python, packages)
        answers = self._run("Installing (tpunb's source is the input)", [script] * count, archive()[1], INSTALL_SECONDS)
        ours = " ".join([*platform.python_version_tuple()[:2], importlib.metadata.version("ray")])
        for shell, answer in zip(self._shells, answers):
            match = re.search(r"(?m)^versions (\d+) (\d+) (\S+)", answer)
            if match and " ".join(match.groups()) != ours:
                raise ConnectError(
                    f"{shell.name} has Python {match[1]}.{match[2]} and Ray {match[3]}, and this machine has Python "
                    f"{ours.replace(' ', '.', 1).replace(' ', ' and Ray ')}. Drop --python, to have them installed."
                )
        first = re.search(r"(?m)^address \S+ \S+ (\S+)", answers[0])  # where its ssh server was reached
        place = f"TPUNB_FIRST_HOST={shlex.quote(first[1] if first else 'FIRST_HOST')} TPUNB_HOST_COUNT={count}"
        scripts = [
            f"{place} TPUNB_HOST_ID={n} {LAUNCHER} {shlex.join(['up', '--token-stdin', *flags])}" for n in range(count)
        ]
        token = "" if self._dry_run else tokens.find() or tokens.create()
        answers = self._run("Starting Ray (the token is the input)", scripts, token.encode(), seconds + 60)
        heads = [shell.name for shell, answer in zip(self._shells, answers) if answer and JOINING not in answer]
        if len(heads) > 1:
            raise ConnectError(
                f"{' and '.join(heads)} each started a cluster, as they are in different slices. To make them one, "
                "run `tpunb down` with these hosts, and then this again with --method ssh."
            )
        if all(NO_HEAD in answer for answer in answers):
            raise ConnectError(
                f"These hosts are waiting for a head elsewhere, and will join it once it is up:\n{answers[0]}\n"
                "If this is one slice of several, run this for slice 0 too. To use it alone, run `tpunb down` with "
                "these hosts, and then this again with --method ssh."
            )
        self._say(self._run("Checking", [f"{LAUNCHER} status --wait {seconds:g}"], b"", seconds + 120)[0])

    def down(self) -> None:
        self._run("Stopping", [f"test ! -x {LAUNCHER} || {LAUNCHER} down"] * len(self._shells), b"", 300)
