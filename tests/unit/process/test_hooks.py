"""The declared hooks, against the libraries that this environment has."""

import json
import subprocess
import sys

from tests.support import REPOSITORY
from tests.support.slices import write_files
from tpunb.cluster.doctor import probing
from tpunb.process import hooks

# Installs the hooks that wait for an import, as a worker does, and then imports every library.
PROBE_ALL = """
import dataclasses, json, logging
from tpunb.cluster import synced_code
from tpunb.cluster.doctor.probing import applies
from tpunb.process import hooks
from tpunb.process.patches import failed_hooks
from tpunb.runtime.widgets.relay import HostWidgets
from tpunb.scripts import libraries, metrics

libraries.start_afresh(), metrics.Taps(), synced_code.send_with_datasets(lambda: None)
HostWidgets(0, "", lambda record: None).install()
applying = [hook for hook in hooks.ALL if applies(hook)]
on_import = [hook.name for hook in applying if hook.is_on]
failures = set(failed_hooks())
for hook in applying:
    hook.install()
failures = [failure.describe() for failure in failures | set(failed_hooks())]
print(json.dumps([[hook.name for hook in applying], on_import, failures]))
"""


def run(code, **options):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_every_hook_whose_library_is_installed_finds_its_names():
    applying, on_import, failures = run(PROBE_ALL, cwd=REPOSITORY)
    assert not failures
    assert {hook.name for hook in hooks.ALL if hook.library in ("JAX", "Python", "IPython")} <= set(applying)
    waiting = hooks.GIN, hooks.OMEGACONF, hooks.WANDB, hooks.TENSORBOARD_X, hooks.TENSORBOARD, hooks.RAY_DATA_CODE
    waiting += hooks.COMM, hooks.KERNEL_COMM, hooks.OUTPUT_WIDGET, hooks.TQDM, hooks.WANDB_DISABLED
    waiting += hooks.TENSORFLOW_SUMMARIES, hooks.TENSORFLOW_1_EVENTS
    assert {hook.name for hook in waiting} & set(applying) <= set(on_import)


def test_hooks_have_names_of_their_own_and_say_what_is_lost_in_a_sentence():
    assert len({hook.name for hook in hooks.ALL}) == len(hooks.ALL)
    assert all(hook.names and hook.loss.endswith(".") for hook in hooks.ALL)


def test_a_scripts_own_gin_is_imported_and_later_scripts_start(tmp_path):
    write_files(tmp_path, {"gin.py": "layers = 5", "omegaconf.py": "", "wandb/run-1/log": ""})
    code = f"""
import sys; sys.path.insert(0, {str(tmp_path)!r})
from tpunb.process.patches import failed_hooks
from tpunb.scripts import libraries
libraries.start_afresh()
import gin, omegaconf
libraries.start_afresh()
print([gin.layers, len(failed_hooks())])
"""
    assert run(code, cwd=REPOSITORY) == [5, 0]


def test_the_doctor_finds_a_name_that_a_library_has_dropped(tmp_path, monkeypatch):
    write_files(
        tmp_path, {"sitecustomize.py": "import cloudpickle; del cloudpickle.cloudpickle._lookup_class_or_track"}
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (failure,) = probing.probe(["cloudpickle", "Python"])
    assert (failure.name, failure.loss) == (hooks.CLASS_IDS.name, hooks.CLASS_IDS.loss)
    assert "no attribute '_lookup_class_or_track'" in failure.cause
