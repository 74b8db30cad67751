"""What `tpunb up --ssh` installs."""

import io
import os
import platform
import re
import subprocess
import sys
import tomllib
import zipfile

import pytest

from tests.support import REPOSITORY
from tpunb.cluster.launch import installing
from tpunb.cluster.launch.up import NO_INPUT
from tpunb.process.source import archive


def test_up_installs_every_dependency():
    needed = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["dependencies"]
    script = installing.install_script(None, [])
    assert all(re.search(rf" '?{re.match('[a-z]+', name)[0]}[\[= ]", script) for name in needed), script


@pytest.fixture
def folder(tmp_path):
    """`~/.tpunb` under a temporary home directory."""
    (tmp_path / ".tpunb").mkdir()
    return tmp_path / ".tpunb"


def install(folder, source=None):
    """Runs the real script. It is given a Python, so it installs no packages."""
    command = ["sh", "-c", installing.install_script(sys.executable, [])]
    env = os.environ | {"HOME": str(folder.parent)}
    return subprocess.run(
        command, input=archive()[1] if source is None else source, env=env, capture_output=True, timeout=60
    )


def assert_installed(folder):
    digest, source = archive()
    with zipfile.ZipFile(io.BytesIO(source)) as files:
        for name in files.namelist():
            assert (folder / f"src-{digest}" / name).read_bytes() == files.read(name)
    assert {path.name for path in folder.iterdir()} == {"lock", f"src-{digest}", "tpunb"}
    assert os.access(folder / "tpunb", os.X_OK)


def test_an_install_repairs_what_an_interrupted_one_left(folder):
    package = folder / f"src-{archive()[0]}" / "tpunb"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("# cut short")
    (folder / "source.12345").write_bytes(b"PK")
    (folder / "tpunb").write_text("#!/bin/s")
    done = install(folder)
    assert done.returncode == 0, done.stderr
    assert_installed(folder)


def test_a_rerun_is_safe_after_unzipping_fails_halfway(folder):
    damaged = bytearray(archive()[1])
    with zipfile.ZipFile(io.BytesIO(damaged)) as files:
        damaged[files.infolist()[-1].header_offset] ^= 0xFF
    assert install(folder, bytes(damaged)).returncode != 0
    assert not [*folder.glob("src-*"), *folder.glob("source.*")]
    assert install(folder).returncode == 0
    assert_installed(folder)


def test_a_rerun_keeps_a_complete_source_directory(folder):
    assert install(folder).returncode == 0
    witness = folder / f"src-{archive()[0]}" / "witness"
    witness.touch()
    assert install(folder).returncode == 0
    assert witness.exists()


def test_an_input_that_was_cut_short_is_named(folder):
    done = install(folder, b"")
    assert done.returncode and done.stdout.decode().strip() == NO_INPUT


def test_a_patch_release_that_uv_lacks_gives_way_to_another_and_a_notebook_finds_tpunb(folder, monkeypatch):
    """The host's own Python is too old. Its pip and uv are stand-ins, as they would download."""
    minor = "{}.{}".format(*sys.version_info)
    uv = f"""[ "$7" = {minor} ] || exit 2
{sys.executable} -m venv --without-pip "$5" && touch "$5/lib/python{minor}/site-packages/pip.py"
"""
    for path, script in {f"bin/python{minor}": "exit 1", "bin/python3": "", "uv/bin/uv": uv}.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(f"#!/bin/sh\n{script}")
        (folder / path).chmod(0o755)
    monkeypatch.setattr(platform, "python_version", lambda: f"{minor}.2")
    script = installing.install_script(None, []).partition("UV= ./tpunb")[0]
    env = {"HOME": str(folder.parent), "PATH": f"{folder}/bin:/usr/bin:/bin"}
    subprocess.run(["sh", "-c", script], input=archive()[1], env=env, check=True)
    code = "import importlib.util; print(importlib.util.find_spec('tpunb').origin)"
    found = subprocess.check_output([folder / "venv/bin/python", "-c", code], cwd="/", env=env, text=True)
    assert found == f"{folder}/src-{archive()[0]}/tpunb/__init__.py\n" and "ipykernel" in script
