"""The script that installs tpunb on a host, with the versions that this machine has."""

from __future__ import annotations

import importlib.metadata
import platform
import shlex
from collections.abc import Sequence

from tpunb.cluster.launch.up import NO_INPUT
from tpunb.process.source import archive

LAUNCHER = '"$HOME/.tpunb/tpunb"'
_REQUIRED = (
    "ray[client,data,train]",
    "jax",
    "anywidget",
    "cloudpickle",
    "cryptography",
    "ipykernel",  # for a notebook on one of the hosts
    "ipython",
    "ipywidgets",
    "matplotlib",
    "numpy",
    "pathspec",
    "pillow",
    "protobuf",
    "psutil",
    "xxhash",
)
_IF_INSTALLED = ("flax", "optax", "orbax-checkpoint", "gcsfs", "pandas", "pyarrow", "tqdm")
# pip writes a package's INSTALLER file after it has unpacked the package. Removing the metadata of a package without
# that file makes pip install it again. If the unfinished package is pip itself, the whole environment is made again.
# uv doesn't have every patch release of Python, and a notebook that connects with ray:// needs only the same minor one.
_ENVIRONMENT = """\
python="$PWD/venv-{minor}/bin/python"
for info in venv-{minor}/lib/*/site-packages/*.dist-info; do test -f "$info/INSTALLER" || rm -rf "$info"; done
if ! "$python" -m pip show pip >/dev/null 2>&1 && ! python{minor} -m venv --clear venv-{minor}; then
  python3 -m pip install --quiet --upgrade --target uv uv
  create="uv/bin/uv venv --quiet --clear --seed venv-{minor} --python"
  $create {version} || $create {minor}
fi
"$python" -m pip install --quiet --disable-pip-version-check {packages}
echo "$PWD/src-{digest}" >venv-{minor}/lib/python{minor}/site-packages/tpunb.pth
ln -sfn venv-{minor} venv"""
# The script may be interrupted anywhere, so the source and the launcher get their final names only when complete.
# Hosts may share a home directory, so the files are written only while the lock is held.
_INSTALL = """\
set -e
mkdir -p "$HOME/.tpunb" && cd "$HOME/.tpunb"
exec 9>lock && flock 9
rm -rf source.* staging
trap 'rm -rf source.zip staging' EXIT
cat >source.zip
test "$(wc -c <source.zip)" -eq {size} || {{ echo "{no_input}"; exit 1; }}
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
    version, (digest, source) = platform.python_version(), archive()
    environment = _ENVIRONMENT.format(
        minor=version.rpartition(".")[0], version=version, digest=digest, packages=shlex.join([*_pins(), *packages])
    )
    if python:
        environment = f"python={shlex.quote(python)}"
        if packages:
            environment += f'\n"$python" -m pip install --quiet {shlex.join(packages)}'
    libtpu = "" if python else "UV= ./tpunb install-libtpu --optional"  # an empty UV chooses pip
    return _INSTALL.format(environment=environment, libtpu=libtpu, digest=digest, size=len(source), no_input=NO_INPUT)
