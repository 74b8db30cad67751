"""`tpunb up` and `down` on many hosts from one place, over ssh or gcloud."""

from __future__ import annotations

import importlib.metadata
import json
import platform
import re
import shlex
import subprocess
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tpunb.cluster import tokens
from tpunb.cluster.launch.up import JOINING
from tpunb.model.errors import ConnectError
from tpunb.model.grouping import group_by_value
from tpunb.model.units import count_of
from tpunb.process.source import archive

INSTALL_SECONDS = 1800.0
_AT_ONCE = 64
_LAUNCHER = '"$HOME/.tpunb/tpunb"'
_REQUIRED = (
    "ray[client,data,train]",
    "jax",
    "cloudpickle",
    "cryptography",
    "ipython",
    "ipywidgets",
    "matplotlib",
    "numpy",
    "pathspec",
    "psutil",
    "xxhash",
)
_IF_INSTALLED = ("flax", "optax", "orbax-checkpoint", "gcsfs", "pandas", "pyarrow", "tqdm")
# pip writes a package's INSTALLER file after it has unpacked the package. Removing the metadata of a package without
# that file makes pip install it again. If the unfinished package is pip itself, the whole environment is made again.
_ENVIRONMENT = """\
python="$PWD/venv-{minor}/bin/python"
for info in venv-{minor}/lib/*/site-packages/*.dist-info; do test -f "$info/INSTALLER" || rm -rf "$info"; done
if ! "$python" -m pip show pip >/dev/null 2>&1 && ! python{minor} -m venv --clear venv-{minor}; then
  python3 -m pip install --quiet --upgrade --target uv uv
  uv/bin/uv venv --quiet --clear --seed --python {version} venv-{minor}
fi
"$python" -m pip install --quiet --disable-pip-version-check {packages}"""
# The script may be interrupted anywhere, so the source and the launcher get their final names only when complete.
# Hosts may share a home directory, so the files are written only while the lock is held.
_INSTALL = """\
set -e
mkdir -p "$HOME/.tpunb" && cd "$HOME/.tpunb"
exec 9>lock && flock 9
rm -rf source.* staging
trap 'rm -rf source.zip staging' EXIT
cat >source.zip
mkdir staging
{environment}
if ! test -f src-{digest}/.complete; then
  "$python" -m zipfile -e source.zip staging/src
  touch staging/src/.complete
  test ! -e src-{digest} || mv src-{digest} staging/incomplete
  mv staging/src src-{digest}
fi
printf '#!/bin/sh\\nPYTHONPATH="%s" exec "%s" -P -m tpunb "$@"\\n' "$PWD/src-{digest}" "$python" >staging/tpunb
chmod +x staging/tpunb
mv -f staging/tpunb tpunb
{libtpu}
"$python" -c 'import sys, importlib.metadata as m; print("versions", *sys.version_info[:2], m.version("ray"))'
echo "address $SSH_CONNECTION"
"""
Say = Callable[[str], None]


@dataclass(frozen=True)
class Shell:
    """A way to run a shell script on one host."""

    name: str
    prefix: tuple[str, ...]  # the words of the command that come before the script
    flag: str = ""  # joined to the front of the script, such as "--command="

    def command(self, script: str) -> list[str]:
        return [*self.prefix, f"{self.flag}sh -c {shlex.quote(script)}"]

    def run(self, script: str, data: bytes, seconds: float) -> tuple[bool, str]:
        """Runs the script with `data` as its input. Returns whether it succeeded, and its output or what went wrong."""
        try:
            done = subprocess.run(
                self.command(script), input=data, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=seconds
            )
        except subprocess.TimeoutExpired:
            return False, f"It did not finish within {seconds:g} s."
        except OSError as error:
            return False, f"Can't run {self.prefix[0]} on this machine: {error.strerror}. Install it."
        return done.returncode == 0, done.stdout.decode(errors="replace").strip()


def over_ssh(hosts: str, options: Sequence[str]) -> list[Shell]:
    """Returns one shell per host in the comma-separated `hosts`. Each of `options` is passed to `ssh -o`."""
    names = [name.strip() for name in hosts.split(",")]
    for name in names:
        if not re.fullmatch(r"\w[\w.@:%-]*", name) or names.count(name) > 1:
            raise ConnectError(f"Can't use {name!r} as a host. Give --ssh each once, as in user@host-0,user@host-1.")
    flags = [word for option in (*options, "BatchMode=yes", "ConnectTimeout=15") for word in ("-o", option)]
    return [Shell(name, ("ssh", *flags, name)) for name in names]


def over_gcloud(name: str, zone: str | None, project: str | None, dry_run: bool) -> list[Shell]:
    """Returns one shell per worker of a TPU VM. A dry run doesn't ask gcloud, and has one worker called "N"."""
    if not zone or not re.fullmatch(r"\w[\w@.-]*", name):
        raise ConnectError(f"Can't use --gcloud {name!r} with --zone {zone!r}. Give the TPU's name and its zone.")
    tool = ("gcloud", "compute", "tpus", "tpu-vm")
    where = [f"--zone={zone}"]
    if project:
        where.append(f"--project={project}")
    workers: Sequence[object] = ["N"]
    if not dry_run:
        try:
            describe = [*tool, "describe", name.rpartition("@")[2], *where, "--format=json"]
            done = subprocess.run(describe, capture_output=True, text=True, timeout=120)
            workers = range(len(json.loads(done.stdout)["networkEndpoints"]))
        except (OSError, subprocess.TimeoutExpired) as error:
            raise ConnectError(f"Can't run gcloud: {error}. Install the Google Cloud CLI, or use --ssh.") from None
        except (ValueError, KeyError):
            raise ConnectError(f"gcloud lists no hosts for {name}. Is it READY? {done.stderr.strip()[-600:]}") from None
    return [
        Shell(f"worker {n}", (*tool, "ssh", name, *where, "--quiet", f"--worker={n}"), "--command=") for n in workers
    ]


def _pins() -> list[str]:
    """Returns the requirements for the hosts, pinned to this machine's versions where it has the packages."""
    pins = []
    for requirement in (*_REQUIRED, *_IF_INSTALLED):
        try:
            pins.append(f"{requirement}=={importlib.metadata.version(requirement.partition('[')[0])}")
        except importlib.metadata.PackageNotFoundError:
            if requirement in _REQUIRED:
                pins.append(requirement)
    return pins


def install_script(python: str | None, packages: Sequence[str]) -> str:
    """Returns the script that installs tpunb on a host. The script reads the zipped source from its input.

    If `python` is given, the script uses that interpreter and installs only `packages`. Otherwise it makes a virtual
    environment with this machine's versions.
    """
    version = platform.python_version()
    environment = _ENVIRONMENT.format(
        minor=version.rpartition(".")[0], version=version, packages=shlex.join([*_pins(), *packages])
    )
    if python:
        environment = f"python={shlex.quote(python)}"
        if packages:
            environment += f'\n"$python" -m pip install --quiet {shlex.join(packages)}'
    libtpu = "" if python else "UV= ./tpunb install-libtpu --optional"  # an empty UV chooses pip
    return _INSTALL.format(environment=environment, libtpu=libtpu, digest=archive()[0])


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
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            results = list(pool.map(lambda shell, script: shell.run(script, data, seconds), shells, scripts))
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
            f"{place} TPUNB_HOST_ID={n} {_LAUNCHER} {shlex.join(['up', '--token-stdin', *flags])}" for n in range(count)
        ]
        token = "" if self._dry_run else tokens.find() or tokens.create()
        answers = self._run("Starting Ray (the token is the input)", scripts, token.encode(), seconds + 60)
        heads = [shell.name for shell, answer in zip(self._shells, answers) if answer and JOINING not in answer]
        if len(heads) > 1:
            raise ConnectError(
                f"{' and '.join(heads)} each started a cluster, as they are in different slices. To make them one, "
                "run `tpunb down` with these hosts, and then this again with --method ssh."
            )
        self._say(self._run("Checking", [f"{_LAUNCHER} status --wait {seconds:g}"], b"", seconds + 120)[0])

    def down(self) -> None:
        self._run("Stopping", [f"test ! -x {_LAUNCHER} || {_LAUNCHER} down"] * len(self._shells), b"", 300)
