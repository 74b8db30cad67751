"""Training libraries as they come from their packages, under drivers of our own. `make test-trainers` runs these.

They share their slice, so each also runs after what the others have left in it.
"""

import importlib.util
import json
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import tpunb
from tests.support.plain import curve, run_in_plain_jax
from tests.support.processes import wait_until

if importlib.util.find_spec("tunix") is None:
    pytest.skip("The trainers have an environment of their own", allow_module_level=True)
pytestmark = pytest.mark.timeout(600)

DRIVERS, STEPS = Path(__file__).parent / "drivers", 12
SETTINGS = {"KERAS_BACKEND": "jax", "WANDB_MODE": "disabled", "WANDB_ERROR_REPORTING": "false"}


class Trainer(NamedTuple):
    loss: str  # its name on the dashboard
    weights: str  # the variable that a pause and Stop must name
    first_step: int = 0  # what the trainer calls its first step
    stride: int = 1


TRAINERS = {
    "linen": Trainer("loss", "state"),
    "nnx": Trainer("loss", "model"),
    "equinox": Trainer("loss", "model"),
    "tunix": Trainer("train/loss", "model", first_step=1),
    "keras": Trainer("loss", "model", first_step=1),
    "brax": Trainer("training/total_loss", "training_state", first_step=128, stride=128),
}


@pytest.fixture(scope="module", params=["v4-8", "v4-16"], ids=["one_host", "two_hosts"])
def tpu(request):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in SETTINGS.items():
            patch.setenv(name, value)
        with tpunb.connect(simulate=request.param, separate_disks=True, env=SETTINGS) as tpu:
            yield tpu


def read_notes(path):
    return json.loads(path.read_text())


def outcome(path):
    return {name: read_notes(path)[name] for name in ("losses", "weights")}


def steps_done(run):
    return run.dashboard().figures.done or 0


def start_slowly(tpu, script, notes, gate):
    run = tpu.run_script(script, [notes, "--slow-until", gate], background=True)
    wait_until(lambda: steps_done(run) > 2 or run.state != "running", 300)
    return run


def check_weights_are_named(tpu, run, trainer):
    named = re.search("The newest weights are (.*?)\\.( |$)", " ".join(run.dashboard().text().split()))
    assert named and f"`{trainer.weights}`" in named[1]
    assert "float32" in tpu.sharding(trainer.weights).text()


@pytest.mark.parametrize("name", TRAINERS)
def test_a_trainer_gives_its_plain_results_through_stop_a_pause_and_a_later_run(tpu, name, tmp_path):
    script, trainer, gate = DRIVERS / f"with_{name}.py", TRAINERS[name], tmp_path / "gate"
    run_in_plain_jax([script.name, tmp_path / "plain"], len(tpu.info.hosts), DRIVERS)
    expected = outcome(tmp_path / "plain")
    assert len(expected["losses"]) == STEPS

    stopped = start_slowly(tpu, script, tmp_path / "stopped", gate).stop()
    assert stopped.state == "stopped" and steps_done(stopped) < STEPS
    check_weights_are_named(tpu, stopped, trainer)
    tpu.run("tpunb.forget()")

    paused = start_slowly(tpu, script, tmp_path / "paused", gate).pause()
    assert paused.state == "paused" and steps_done(paused) < STEPS
    check_weights_are_named(tpu, paused, trainer)
    gate.touch()
    assert paused.resume().wait().state == "finished" and outcome(tmp_path / "paused") == expected

    again = tpu.run_script(script, [tmp_path / "again"])
    assert outcome(tmp_path / "again") == expected and again.compare(paused).first_step is None
    assert tpu.pull("float(__import__('jax').jit(lambda x: x * 3.5)(2.0))") == 7

    losses = {trainer.first_step + trainer.stride * n: loss for n, loss in enumerate(expected["losses"])}
    drawn = curve(again, trainer.loss)
    assert len(drawn) > STEPS / 2 and drawn == pytest.approx({step: losses[step] for step in drawn}, 1e-3, 1e-4)

    # Both clocks timed the same steps, so a busy machine moves them together.
    own_seconds = np.median(np.diff(read_notes(tmp_path / "again")["times"]))
    assert steps_done(again) == STEPS and 0.5 < again.dashboard().figures.step_seconds / own_seconds < 2
