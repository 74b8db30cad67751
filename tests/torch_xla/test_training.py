"""FSDP and Lightning on two hosts, beside plain torch in this process."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import tpunb
from tests.support.plain import curve
from tests.support.processes import ctrl_c, wait_until
from tests.torch_xla.models import mean_by_step, reference

pytestmark = pytest.mark.timeout(900)
LOOP = """
batches = tpunb.shard_batches(loader)
for step in tpunb.steps(4):
    tpunb.report(loss=train_step(model, optimizer, next(batches)))
"""


def assert_weights(directory, expected, scope, **tolerance):
    (model := scope["Net"](9)).load_state_dict(weights := torch.load(directory / "model.pt"), strict=True)
    assert weights["head.weight"] is weights["embed.weight"]
    torch.testing.assert_close(model.state_dict(), expected, **tolerance)


@pytest.mark.parametrize("options", ["", "min_params=200, checkpoint=True"])
def test_fsdp_matches_plain_torch(tpu, tmp_path, options):
    losses, weights, scope = reference()
    run = tpu.train(f"model = tpunb.torch.fsdp(Net(seed=rank), {options}); optimizer = sgd(model)\n{LOOP}")
    np.testing.assert_allclose(mean_by_step(run), losses, rtol=1e-4)
    tpu.run(f"tpunb.torch.export(model, '{tmp_path}');")
    assert_weights(tmp_path, weights, scope, atol=1e-4, rtol=1e-4)
    assert "compilations, the last at step" in (board := repr(run.dashboard())) and "3 of 67 rows are dropped" in board


def test_bf16_and_mistakes(tpu):
    run = tpu.train(f"model = tpunb.torch.fsdp(Net(), compute_dtype=torch.bfloat16); optimizer = sgd(model)\n{LOOP}")
    np.testing.assert_allclose(mean_by_step(run), reference()[0], rtol=0.05)
    assert tpu.pull("str(model(tokens[:8].to('xla'))['logits'].dtype)") == "torch.bfloat16"
    with pytest.raises(tpunb.RemoteError, match="no layer of class 'Blok'. It has Block, Embedding"):
        tpu.run("tpunb.torch.fsdp(Net(), 'Blok')")


def test_what_would_be_silently_wrong_is_refused(tpu, per_chip, tmp_path):
    tpu.run("model = tpunb.torch.fsdp(Net(seed=rank).to('xla'))")
    expected = reference(0)[1]["blocks.1.up.weight"].numpy().ravel()
    np.testing.assert_array_equal(tpu.pull("model")["blocks.1.up.weight"].ravel()[:360], expected)
    mistakes = {
        f"tpunb.Checkpoints('{tmp_path}').save(0, model.state_dict())": "Give the module",
        f"tpunb.Checkpoints('{tmp_path}').save(0, [torch.ones(2, device='xla') * rank])": "differ",
        f"tpunb.torch.export(nn.Sequential(model), '{tmp_path}')": "Export that wrapper",
    }
    lone_report = "for i in tpunb.steps(2):\n    if rank == 0: tpunb.report(loss=torch.ones((), device='xla'))"
    for code, message in (mistakes if per_chip else {lone_report: "with 1 device value reported"}).items():
        with pytest.raises(tpunb.TpunbError, match=message):
            tpu.train(code)


@pytest.mark.parametrize("source", ["range(64), 4", "torch.arange(64).reshape(16, 4), None"])
def test_a_shuffled_loader_gives_every_row_once(tpu, per_chip, source):
    tpu.run(
        f"torch.manual_seed(rank)\nseen = torch.cat([b.cpu() for b in tpunb.shard_batches(DataLoader({source}, shuffle=True))]).tolist()"
    )
    seen = tpu.eval("seen")
    rows = sum(seen, []) if per_chip else seen[0]
    assert sorted(rows) == list(range(64)) != rows and (per_chip or seen[0] == seen[1])


def test_stops_background_runs_and_fallbacks(tpu):
    code = "w, done = torch.zeros(4, device='xla'), 0\nfor step in tpunb.steps(None):\n    w += 1; done += 1; tpunb.report(loss=w.sum(), item=w[0].item())"
    name = f"stopped {len(tpu.info.hosts)}"
    with pytest.raises(KeyboardInterrupt), ctrl_c(lambda: name in tpunb.runs() and tpunb.runs()[name].metrics):
        tpu.train(code, name=name)
    assert len({n for pair in tpu.eval("done, w[0].item()") for n in pair}) == 1
    run = tpu.train(code, background=True)
    wait_until(lambda: run.metrics)
    assert len({n for pair in tpu.eval("done, w[0].item()") for n in pair}) == 1
    assert mean_by_step(run.stop()) == [4 * n for n in range(1, tpu.pull("done") + 1)]
    assert "CPU fallbacks: aten::_local_scalar_dense" in repr(run.dashboard())


RESUME = """
model = tpunb.torch.fsdp(Net(seed={seed})); optimizer = torch.optim.AdamW(model.parameters(), 0.01)
checkpoints = tpunb.Checkpoints("{directory}", keep=2)
state, start = checkpoints.restore({{"model": model, "optimizer": optimizer, "seen": 0}})
batches = tpunb.shard_batches(DataLoader(torch.utils.data.Subset(data, range(16 * start, 64)), 16 // ranks))
for step in tpunb.steps(start, {stop}):
    if (step, start, rank) == (2, 0, 1):
        checkpoints.wait(); os._exit(1)
    tpunb.report(loss=train_step(model, optimizer, next(batches)))
    checkpoints.save(step, state := state | {{"seen": state["seen"] + 16}})
tpunb.torch.export(model, "{directory}/out");
"""
ADAM = "torch.optim.AdamW(model.parameters(), 0.01)"


def test_a_retry_resumes_from_a_checkpoint(tpu, tmp_path):
    losses, weights, scope = reference(optimizer=ADAM)
    run = tpu.train(RESUME.format(seed=0, directory=tmp_path, stop=4), retries=1)
    np.testing.assert_allclose(mean_by_step(run), losses, rtol=1e-4)
    assert_weights(tmp_path / "out", weights, scope, atol=2e-4, rtol=1e-3)
    assert sorted(os.listdir(tmp_path)) == ["2", "3", "out"] and tpu.pull("state['seen']") == 64
    with pytest.raises(tpunb.RemoteError, match="doesn't match the state"):
        tpu.run("checkpoints.restore(state | {'model': tpunb.torch.fsdp(Block())})")


DRAWS = """
for step in tpunb.steps(2):
    drawn.append([torch.rand(()).item(), torch.rand(2, device="xla").cpu().tolist(), torch.zeros(()).dtype])
    w += 1
first = Path(f"{directory}/{{rank}}")
if not first.exists():
    first.write_text(repr(drawn)); tpunb.barrier()
    if rank == 1: os._exit(1)
tpunb.barrier()
"""


def test_a_retry_has_the_random_state_and_the_settings_of_the_start(tpu, tmp_path):
    tpu.run("from pathlib import Path\nw, drawn = torch.ones(2, device='xla'), []")
    tpu.run("torch.manual_seed(5); torch_xla.manual_seed(rank + 6); torch.set_default_dtype(torch.float64)")
    try:
        tpu.train(DRAWS.format(directory=tmp_path), retries=1)
    finally:
        tpu.run("torch.set_default_dtype(torch.float32)")
    again = tpu.eval("repr(drawn)")
    assert again == [(tmp_path / str(rank)).read_text() for rank in range(len(again))] and "float64" in again[0]


def test_version_1_from_another_device_count_restores(tpu, per_chip, tmp_path):
    """Written after two steps: under SPMD by the eight devices of a v6e-8, and per chip by the four of a v6e-4."""
    shutil.copytree(Path(__file__).parent / "version_1" / ("per_chip" if per_chip else "spmd"), tmp_path / "1")
    losses, weights, scope = reference(optimizer=ADAM)
    np.testing.assert_allclose(
        mean_by_step(tpu.train(RESUME.format(seed=5, directory=tmp_path, stop=4))), losses[2:], rtol=1e-4
    )
    assert_weights(tmp_path / "out", weights, scope, atol=2e-4, rtol=1e-3)


LIT = """
import lightning
class Lit(lightning.LightningModule):
    def __init__(self, seed=0):
        super().__init__()
        self.net = Net(seed)
    def training_step(self, batch, _):
        self.log("train_loss", loss := loss_of(self.net, batch), sync_dist=True)
        return loss
    def configure_optimizers(self): return sgd(self)
"""


def test_lightning_trains_twice_and_plain_lightning_loads_it(tpu, tmp_path, monkeypatch):
    losses, weights, scope = reference()
    tpu.run(LIT)
    for number in range(2):
        run = tpu.train(f"""
trainer = lightning.Trainer(strategy=tpunb.torch.LightningStrategy(), max_steps=4, logger=False, default_root_dir="{tmp_path}/{number}")
trainer.fit(Lit(seed=rank), DataLoader(data, 16 // ranks, sampler=torch.utils.data.DistributedSampler(data, ranks, rank, shuffle=False)))
""")
        np.testing.assert_allclose(mean_by_step(run, "train_loss"), losses, rtol=1e-4)
    monkeypatch.setenv("TPU_ACCELERATOR_TYPE", "v4-8")  # or Lightning would ask a metadata server
    exec(LIT, scope)
    (path,) = (tmp_path / "1").rglob("*.ckpt")
    torch.testing.assert_close(
        scope["Lit"].load_from_checkpoint(path, map_location="cpu").net.state_dict(), weights, atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("loader", ["MpDeviceLoader(source(), torch_xla.device())", "tpunb.shard_batches(source())"])
def test_an_error_in_the_data_is_raised_and_not_taken_for_its_end(tpu, loader):
    with pytest.raises(tpunb.RemoteError, match="OSError: bad shard"):
        tpu.train(f"""
from torch_xla.distributed.parallel_loader import MpDeviceLoader
def source():
    yield torch.ones(8)
    raise OSError("bad shard")
for batch in {loader}: pass
""")


LAUNCHING = """
import torch, torch.distributed as dist, torch_xla, torch_xla.core.xla_model as xm, torch_xla.distributed.xla_backend

def main(index, steps):
    global weight
    dist.init_process_group("xla", init_method="xla://")
    weight = torch.nn.Parameter(torch.zeros(2, device=torch_xla.device()))
    optimizer = torch.optim.SGD([weight], lr=1)
    for _ in range(steps):
        optimizer.zero_grad()
        (weight * index).sum().backward()
        xm.optimizer_step(optimizer, barrier=True)
    dist.destroy_process_group()

if __name__ == "__main__":
    torch_xla.launch(main, args=(3,))
"""


def test_a_script_that_launches_a_process_per_chip(tpu, per_chip, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "launching.py").write_text(LAUNCHING)
    if per_chip:
        for _ in range(2):
            assert tpu.run_script("launching.py").dashboard().figures.done == 3
            assert tpu.eval("weight.tolist()") == [[-3 * sum(range(8)) / 8] * 2] * 8
    else:
        with pytest.raises(tpunb.TpunbError, match="Connect with --per-chip"):
            tpu.run_script("launching.py")
    tpu.sync(off=True)


def test_a_profile_has_the_steps_and_the_read_in_each(tpu, tmp_path):
    # The read waits for only one replica. So the product is small, or the others' work on shared cores would outlast it.
    tpu.run("square = torch.eye(256).to('xla'); torch_xla.sync()")
    loop = "for step in tpunb.steps(None):\n    square = torch.tanh(square @ square); torch_xla.sync()\n    seen = square.cpu(); time.sleep(0.4)"
    run = tpu.train(f"import time\n{loop}", background=True)
    try:
        profile = tpu.profile(steps=4, save=tmp_path)
    finally:
        run.stop()
    assert len(profile.steps) == 4 and {device.host for device in profile.devices} == {0, 1}
    assert "dot" in profile.devices[0].categories and "This is a CPU profile" in repr(profile)
    assert ["square.cpu()" in finding for finding in profile.findings if finding.kind == "read back"] == [True], profile
    opened = tpunb.read_profile(tmp_path)
    assert (opened.devices, opened.steps) == (profile.devices, profile.steps)
    assert tpu.profile("square = square @ square").compilations[0].seconds > 0


def test_protected_modules_and_copies_of_checkpoints_outlive_a_restart(tpu, tmp_path):
    tpu.run("model = tpunb.torch.fsdp(Net()); optimizer = torch.optim.AdamW(model.parameters(), 0.01)", setup=True)
    steps = "batches = tpunb.shard_batches(loader)\nfor n in tpunb.steps(2): loss = train_step(model, optimizer, next(batches))"
    tpu.run(steps)
    opening = f"checkpoints = tpunb.Checkpoints('{tmp_path}', every=100, memory_every=1)"
    tpu.run(f"{opening}; checkpoints.save(1, [model, optimizer]);")
    tpu.protect("model", "optimizer")

    def weights_after_more_steps():
        tpu.run(steps)
        return tpu.pull("model")

    try:
        expected = weights_after_more_steps()
        tpu.undo()
        np.testing.assert_equal(weights_after_more_steps(), expected)
        tpu.undo()
        tpu.restart(replay=True)
        np.testing.assert_equal(weights_after_more_steps(), expected)
        tpu.run(f"{opening}; _, start = checkpoints.restore([model, optimizer])")
        assert tpu.pull("start") == 2
        np.testing.assert_equal(weights_after_more_steps(), expected)
    finally:
        tpu.protect(off=True)


def test_a_loss_is_offered_and_tracked(tpu):
    loop = """
v = torch.nn.Parameter(torch.ones(8).to("xla"))
halving = torch.optim.SGD([v], lr=2)
for _ in range(5):
    halving.zero_grad()
    (loss := (v * v).mean()).backward()
    halving.step()
    torch_xla.sync()
"""
    assert "    --track loss" in tpu.train(f"import torch_xla{loop}").dashboard().text()
    assert curve(tpu.train(loop, track=["loss"]), "loss") == {step: 4.0**-step for step in range(5)}


def test_looking_for_a_loss_and_tracking_it_launch_nothing(tpu):
    loop = """
from torch_xla.debug import metrics
v, launches, TIMES = torch.ones(8).to("xla"), [], ("ExecuteTime", "ExecuteReplicatedTime")
for _ in tpunb.steps(4):
    torch_xla.core.xla_model.wait_device_ops()
    loss = (v := v / 2).sum()
    launches.append(sum(metrics.metric_data(name)[0] for name in metrics.metric_names() if name in TIMES))
"""
    for track in [], ["loss"]:
        tpu.train(f"import torch_xla{loop}", track=track)
        assert {tuple(np.diff(counts)) for counts in tpu.eval("launches")} == {(1, 1, 1)}


def test_a_run_pauses_at_a_nan(tpu):
    loop = "v = torch.ones(8).to('xla')\nfor n in tpunb.steps(6):\n    v = (v - 0.3).sqrt() ** 2; tpunb.report(loss=v.sum())"
    run = tpu.train(loop, stop_on_nan=True)
    try:
        assert "`loss` is NaN at step 3" in repr(run.dashboard()) and "NaNs are in v." in repr(run.dashboard())
    finally:
        run.stop()


@pytest.mark.parametrize("options", ["every=1", "every=9, memory_every=1"])
def test_a_restore_rounds_floats_and_cuts_no_number(tpu, tmp_path, options):
    tpu.run(f"""
checkpoints = tpunb.Checkpoints("{tmp_path}", {options})
checkpoints.save(0, {{"w": torch.tensor([0.75, 1e6]).to("xla"), "n": torch.tensor(2**40)}})
like = {{"w": torch.zeros(2, dtype=torch.bfloat16).to("xla"), "n": torch.tensor(0)}}
""")
    with pytest.raises(tpunb.RemoteError, match=r"state\['n'\] was saved with the value 1099511627776, which would"):
        tpu.run("checkpoints.restore(like | {'n': torch.tensor(0, dtype=torch.int32)})")
    assert tpu.pull("like['w']").tolist() == [0, 0]
    tpu.run("checkpoints.restore(like);")
    assert tpu.pull("like['w']").tolist() == [0.75, 999424] and tpu.pull("like['n']") == 2**40
