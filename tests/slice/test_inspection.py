"""Meshes, shardings, values and memory on a live slice."""

import gc
import json
import re

import numpy as np
import pytest

import tpunb
from tests.support.processes import wait_until
from tests.support.reading import bytes_read
from tpunb.arrays.assembly import Export
from tpunb.views.live import page


def from_jax(tpu, expr):
    indices = tpu.pull(f"{{d.id: i for d, i in ({expr}).sharding.devices_indices_map(({expr}).shape).items()}}")
    return dict(sorted(indices.items()))


def test_mesh_axes_lie_on_hosts(tpu):
    view = tpu.mesh("mesh")
    assert [(axis.name, axis.size, axis.hosts) for axis in view.axes] == [("data", 4, 4), ("model", 4, 1)]
    assert tpu.mesh("x").mesh == view.mesh and "simulated" in repr(view) and "<img" in view.html()
    assert {device.id: device.host for device in tpu.mesh().devices} == tpu.pull(
        "{d.id: d.process_index for d in jax.devices()}"
    )


@pytest.mark.parametrize(
    "expr",
    [
        "x",
        "x.sum()",
        "x.T @ x",
        "put(np.zeros((0, 8)), None, 'model')",
        "put(np.zeros((16, 3, 2, 2, 2)), ('model', 'data'))",
        "put(np.zeros((4, 5, 8), jnp.bfloat16), 'data', None, 'model')",
        "put(np.zeros((8, 8), jnp.float8_e4m3fn), 'model')",
        "put(np.zeros((8, 64), jnp.int4), 'model')",
        "put(np.zeros((8, 8)), 'a', mesh=jax.make_mesh((8, 2), ('a', 'b'), (jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto)))",
        "jax.make_array_from_callback((8, 8), jax._src.sharding_impls.GSPMDSharding(jax.devices(), x.sharding._to_xla_hlo_sharding(2)), lambda i: np.zeros((2, 2)))",
    ],
)
def test_shards_are_jaxs_own(tpu, expr):
    tpu.run(f"a = {expr}")
    view = tpu.sharding("a")
    assert {shard.device: shard.index for shard in view.shards} == from_jax(tpu, "a")
    on_cpu = tpu.pull("a.addressable_shards[0].data.on_device_size_in_bytes()")
    expected = on_cpu // 2 if "int4" in expr else on_cpu  # a TPU packs two into a byte, and a CPU doesn't
    assert {shard.nbytes for shard in view.shards} == {expected}
    assert "<img" in view.html()
    has_heat_map = view.shape not in ((), (0, 8))  # a scalar and an empty array have only words
    assert ("<img" in tpu.inspect("a").html()) == has_heat_map


def test_keys_abstract_and_local_arrays(tpu):
    tpu.run(
        "keys = jax.jit(lambda: jax.random.split(jax.random.key(0), 8), out_shardings=NamedSharding(mesh, P('data')))()"
    )
    assert {shard.nbytes for shard in tpu.sharding("keys").shards} == {16}
    assert tpu.inspect("keys").stats.finite == 16
    abstract = tpu.sharding("jax.ShapeDtypeStruct((2**20, 2**20), jnp.float32, sharding=x.sharding)")
    assert abstract.shards[0].nbytes == 2**38 and "dim 0 -> data, 4 ways" in repr(abstract)
    assert "no sharding" in tpu.sharding("jax.ShapeDtypeStruct((2,), jnp.float32)").html()
    assert [shard.host for shard in tpu.sharding("jnp.ones(3)").shards] == [0, 1, 2, 3]


def test_a_pytree_folds_layers_and_points_out_waste(tpu):
    tpu.run("""
from flax import nnx
import optax
class Layer(nnx.Module):
    def __init__(self): self.w = nnx.Param(x)
class Net(nnx.Module):
    def __init__(self):
        self.layers = nnx.List([Layer() for _ in range(12)])
        self.embed = nnx.Param(put(np.zeros((1024, 512), np.float32)))
net = Net()
""")
    view = tpu.sharding("net")
    assert [(row.path, row.count) for row in view.rows] == [("embed", 1), ("layers[0-11].w", 12)]
    assert view.nbytes == 12 * 256 + 2**21 and set(view.bytes_by_device.values()) == {12 * 16 + 2**21}
    assert [(advice.path, advice.saved_bytes) for advice in view.advice] == [("embed", 2**21 - 2**17)]
    assert [shard.device for shard in tpu.sharding("net.layers[0].w[7, 7]").shards] == [tpu.info.devices[-1].id]
    assert len(tpu.sharding("optax.adam(1.0).init({'w': x})").leaves) == 3


def test_statistics_equal_numpys_and_count_replicas_once(tpu):
    data = np.random.default_rng(0).normal(5, 3, (8, 6, 12)).astype(np.float32)
    data[7, 0, 1], data[0, 0, 0] = np.nan, -np.inf
    tpu.push({"data": data})
    view, finite = tpu.inspect("put(data, 'data')"), data[np.isfinite(data)].astype(np.float64)
    assert (view.stats.nan, view.stats.inf, view.stats.min, view.stats.max) == (1, 1, finite.min(), finite.max())
    assert (view.stats.mean, view.stats.std) == pytest.approx((finite.mean(), finite.std()), rel=1e-12)
    host_3 = [device.id for device in tpu.info.devices if device.host == 3]
    assert [device for device, stats in view.devices.items() if stats.nan] == host_3
    assert view.devices[host_3[0]].max == np.nanmax(data[6:]) and not view.disagreements
    assert "b.w has NaN on devices" in repr(tree := tpu.inspect("{'a': x, 'b': {'w': put(data, 'data')}}"))
    assert "(host 3)" in tree.problems()[0] and "<img" in tree.html()


def test_replicas_that_disagree(tpu):
    tpu.run("""
parts = [jax.device_put(np.float32([d.id == jax.devices()[6].id]), d) for d in jax.local_devices()]
torn = jax.make_array_from_single_device_arrays((1,), NamedSharding(mesh, P()), parts)
""")
    (odd,) = tpu.inspect("torn").disagreements
    assert odd.groups[1] == [tpu.info.devices[6].id] and len(odd.groups[0]) == 15
    assert (tpu.inspect("torn").stats.min, tpu.inspect("torn").stats.max) == (0, 1)
    tpu.run("""
parts = [jax.device_put(np.float32([1, np.nan if d.id == jax.devices()[6].id else 1]), d) for d in jax.local_devices()]
torn = jax.make_array_from_single_device_arrays((2,), NamedSharding(mesh, P()), parts)
""")
    view = tpu.inspect("torn")
    assert (view.stats.nan, view.places) == (1, {"NaN": [(1,)]}) and "no NaN" not in repr(view)


def test_a_last_expression_that_spans_hosts_shows_its_values(tpu, capsys):
    data = np.arange(40 * 40, dtype=np.int32).reshape(40, 40)
    tpu.run("put(np.arange(1600, dtype=np.int32).reshape(40, 40), 'data', 'model')")
    heading, *values, stats = capsys.readouterr().out.splitlines()
    assert "int32[40, 40], P(data, model)" in heading and stats.startswith("min 0, max 1599, mean 799.5")
    assert "\n".join(values) == np.array2string(data, separator=", ")


@pytest.mark.parametrize("look", ["sharding", "inspect"])
def test_plain_messages(tpu, look):
    tpu.run("dead = x + 0; dead.delete()\nif host != 2: partial = x")
    for expr, message in [
        ("dead", "^`dead` has been deleted"),
        ("partial", r"^\[host 2\] `partial` is not defined there"),
        ("'text'", "is of type str, and holds no device array"),
        ("jnp.ones(host + 1)", r"not one value: it has float32\[1\] on host 0"),
    ]:
        with pytest.raises(tpunb.TpunbError, match=message):
            getattr(tpu, look)(expr)


def used_without_garbage(tpu):
    """What earlier tests left behind must not be freed between two readings."""
    gc.collect()
    tpu.run("tpunb.forget()")
    return used(tpu)


def used(tpu):
    return tpu.memory().devices[5].used


def test_memory_names_its_holders_and_history_holds_nothing(tpu):
    before, on_host = used_without_garbage(tpu), tpu.status().hosts[1].device_bytes
    tpu.run("big = put(np.ones((1024, 1024), np.float32), 'data'); same = {'w': big}\nbig")
    view = tpu.memory()
    assert set(view.variables["big, same"].values()) == {2**20} and used(tpu) == before + 2**20
    assert view.devices[0].capacity == int(31.24 * 2**30)
    assert tpu.status().hosts[1].device_bytes == on_host + 4 * 2**20
    tpu.run("[big, 1]")
    tpu.run("del big, same")
    assert used(tpu) == before


def test_frames_of_a_failed_cell_are_named_and_can_be_freed(tpu):
    with pytest.raises(tpunb.RemoteError):
        tpu.run("def f(a): raise ValueError\nf(put(np.ones(2**18, np.float32)))")
    before = used(tpu)
    assert any("tpunb.forget()" in name for name in tpu.memory().variables)
    tpu.run("tpunb.forget()")
    assert used(tpu) <= before - 2**20


def test_a_handle_moves_only_what_is_asked_for_and_frees_its_value(tpu, monkeypatch):
    data = np.arange(2048 * 4096, dtype=np.float32).reshape(2048, 4096)
    before, moved, rebuild = used_without_garbage(tpu), [], Export._from_parcel
    ref = tpu.ref("put(np.arange(2048 * 4096, dtype=np.float32).reshape(2048, 4096), None, 'model')")
    whole = tpu.ref("put(np.arange(2048 * 4096, dtype=np.float32).reshape(2048, 4096))")

    def counting(parcel):
        moved.append(sum(memoryview(buffer).nbytes for buffer in parcel.buffers))
        return rebuild(parcel)

    monkeypatch.setattr(Export, "_from_parcel", counting)
    assert (ref.shape, ref.dtype) == (data.shape, data.dtype)
    for key in [(5, 7), np.s_[100:3:-7, ::1000], np.s_[[3, 2000], None, -5:], np.s_[...]]:
        for handle in (ref, whole):
            moved.clear()
            np.testing.assert_array_equal(handle[key], data[key])
            assert sum(moved) == data[key].nbytes
    moved.clear()
    assert (np.asarray(ref) == data).all() and sum(moved) == data.nbytes
    del ref, whole, handle
    gc.collect()
    assert used(tpu) == before


def test_a_handle_to_a_pytree(tpu):
    tree = tpu.ref("{'a': [x, y], 'n': 3}")
    assert tree.shape == {"['a'][0]": (8, 8), "['a'][1]": (8, 8)}
    assert tree["a"][1][1, 1] == 900 and tree.get()["n"] == 3
    tpu.push({"again": tree["a"][0]})
    assert tpu.eval("again is x") == [True] * 4
    with pytest.raises(tpunb.TpunbError, match="There is no .*'b'"):
        tree["b"]


def test_keys_and_counts_stay_out_of_a_trees_overall_statistics(tpu):
    view = tpu.inspect("{'w': x, 'key': jax.random.key(2**30), 'count': put(np.int32(1000))}")
    assert (view.stats.max, view.stats.mean) == pytest.approx((63, 31.5)) and "Floating-point arrays" in view.text()


def test_numpy_and_deleted_leaves_neither_hide_nor_spoil_a_tree(tpu):
    tpu.run(
        "dead = x + 0; dead.delete()\ntree = {'w': x, 'bias': np.array([np.nan, 1.]), 'value': dead, 'mine': np.ones(1 + host % 2)}"
    )
    view = tpu.inspect("tree  # all of it")
    assert view.title().startswith("tree: ") and view.stats.nan == 1 and view.stats.finite == 64 + 1 + 1 + 2
    assert view.problems() == ["tree.bias has NaN in the memory of hosts 0-3, at [0]."]
    assert (
        "Left out: value (deleted)" in repr(view)
        and "<img" in view.html()
        and json.dumps(view.record(), allow_nan=False)
    )
    assert "on no device: bias and mine" in repr(tpu.sharding("tree"))


def test_a_slice_is_inspected_where_it_lies(tpu):
    tpu.run(
        "data = np.arange(64 * 64, dtype=np.float32).reshape(64, 64); data[30, 50] = np.nan\nbig = put(data, 'data', 'model')"
    )
    (holder,) = [d for d, (rows, columns) in from_jax(tpu, "big").items() if (rows.start, columns.start) == (16, 48)]
    view, data = tpu.inspect("big[28:34, 46:52]"), tpu.pull("data")[28:34, 46:52]
    assert [device for device, stats in view.devices.items() if stats.nan] == [holder] and len(view.devices) == 4
    assert view.places == {"NaN": [(30, 50)]} and view.stats.mean == pytest.approx(np.nanmean(data))
    np.testing.assert_array_equal(view.heat_map()[0], data)
    assert tpu.inspect("big[-1, 3]").stats.max == 63 * 64 + 3 and "made a new array" in repr(tpu.inspect("big[::2]"))
    chained = tpu.inspect("{'a': big}['a'][np.int64(30)][40:][5:20]")
    assert (chained.places, chained.stats.finite) == (view.places, 14) and chained.devices[holder].nan
    assert tpu.inspect("put(np.zeros((4, 4, 9, 7)), 'data', 'model')[0, 1]").heat_map()[0].shape == (9, 7)
    assert "no finite values" in tpu.inspect("big[3:3]").html()
    tpu.run("class Scaled:\n    shape = (4,)\n    def __getitem__(self, at): return self.raw[at] / 2")
    tpu.run("scaled = Scaled(); scaled.raw = np.arange(4)")
    assert tpu.inspect("scaled[2:4]").stats.max == 1.5
    assert [shard.device for shard in tpu.sharding("big[30, 50]").shards] == [holder]


def test_partial_sums_on_different_hosts_are_added_up(tpu, capsys):
    data = np.arange(64, dtype=np.float32).reshape(8, 8)
    tpu.run("""
explicit = Mesh(mesh.devices, mesh.axis_names, axis_types=(jax.sharding.AxisType.Explicit,) * 2)
a = put(np.arange(64, dtype=np.float32).reshape(8, 8), None, "data", mesh=explicit)
with jax.set_mesh(explicit):
    u = jnp.einsum("ij,kj->ik", a, a, out_sharding=P(None, None, unreduced={"data"}))
u""")
    try:
        assert np.array2string(data @ data.T, 110, separator=", ") in capsys.readouterr().out
        np.testing.assert_array_equal(tpu.pull("u"), data @ data.T)
        view = tpu.inspect("u")
        assert view.stats.mean == pytest.approx((data @ data.T).mean() / 4) and not view.disagreements
        assert set(tpu.memory().variables["u"].values()) == {data.nbytes}
    finally:
        tpu.run("del u")


def test_zooming_reads_the_inspected_values_while_the_hosts_are_busy_and_the_array_is_gone(tpu, monkeypatch):
    monkeypatch.setattr(page, "is_watching", lambda: True)
    data = np.random.default_rng(0).normal(size=(8, 300, 400)).astype(np.float32)
    data[5, 200, 333], data[0, :, :9] = np.nan, -np.inf
    tpu.push({"data": data})
    view = tpu.inspect("put(data, 'data', None, 'model') + 0")
    monkeypatch.undo()
    assert view.places == {"NaN": [(5, 200, 333)], "-Inf": [(0, 0, 0), (0, 0, 1), (0, 0, 2)]}
    run = tpu.train("while not time.sleep(0.05): pass", background=True)  # which lets no request in
    try:
        grid = view.answer("draw", {"mode": "mean", "rows": 2, "columns": 1, "index": "[:, 10:20, 95:105]"})["grid"]
        np.testing.assert_allclose(grid["mean"], data[:, 10:20, 95:105].astype(float).mean(0).T)
        around = view.answer("draw", {"mode": "largest", "rows": 1, "columns": 2, "index": "5, 200, 333"})
        np.testing.assert_array_equal(around["grid"]["max"], data[5, 195:206, 330:337])
        assert f">{data[5, 195, 330]:.5g}<" in around["panels"][0]["svg"] and ">NaN<" in around["panels"][0]["svg"]
        bars = view.answer("draw", {"mode": "histogram", "index": "0"})["panels"][0]
        assert f"{np.isfinite(data[0]).sum():,} finite values" in bars["svg"]
    finally:
        run.stop()
    tpu.run("tpunb.forget()")
    refusal = view.answer("draw", {"mode": "mean", "index": "1"})["refusal"]
    assert re.search("no copy of these values.*run %tpu_inspect again", refusal)
    assert view.answer("draw", {"mode": "mean", "index": ""})["grid"]["counts"]["NaN"].sum() == 1


def test_large_shards_stay_on_their_devices(tpu, monkeypatch):
    """Only two devices have a replica, as each compiles its own programs. They are 90% full."""
    monkeypatch.setattr(page, "is_watching", lambda: True)
    making = "np.random.default_rng(0).normal(3, 2, (1600, 1280)).astype(np.float32)"
    data = eval(making)
    data[900, 7] = np.nan
    tpu.run(f"""
data = {making}
data[900, 7] = np.nan
data.view(np.uint32)[5, 5] ^= host == 1
big = put(data, mesh=Mesh(jax.devices()[:8:4], "pair"))
del data
from tpunb.backends.jax.memory import simulated
before = jax.local_devices()[0].memory_stats()
if host < 2: simulated.set_capacity(int(before["bytes_in_use"] / 0.9))
""")
    try:
        view, moved = bytes_read(tpu, lambda: tpu.inspect("big"))
    finally:
        tpu.run("simulated.set_capacity(before['bytes_limit'])")
    assert 0 < moved < data.nbytes / 4
    # What an inspection leaves on a device for good is a leak. Being freed a moment after the reply is not.
    growth = "jax.local_devices()[0].memory_stats()['bytes_in_use'] - before['bytes_in_use']"
    wait_until(lambda: max(tpu.eval(growth)) <= 0, 5)
    assert not any("zooming" in name for name in tpu.memory().in_host_memory)
    stats, wide = view.devices[tpu.info.devices[0].id], data.astype(np.float64)
    assert (stats.min, stats.max, stats.nan) == (np.nanmin(data), np.nanmax(data), 1)
    assert (stats.mean, stats.std) == pytest.approx((np.nanmean(wide), np.nanstd(wide)), rel=1e-7)
    assert view.places == {"NaN": [(900, 7)]} and len(view.disagreements) == 1
    assert str(list(map(int, np.unravel_index(np.nanargmax(data), data.shape)))) in repr(view)
    np.testing.assert_allclose(view.heat_map()[0], np.nanmean(wide.reshape(80, 20, 128, 10), (1, 3)), rtol=1e-12)

    def zoom(index):
        return view.answer("draw", {"mode": "mean", "index": index})["grid"]["mean"]

    np.testing.assert_array_equal(zoom("10:20, 30:40"), data[10:20, 30:40])
    run = tpu.train("tpunb.report(begun=1)\nwhile not time.sleep(0.05): pass", background=True)
    try:
        wait_until(lambda: len({row["rank"] for row in run.metrics}) == len(tpu.info.hosts))
        with pytest.raises(tpunb.TpunbError, match="only on the devices, which are busy"):
            zoom("20:30, 30:40")
    finally:
        run.stop()
    tpu.run("del big")
    refusal = view.answer("draw", {"mode": "mean", "index": "20:30, 30:40"})["refusal"]
    assert re.search("donated or dropped since.*run %tpu_inspect again", refusal)
    assert zoom("").shape == (80, 128)


def test_memory_opens_down_to_leaves_and_tells_hbm_from_host_memory(tpu, tmp_path):
    before = used_without_garbage(tpu)
    tpu.run(f"""
offloaded = jax.make_array_from_callback((512, 512), x.sharding.with_memory_kind("pinned_host"), lambda _: np.ones((128, 128), np.float32))
tree = {{"small": put(np.zeros((64, 64), jnp.int4), "data"), "large": put(np.ones((1024, 1024), np.float32), "data"), "far": offloaded}}
del offloaded
checkpoints = tpunb.Checkpoints({str(tmp_path)!r})
""")
    view, on_device = tpu.memory(), 2**20 + 16 * 64 // 2
    assert set(view.variables["tree"].values()) == {on_device} and view.devices[5].used == before + on_device
    assert view.in_host_memory["tree"] == 2**20 // 4 and not any("checkpoints" in name for name in view.variables)
    sharding = tpu.sharding("tree")
    assert set(sharding.bytes_by_device.values()) == {on_device} and "host memory" in repr(tpu.sharding("tree['far']"))
    assert "5 MiB in all" in repr(sharding) and re.search(r"tree +3 arrays +1 MiB +5 MiB\n +large", repr(view))
    rows = repr(tpu.memory("tree")).splitlines()[3:]
    assert [row.split()[0] for row in rows] == ["large", "small", "far"] and "in host memory" in rows[2]
    (row,) = repr(tpu.memory("{'rows': np.zeros((4, 256), np.float32)}")).splitlines()[3:]
    assert re.fullmatch(r"rows +float32\[4, 256\] .* 0 B +4 KiB", row)
    with pytest.raises(tpunb.TpunbError, match="holds no device array"):
        tpu.memory("host")


def test_data_on_the_hosts_is_counted_once_and_a_mapped_file_is_not_read(tpu):
    tpu.run("""
data = np.ones((1000, 256), np.float32)
train, wide = data[:900], np.broadcast_to(np.float32(0), (10**5, 10**5))
np.save("mapped.npy", data)
tree = {"w": x, "file": np.load("mapped.npy", mmap_mode="r")[5:], "loss": float("nan"), "rate": 0.1}
""")
    on_hosts = tpu.memory().in_host_memory
    assert (on_hosts["data, train"], on_hosts["wide"], "tree" in on_hosts) == (1000 * 256 * 4, 4, False)
    view = tpu.inspect("tree")
    assert (view.stats.finite, view.stats.nan) == (64, 1) and "Left out: file (a mapped file)" in repr(view)
