"""Ranks, collectives and views."""

import importlib.metadata

import numpy as np
import pytest

import tpunb
from tpunb.backends.specs import TORCH_XLA


def test_a_version_mismatch_is_named(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", {"torch": "2.13.0", "torch_xla": "2.9.0"}.get)
    with pytest.raises(tpunb.ConnectError, match="torch 2.13.0 and torch_xla 2.9.0, which must be of one release"):
        TORCH_XLA.load()


def test_ranks_and_hosts(tpu, per_chip, capsys):
    count = 8 if per_chip else 2
    assert tpu.eval("rank, tpunb.host_index(), xr.process_index()") == [(n, 2 * n // count, n) for n in range(count)]
    assert sorted(device.id for device in tpu.info.devices) == list(range(8)) and "gloo" in tpu.info.stand_in
    tpu.run("print('hello')", hosts=1)
    tpu.run("print('hello')", ranks=1)
    assert capsys.readouterr().out == ("[ranks 4-7] hello\n[rank 1] hello\n" if per_chip else "[host 1] hello\n" * 2)
    with pytest.raises(tpunb.RemoteError) as caught:
        tpu.run("1 / (ranks - 1 - rank)\ntpunb.barrier()")
    assert (caught.value.hosts, caught.value.ranks) == ((1,), (count - 1,))


def test_torch_xlas_own_collectives_are_right_or_raise(tpu, per_chip):
    tpu.run("mine = (torch.arange(8.0) + 10 * rank).to('xla')")
    if not per_chip:
        with pytest.raises(tpunb.RemoteError, match="Use tpunb.shard_batches"):
            tpu.run(
                "xm.send_cpu_data_to_device(torch.ones(4), 'xla', xs.ShardingSpec(xs.Mesh(range(4), (4,)), (0,), True))"
            )
        return
    everyone = np.arange(8.0) + 10 * np.arange(8)[:, None]
    for code, expected in {
        "xm.all_reduce('sum', mine, 0.5)": [everyone.sum(0) / 2] * 8,
        "xm.all_reduce('max', mine, groups=[[0, 1, 2, 3], [4, 5, 6, 7]])": everyone[[3] * 4 + [7] * 4],
        "xm.all_gather(mine)": [everyone.ravel()] * 8,
        "xm.reduce_scatter('sum', mine, 1.0, 0, 8)": everyone.sum(0)[:, None],
        "xm.all_to_all(mine, 0, 0, 8)": everyone.T,
        "xm.collective_permute(mine, [[n, (n + 1) % 8] for n in range(8)])": np.roll(everyone, 1, 0),
        "xm.mesh_reduce('tag', rank, sum)": [28] * 8,
    }.items():
        np.testing.assert_array_equal(tpu.eval(code), expected, code)
    for code in ("xm.send(mine, 1)", "torch.distributed.all_reduce(mine)"):
        with pytest.raises(tpunb.RemoteError, match="would not cross processes"):
            tpu.run(code)


def test_host_collectives_take_tensors(tpu, per_chip):
    count = len(tpu.info.hosts)
    tpu.run(f"""
mine = torch.tensor([1.0 + rank], requires_grad=True)
parts = tpunb.all_gather(mine.to({"xla" if per_chip else "cpu"!r}), sync_grads=True)
((1 + rank) * torch.cat(parts) ** 2).sum().backward()
lazy = torch.ones(2, dtype=torch.bfloat16, device="xla") * rank
""")
    assert tpu.eval("mine.grad.item()") == [2 * (1 + n) * sum(range(1, count + 1)) for n in range(count)]
    assert tpu.eval("tpunb.reduce({'a': lazy})['a'].tolist()") == [[sum(range(count))] * 2] * count
    assert tpu.eval("tpunb.broadcast(lazy, src=1).sum().item()") == [2] * count
    assert tpu.eval("[t[0].item() for t in tpunb.all_gather(lazy)]") == [list(range(count))] * count


def test_views_of_uneven_shards(tpu, per_chip):
    if per_chip:
        tpu.run("t = torch.full((3,), float(rank), device='xla')")
        assert [shard.device for shard in tpu.sharding("t").shards] == list(range(8))
        assert tpu.inspect("t").stats.mean == 3.5 and tpu.pull("t", rank=5).tolist() == [5] * 3
        return
    tpu.run("""
grid = xs.Mesh(np.arange(4), (2, 2), ("fsdp", "model")); xs.set_global_mesh(grid)
t = torch.arange(35.0).reshape(5, 7).to("xla"); xs.mark_sharding(t, grid, ("model", "fsdp"))
half = (t * 2).bfloat16()
""")
    whole, view = np.arange(35.0).reshape(5, 7), tpu.sharding("t")
    theirs = tpu.pull("[shard.indices for shard in xs.wrap_if_sharded(t).local_shards]")
    assert [whole[shard.index].tolist() for shard in view.shards] == [
        whole[tuple(index)].tolist() for index in theirs
    ] * 2
    assert view.layout.spec_name == "P(model, fsdp)" and "padded" in view.html()
    stats = (inspected := tpu.inspect("t")).stats
    assert (stats.finite, stats.mean, inspected.disagreements) == (35, 17, []) and "<img" in tpu.mesh("grid").html()
    assert tpu.pull("half", host=1).dtype.name == "bfloat16" and (tpu.pull("half") == 2 * whole).all()
    assert (tpu.ref("t")[3:, ::3] == whole[3:, ::3]).all() and tpu.memory().variables["t"][0] == 3 * 4 * 4
    tpu.run("xs.set_global_mesh(None)")


def test_comms_lists_fsdps_collectives_and_changes_nothing(tpu, per_chip):
    tpu.run(
        "model = tpunb.torch.fsdp(Net()); optimizer = torch.optim.Adam(model.parameters())\nbatch = next(tpunb.shard_batches(loader))"
    )
    if per_chip:
        with pytest.raises(tpunb.TpunbError, match="go over gloo"):
            tpu.comms("train_step(model, optimizer, batch)")
    else:
        assert tpu.pull("optimizer") == {}
        for _ in range(2):  # before and after the optimizer has a state
            state = "model, optimizer"
            before = tpu.pull(state)
            view = tpu.comms("train_step(model, optimizer, batch)")
            assert {"all-gather", "all-reduce"} <= {op.kind for op in view.ops} and not view.unread
            assert {op.axes for op in view.ops} == {("fsdp",)}
            tpu.run("torch_xla.sync()")
            np.testing.assert_equal(tpu.pull(state), before)
            tpu.run("train_step(model, optimizer, batch); torch_xla.sync()")
        assert len(tpu.sharding("optimizer").leaves) == 2 * 9 and tpu.sharding("model.state_dict()").leaves
    assert "blocks.{0-1}.up.weight" in repr(tpu.sharding("model")) and not tpu.inspect("model").problems()
    assert max(tpu.memory().variables["model"].values()) > 0
    with pytest.raises(tpunb.TpunbError, match="doesn't work with torch_xla"):
        tpu.plan("v6e-16", "model(batch)")


def test_ranks_whose_steps_have_different_graphs_are_refused(tpu, per_chip):
    if per_chip:
        pytest.skip("each rank has a program of its own")
    tpu.run("small = nn.Linear(4, 4).to('xla'); optimizer = torch.optim.SGD(small.parameters(), 0.1)")
    step = "small(torch.ones({rows}, 4, device='xla')).sum().backward(); optimizer.step(); torch_xla.sync()"
    tpu.run(step.format(rows=2))
    with pytest.raises(tpunb.DivergenceError, match="(?s)different programs.*the graph that updates 2 parameters"):
        tpu.run(step.format(rows="2 + rank"))
    tpu.run("del small, optimizer; tpunb.forget()")


def test_a_saved_step_is_not_silently_dropped(tpu, tmp_path):
    tpu.run(f"""
small = nn.Linear(4, 4)
with torch.no_grad(): small.weight.fill_(1), small.bias.fill_(0)
small.to('xla')
checkpoints = tpunb.Checkpoints("{tmp_path}")
checkpoints.save(3, {{"model": small}});
""")
    assert not any(tpu.eval("checkpoints.save(3, {'model': small}, force=True)"))
    with pytest.raises(tpunb.RemoteError, match="already has it, with another state"):
        tpu.run("with torch.no_grad(): small.weight.add_(1)\ncheckpoints.save(3, {'model': small}, force=True)")
    tpu.run("del small, checkpoints; tpunb.forget()")


def test_every_hook_that_a_worker_has_tried_is_on(tpu, per_chip):
    tpu.run("from tpunb.process import hooks")
    expected = ["TENSORS", "GLOO", "JAX_IMPORTS", "LOADER", "PREEMPTION", "BARRIERS" if per_chip else "GRAPHS"]
    assert all(tpu.eval(f"all(getattr(hooks, 'XLA_' + name).is_on for name in {expected})"))
    assert not tpu.status().failed_hooks


def test_odd_cpu_tensors_spoil_no_view(tpu):
    tpu.run("""
odd = {"strided": torch.ones(4, 4)[:1, 0], "conjugate": torch.ones(2, dtype=torch.cfloat).conj(), "lazy": torch.nn.LazyLinear(3)}
odd["half"] = torch.full((4, 6), float("nan"), dtype=torch.bfloat16)[:, ::2]
""")
    assert tpu.memory().in_host_memory["odd"] > 0
    stats = tpu.inspect("odd").stats
    assert (stats.finite, stats.nan) == (3, 12)
    tpu.run("del odd")
