"""`tpunb install-libtpu`, with the real installers and an index on loopback that serves or refuses a stand-in."""

import functools
import http.server
import os
import shutil
import subprocess
import sys
import sysconfig
import threading
import venv
from pathlib import Path

import pip
import psutil
import pytest

from tests.support import REPOSITORY
from tests.support.packages import metadata, write_wheel
from tpunb.planning.libtpu import libtpu_exists_here

pytestmark = pytest.mark.skipif(not libtpu_exists_here(), reason="libtpu exists only for Linux on x86-64")
UV = shutil.which("uv", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")


class Index(http.server.SimpleHTTPRequestHandler):
    def send_error(self, *args):
        super().send_error(403)

    def log_message(self, *args):
        pass


@pytest.fixture(params=["pip", pytest.param("uv", marks=pytest.mark.skipif(not UV, reason="uv is not installed"))])
def install(request, tmp_path):
    """Runs the command in a new environment whose JAX wants libtpu 0.0.42. The index serves `tmp_path`."""
    venv.create(home := tmp_path / "venv", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    (packages / "jax-1.0.dist-info").mkdir()
    (packages / "jax-1.0.dist-info/METADATA").write_text(metadata("jax", "1.0", ['libtpu==0.0.42.*; extra == "tpu"']))
    for source in (Path(pip.__file__).parent, Path(psutil.__file__).parent, REPOSITORY / "tpunb"):
        (packages / source.name).symlink_to(source)
    if request.param == "uv":
        (home / "bin/uv").symlink_to(UV)
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Index, directory=tmp_path)) as index:
        threading.Thread(target=index.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{index.server_port}"
        env = {"PATH": str(home / "bin"), "HOME": str(home), "PIP_CONFIG_FILE": os.devnull, "UV_NO_CONFIG": "1"}
        env |= {"PIP_INDEX_URL": url, "UV_DEFAULT_INDEX": url, "PIP_DISABLE_PIP_VERSION_CHECK": "1"}

        def run(*flags, chips=()):
            code = f"from tpunb import cli; from tpunb.cluster.detect import machine; machine.chip_paths = lambda: {chips}; cli.main()"
            command = [home / "bin/python", "-c", code, "install-libtpu", *flags]
            done = subprocess.run(
                command, env=env, cwd=home, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
            )
            return done.returncode, [line for line in done.stdout.splitlines() if not line.startswith("Looking in")]

        yield run
        index.shutdown()


def test_it_installs_the_version_that_jax_was_built_for(install, tmp_path):
    (tmp_path / "libtpu").mkdir()
    for version in ("0.0.42.1", "0.0.55"):
        write_wheel(tmp_path / "libtpu", "libtpu", version)
    status, lines = install()
    assert status == 0 and lines[-1] == "libtpu 0.0.42.1 is installed." and len(lines) > 1
    assert install() == (0, ["libtpu 0.0.42.1 is installed."])


def test_a_refusal_is_one_line_and_an_error_only_where_it_matters(install):
    status, (line,) = install("--optional")
    assert status == 0 and "did not supply libtpu==0.0.42.*" in line and "%tpu_plan won't work" in line
    assert install() == (1, [f"tpunb: {line}"])
    status, (line,) = install("--optional", chips=["/dev/accel0"])
    assert status == 1 and "TPU chips need libtpu" in line


@pytest.mark.parametrize("install", ["pip"], indirect=True)
def test_another_failure_is_not_blamed_on_the_index(install, tmp_path):
    (tmp_path / "libtpu").mkdir()
    write_wheel(tmp_path / "libtpu", "libtpu", "0.0.42").write_text("cut off")
    status, lines = install()
    assert status == 1 and "pip failed" in lines[-1] and "invalid" in lines[-1]
