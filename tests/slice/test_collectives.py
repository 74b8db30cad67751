"""`%tpu_collective` on a live slice."""

import numpy as np
import pytest

import tpunb

VALUES = np.random.default_rng(0).integers(0, 99, (64, 4)).astype(np.float32)


def expected(op, blocks):
    count = len(blocks)
    if op == "all_gather":
        return [np.concatenate(blocks)] * count
    if op == "reduce_scatter":
        return np.split(sum(blocks), count)
    if op == "all_to_all":
        return np.split(np.concatenate(blocks), count, axis=1)
    if op == "ppermute":
        return blocks[-1:] + blocks[:-1]
    return [getattr(np, op[1:])(blocks, axis=0)] * count


@pytest.mark.parametrize(
    "op", ["psum", "pmean", "pmax", "pmin", "all_gather", "reduce_scatter", "all_to_all", "ppermute"]
)
@pytest.mark.parametrize("axis", ["data", "model"])
def test_each_collective_equals_numpy(tpu, op, axis):
    tpu.push({"values": VALUES})
    view = tpu.collective(op, "put(values, ('data', 'model'))", axis, out="result")
    ids = np.array(tpu.pull("[d.id for d in mesh.devices.flat]")).reshape(4, 4)
    blocks = dict(zip(ids.flat, np.split(VALUES, 16)))
    assert view.groups == (ids.T if axis == "data" else ids).tolist()
    held = {
        d: a for part in tpu.eval("{s.device.id: s.data for s in result.addressable_shards}") for d, a in part.items()
    }
    for group in view.groups:
        for device, block in zip(group, expected(op, [blocks[device] for device in group])):
            np.testing.assert_array_equal(view.before[device], blocks[device])
            np.testing.assert_array_equal(view.after[device], block)
            np.testing.assert_array_equal(held[device], block)
    assert "<img" in view.html()


@pytest.mark.parametrize("spec", ["('data', 'model')", "'model', 'data'"])
def test_over_two_axes(tpu, spec):
    whole = np.arange(64 * 64, dtype=np.float32).reshape(64, 64)
    tpu.push({"whole": whole})
    for op in ("all_gather", "all_to_all"):  # these move values, and leave the global array as it was
        tpu.collective(op, f"put(whole, {spec})", "data,model", out="result")
        np.testing.assert_array_equal(tpu.pull("result"), whole)
    for op in ("psum", "reduce_scatter"):
        tpu.collective(op, f"put(whole, {spec})", ["data", "model"], out="result")
        total = sum(whole[shard.index] for shard in tpu.sharding(f"put(whole, {spec})").shards)
        np.testing.assert_array_equal(tpu.pull("result"), total)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("psun", "x", "data"), "no collective 'psun'"),
        (("psum", "x", "batch"), "Can't use 'batch' as axes.*data, model"),
        (("psum", "x"), "No axis was named"),
        (("psum", "host", "data"), "not an array on a mesh"),
        (("all_to_all", "x", "data"), r"\[2, 2\] block 4 ways"),
    ],
)
def test_bad_collectives(tpu, args, message):
    with pytest.raises(tpunb.TpunbError, match=message):
        tpu.collective(*args)


def test_bench_sweeps_sizes_and_claims_no_limit_in_a_simulation(tpu, monkeypatch):
    monkeypatch.setattr("tpunb.client.programs.collectives._BENCH_BYTES", [1024, 4096])
    monkeypatch.setattr("tpunb.client.programs.collectives._SLOWEST_SECONDS", 60)
    view = tpu.collective("psum", "mesh", bench=True)
    assert [(t.axis, t.nbytes) for t in view.timings] == [(a, n) for a in ("data", "model") for n in (1024, 4096)]
    assert all(t.bandwidth * t.seconds == pytest.approx(1.5 * t.nbytes) for t in view.timings)
    assert not view.limits and "CPU devices" in view.html()
