"""Ending the process that owns a local cluster."""

import os
import subprocess

from tests.support.processes import wait_until
from tpunb.process.entry_points import SUPERVISOR

STUBBORN_IMPORT = """
import pathlib, time
while True:
    try:
        pathlib.Path(__file__).with_name("importing").touch()
        time.sleep(600)
    except BaseException:
        pass
"""


def test_sigterm_ends_it_even_inside_an_import_that_swallows_exceptions(tmp_path):
    (tmp_path / "ray.py").write_text(STUBBORN_IMPORT)
    (directory := tmp_path / "cluster").mkdir()
    command = SUPERVISOR.command(str(directory))
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(tmp_path)}) as supervisor:
        try:
            wait_until((tmp_path / "importing").exists)
            supervisor.terminate()
            assert supervisor.wait(30) == 0 and not directory.exists()
        finally:
            supervisor.kill()
