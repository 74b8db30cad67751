"""`%tpu_run` with the libraries that scripts use for their flags, their checkpoints and their logs."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

import tpunb
from tests.support.plain import curve, read_scalars, run_in_plain_jax
from tests.support.processes import wait_until
from tests.support.slices import write_files as write

OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
PARSERS = {
    "absl": (
        "import jax, defined\nfrom absl import app, flags\nflags.DEFINE_string('other', 'a', '')\njax.config.config_with_absl()\n"
        "def main(_): global rate; rate = flags.FLAGS.rate\napp.run(main)",
        "--rate=5",
    ),
    "ml_collections": (
        "from absl import app\nfrom ml_collections import config_flags\nCONFIG = config_flags.DEFINE_config_file('config', 'settings.py')\n"
        "def main(_): global rate; rate = CONFIG.value.rate\napp.run(main)",
        "--config.rate=5",
    ),
    "hydra": (
        "import hydra, omegaconf\nomegaconf.OmegaConf.register_new_resolver('same', int)\n@hydra.main('conf', 'base', '1.3')\n"
        "def main(config): global rate; rate = config.used\nmain()",
        "rate=5",
    ),
    "tyro": ("import tyro\ndef main(rate: int = 1): return rate\nrate = tyro.cli(main)", "--rate=5"),
    "gin": (
        "import gin, sys\n@gin.configurable\ndef make(rate=1): return rate\ngin.parse_config_files_and_bindings(['conf/a.gin'], sys.argv[1:])\nrate = make()",
        "make.rate=5",
    ),
}
BESIDE = {
    "defined.py": "from absl import flags\nflags.DEFINE_integer('rate', 1, '')",
    "settings.py": "import ml_collections\ndef get_config(): return ml_collections.ConfigDict({'rate': 1})",
    "conf/base.yaml": "rate: 1\nused: ${same:${rate}}",
    "conf/a.gin": "# nothing",
}


@pytest.fixture(scope="module")
def connected():
    with tpunb.connect(simulate="v4-16", separate_disks=True, env=OFFLINE) as tpu:
        yield tpu


@pytest.fixture
def tpu(connected, tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    yield connected
    connected.sync(off=True)


def read_wandb(directory):
    """The rows that an offline run has logged, and its project."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = Path(directory).glob("offline-run-*/*.wandb")
    data, position, records = path.read_bytes(), 7, []
    while position < len(data):  # LevelDB's log format; these files are shorter than one of its blocks
        size = int.from_bytes(data[position + 4 : position + 6], "little")
        records.append(Record.FromString(data[position + 7 : (position := position + 7 + size)]))
    rows = [
        {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in r.history.item} for r in records
    ]
    return [row for row in rows if row], next(record.run.project for record in records if record.HasField("run"))


@pytest.mark.parametrize("library", PARSERS)
def test_flags_work_and_are_forgotten_by_the_next_run(tpu, library):
    script, setting = PARSERS[library]
    write(Path.cwd(), BESIDE | {"go.py": script})
    tpu.run("mine = []")  # which keeps the workers
    for args, rate in ([setting], 5), ([], 1), ([setting], 5):
        tpu.run_script("go.py", args)
        assert tpu.eval("rate") == [rate] * 2


def test_a_flax_script_gives_the_losses_of_plain_jax_through_a_pause_a_preemption_and_a_resume(tpu, tmp_path, capsys):
    shutil.copy(Path(__file__).parents[1] / "scripts/nnx_train.py", "train.py")
    run_in_plain_jax(["train.py", f"--workdir={tmp_path}/plain", "--steps=60", "--save_every=50"], 2, Path.cwd())
    expected = read_scalars(tmp_path / "plain/logs", "train/loss")
    flags = [f"--workdir={tmp_path}/ours", "--steps=60", "--save_every=50"]

    first = tpu.run_script("train.py", [*flags, f"--slow_until={tmp_path}/never"], background=True)
    wait_until(lambda: len(curve(first, "train/loss")) > 2 or first.state != "running", 120)
    first.pause()
    step = tpu.pull("step")
    assert (
        tpu.pull("float(loss), int(optimizer.step[...])") == (expected[step], step)
        and "first" in tpu.sharding("model").text()
    )
    first.resume()
    os.kill(tpu.info.hosts[1].pid, signal.SIGTERM)
    saved = max(curve(first.wait(), "train/loss"))
    assert step < saved < 50 and (tmp_path / f"ours/checkpoints/{saved}").is_dir()

    capsys.readouterr()
    second = tpu.run_script("train.py", flags)
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "Starting at step" in line]
    assert line.startswith("[hosts 0-1] I") and line.endswith(f"Starting at step {saved}.")
    assert (
        curve(first, "train/loss") | curve(second, "train/loss")
        == expected
        == read_scalars(tmp_path / "ours/logs", "train/loss")
    )
    assert second.dashboard().figures.done == 60 - saved and not curve(second, "train/loss", host=1)


def test_a_scripts_scalars_become_metrics_and_still_arrive(tpu):
    script = """
import jax.numpy as jnp, tensorboardX, wandb
train, held_out = tensorboardX.SummaryWriter("logs/train"), tensorboardX.SummaryWriter(logdir="logs/eval")
wandb.init(project="theirs", dir="own")
for step in range(3):
    train.add_scalar("loss", jnp.float32(step), global_step=step)
    held_out.add_scalar("loss", 10 + step, step)
    train.add_scalars("norms", {"a": 1, "b": 2}, step)
    wandb.log({"loss": step, "rates": {"base": 0.5}, "words": "text"})
"""
    write(Path.cwd(), {"logging_script.py": script})
    for copy in (None, "ours"):
        tpu.run("!rm -rf logs own wandb; mkdir own")
        rows = [row for row in tpu.run_script("logging_script.py", wandb=copy).metrics if row["host"] == 1]
        assert [{name: row[name] for name in row.keys() - {"time", "host", "rank"}} for row in rows] == [
            {"step": n, "loss": n, "eval/loss": 10 + n, "norms/a": 1, "norms/b": 2, "rates/base": 0.5} for n in range(3)
        ]
    tpu.fetch("logs", hosts=1), tpu.fetch("own", hosts=1)
    assert read_scalars("logs/eval", "loss") == {0: 10, 1: 11, 2: 12}
    logged, project = read_wandb("own/wandb")
    assert ([row["loss"] for row in logged], project) == ([0, 1, 2], "theirs")
    tpu.fetch("wandb")
    logged, project = read_wandb("wandb")
    assert ([row["loss"] for row in logged if "loss" in row], project) == ([0, 1, 2], "ours")


def test_a_script_with_wandb_disabled_and_tensorboards_own_writer_is_heard_and_copied_once(tpu):
    script = """
import os, jax.numpy as jnp, tensorboard.summary
os.environ["WANDB_MODE"] = "disabled"
import wandb
is_disabled, writer = wandb.init(project="theirs").disabled, tensorboard.summary.Writer("logs")
for step in range(3):
    wandb.log({"train/loss": jnp.float32(step / 8), "words": "text"}, step=5 * step)
    writer.add_scalar("rate", step / 4, 5 * step)
    print(f"step {5 * step}: loss {step / 8:.1f}, rate {step / 4:.1f}, norm {step}.5")
writer.close()
wandb.finish()
"""
    write(Path.cwd(), {"quiet_script.py": script})
    tpu.run("!rm -rf wandb")
    run = tpu.run_script("quiet_script.py", wandb="ours")
    expected = [{"step": 5 * n, "train/loss": n / 8, "rate": n / 4, "norm": n + 0.5} for n in range(3)]
    rows = [row for row in run.metrics if row["host"] == 1]
    assert [{name: row[name] for name in row.keys() - {"time", "host", "rank"}} for row in rows] == expected
    assert tpu.eval("is_disabled") == [True] * 2
    tpu.fetch("wandb")
    logged, project = read_wandb("wandb")
    copied = [(row["step"], name, row[name]) for row in logged for name in row if name[0] != "_" and name != "step"]
    assert project == "ours"
    assert sorted(copied) == sorted((row["step"], name, row[name]) for row in expected for name in list(row)[1:])


def test_a_runs_metrics_are_copied_to_tensorboard_and_wandb(tpu):
    tpu.run("!rm -rf wandb")
    run = tpu.train(
        "for step in tpunb.steps(5, 8): tpunb.report(loss=step / 2, note='a')", tensorboard="boards", wandb="ours"
    )
    tpu.fetch("boards"), tpu.fetch("wandb")
    assert read_scalars(f"boards/{run.name}", "loss") == {5: 2.5, 6: 3, 7: 3.5}
    logged, project = read_wandb("wandb")
    assert ([(row["step"], row["loss"]) for row in logged], project) == ([(5, 2.5), (6, 3), (7, 3.5)], "ours")
    with pytest.raises(tpunb.RemoteError, match="Can't write to /proc/x"):
        tpu.train("began = True", tensorboard="/proc/x")
    with pytest.raises(tpunb.RemoteError, match="can't start a run in the W&B project 'a/b': Invalid project name"):
        tpu.train("began = True", wandb="a/b")
    assert tpu.eval("'began' in globals()") == [False] * 2


def test_synced_code_reaches_the_tasks_of_ray_data(tpu):
    def numbers():
        import ray.data
        import shifting

        return ray.data.range(4).map(shifting.shift).map(lambda row: {"id": row["id"] * __import__("scaling").BY})

    for by in (2, 3):
        write(
            Path.cwd(),
            {"shifting.py": f"def shift(row): return {{'id': row['id'] + {by}}}", "scaling.py": f"BY = {by}"},
        )
        tpu.sync()
        tpu.train(
            "total = tpunb.reduce(sum(row['id'] for row in tpunb.dataset('a').iter_rows()))", datasets={"a": numbers}
        )
        assert tpu.pull("total") == sum((n + by) * by for n in range(4))
