"""MaxText as it comes from its package, and the writers that need TensorFlow. `make test-maxtext` runs these."""

import importlib.util
import os
import signal
import statistics
from pathlib import Path

import pytest

import tpunb
from tests.support.plain import curve, read_scalars, run_in_plain_jax
from tests.support.processes import wait_until

if (package := importlib.util.find_spec("maxtext")) is None:
    pytest.skip("MaxText has an environment of its own", allow_module_level=True)
pytestmark = pytest.mark.timeout(900)

MODULE, STEPS, LOSS = "maxtext.trainers.pre_train.train", 100, "learning/loss"
TINY = [
    f"{package.submodule_search_locations[0]}/configs/base.yml",
    *f"""run_name=tiny dataset_type=synthetic attention=dot_product vocab_size=64 max_target_length=16
    base_emb_dim=32 base_num_query_heads=2 base_num_kv_heads=2 base_mlp_dim=32 base_num_decoder_layers=1 head_dim=16
    per_device_batch_size=1 learning_rate=0.001 steps={STEPS} checkpoint_period=1000 log_period=1 jax_cache_dir=''
    enable_autocheckpoint=true enable_goodput_recording=false monitor_goodput=false""".split(),
]


@pytest.fixture(scope="module", params=["v4-8", "v4-16"], ids=["one_host", "two_hosts"])
def tpu(request):
    with pytest.MonkeyPatch.context() as patch:
        # MaxText's own DECOUPLE_GCLOUD would switch TensorBoard off too.
        patch.setenv("NO_GCE_CHECK", "true")
        patch.setenv("GCE_METADATA_HOST", "127.0.0.1:9")
        with tpunb.connect(simulate=request.param, separate_disks=True) as tpu:
            yield tpu


@pytest.fixture(scope="module")
def expected(tpu, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    run_in_plain_jax(["-m", MODULE, *TINY, f"base_output_directory={folder}"], len(tpu.info.hosts), folder)
    return read_scalars(folder / "tiny/tensorboard/tiny", LOSS)


def start(tpu, args):
    run = tpu.run_script(MODULE, args, module=True, background=True)
    wait_until(lambda: len(curve(run, LOSS)) > 2 or run.state != "running", 600)
    return run


def test_a_stopped_maxtext_leaves_its_weights_and_the_next_run_is_like_a_first(tpu, expected, tmp_path):
    stopped = start(tpu, [*TINY, f"base_output_directory={tmp_path}/stopped", "steps=100000"]).stop()
    assert stopped.state == "stopped" and "jax_device_state" in stopped.dashboard().text()
    assert "embedding" in tpu.sharding("jax_device_state['state']").text()

    run = tpu.run_script(MODULE, [*TINY, f"base_output_directory={tmp_path}/whole"], module=True)
    assert curve(run, LOSS) == expected and run.dashboard().figures.done == STEPS
    # Both clocks timed the same steps, so a busy machine moves them together.
    own_seconds = statistics.median(curve(run, "perf/step_time_seconds").values())
    assert 0.5 < run.dashboard().figures.step_seconds / own_seconds < 2


def test_maxtext_gives_its_plain_losses_through_a_pause_a_preemption_and_a_resume(tpu, expected, tmp_path):
    args = [*TINY, f"base_output_directory={tmp_path}/ours"]
    first = start(tpu, args).pause()
    step = tpu.pull("int(python_vars['step'])")
    assert "train.py" in first.dashboard().text() and "embedding" in tpu.sharding("jax_device_state['state']").text()
    os.kill(tpu.info.hosts[-1].pid, signal.SIGTERM)
    first.resume()
    wait_until(lambda: first.state != "running")
    saved = max(int(path.name) for path in Path(tmp_path / "ours/tiny/checkpoints").iterdir())
    assert step <= saved < step + 3

    second = tpu.run_script(MODULE, args, module=True)
    ours = curve(first, LOSS) | curve(second, LOSS)
    assert min(curve(second, LOSS)) == saved + 1 and ours == {n: expected[n] for n in ours} and len(ours) >= STEPS - 2
    assert second.dashboard().figures.done == STEPS - saved - 1


def test_the_writers_of_flax_and_clu(tpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("writers.py").write_text("""
from clu import metric_writers
from flax.metrics import tensorboard
of_flax, of_clu = tensorboard.SummaryWriter("logs/flax"), metric_writers.create_default_writer("logs/clu")
with metric_writers.ensure_flushes(of_clu):
    for step in range(3):
        of_flax.scalar("a", step / 2, step)
        of_clu.write_scalars(step, {"b": 2 * step})
of_flax.close()
""")
    run = tpu.run_script("writers.py")
    assert (curve(run, "a"), curve(run, "b")) == ({0: 0, 1: 0.5, 2: 1}, {0: 0, 1: 2, 2: 4})
    assert all(b"tensorflow" in path.read_bytes() for path in tpu.fetch("logs", hosts=0))
