"""Each kind of array that JAX has, through each view. The expected values are NumPy's."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.support.one_host import OneHost
from tpunb.arrays.shards import concrete
from tpunb.backends.jax import arrays
from tpunb.client import inspection
from tpunb.model.errors import TpunbError
from tpunb.ops.arrays.preview import preview
from tpunb.views.arrays.preview import summarise
from tpunb.views.live import page

DATA = np.arange(32, dtype=np.float32).reshape(4, 8)
DTYPES = "bool int2 int4 uint4 int8 float4_e2m1fn float8_e4m3fn float8_e5m2 float8_e8m0fnu bfloat16 complex64"


def mesh(kind=AxisType.Auto):
    return Mesh(np.array(jax.devices()[:8]).reshape(2, 2, 2), ("data", "model", "spare"), axis_types=(kind,) * 3)


def put(values, *spec, kind=AxisType.Auto, memory=None):
    sharding = NamedSharding(mesh(kind), P(*spec), memory_kind=memory)
    return jax.make_array_from_callback(values.shape, sharding, lambda index: values[index])


def unreduced():
    """DATA @ DATA.T, of which each position along `data` has summed half of the products."""
    left, right = put(DATA, "model", "data", kind=AxisType.Explicit), put(DATA.T, "data", kind=AxisType.Explicit)
    with jax.set_mesh(mesh(AxisType.Explicit)):
        return jnp.einsum("ij,jk->ik", left, right, out_sharding=P("model", None, unreduced={"data"}))


def typed(name):
    values = (DATA % 2 + ("e8m0" in name)).astype(getattr(jnp, name).dtype)
    return put(values, "data", "model"), values


def changed_ref():
    ref = jax.new_ref(put(DATA, "data"))
    OneHost(ref=ref).pull("ref")
    ref[...] += 1
    return ref, DATA + 1


def reduced():
    return jax.device_put(DATA, NamedSharding(mesh(AxisType.Explicit), P("model", reduced={"data"}))), DATA


def keys():
    made = jax.random.split(jax.random.key(0), 4)
    return jax.device_put(made, NamedSharding(mesh(), P("data"))), np.asarray(jax.random.key_data(made))


def deleted():
    array = put(DATA, "data")
    array.delete()
    return array


def tracer():
    leaked = []
    jax.eval_shape(leaked.append, DATA)
    return leaked[0]


class OfANewKind(jax.ShapeDtypeStruct):
    sharding = property(lambda self: 1 / 0, lambda self, value: None)


WITH_VALUES = {
    **{name: lambda name=name: typed(name) for name in DTYPES.split()},
    "auto mesh": lambda: (put(DATA, "data"), DATA),
    "explicit mesh": lambda: (put(DATA, "data", kind=AxisType.Explicit), DATA),
    **{kind: lambda kind=kind: (put(DATA, "data", memory=kind), DATA) for kind in ("pinned_host", "unpinned_host")},
    "reduced": reduced,
    "ref": changed_ref,
    "keys": keys,
    "empty": lambda: (put(DATA[:0], None, "model"), DATA[:0]),
    "scalar": lambda: (put(np.array(3, np.float32)), np.float32(3)),
    "one device": lambda: (jax.device_put(DATA, jax.devices()[5]), DATA),
    "pmap": lambda: (jax.pmap(lambda row: row + 1)(DATA), DATA + 1),
}
WITHOUT_VALUES = {
    "deleted": deleted,
    "abstract": lambda: jax.ShapeDtypeStruct((4,), jax.dtypes.float0),
    "gradient of integers": lambda: jax.grad(lambda n: 1.0, allow_int=True)(np.arange(3)),
    "a tracer": tracer,
    "ZeroDivisionError: division by zero": lambda: OfANewKind((4,), np.float32),
}


def shown(view):
    """The text of a view, once its live form has been made too."""
    json.dumps(view.record(), default=np.ndarray.tolist)
    return view.text()


def previewed(session, value, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(arrays.JaxArray, "is_whole", False)  # as if it spanned hosts
        return summarise(session.info, {0: preview(arrays, value)})


@pytest.mark.parametrize("kind", WITH_VALUES)
def test_each_view_has_the_values_and_the_size(kind, monkeypatch):
    array, values = WITH_VALUES[kind]()
    session, numbers = OneHost(a=array), np.abs(values.astype(np.complex128))
    pulled = session.pull("a")
    assert pulled.dtype == values.dtype and pulled.shape == values.shape and pulled.tobytes() == values.tobytes()

    view = inspection.inspect(session, "a")
    assert view.stats.finite == values.size and not view.problems() and shown(view)
    if values.size:
        assert (view.stats.max, view.stats.mean) == pytest.approx((numbers.max(), numbers.mean()))
        assert f"mean {numbers.mean():.5g}" in previewed(session, array, monkeypatch)

    view, held = inspection.sharding(session, "a"), arrays.contents(array)
    indices = held.sharding.devices_indices_map(held.shape)
    assert {shard.device: shard.index for shard in view.shards} == {device.id: i for device, i in indices.items()}
    assert (f"host memory ({kind})" in shown(view)) == ("host" in kind)

    part = values[next(iter(indices.values()))]
    bits = {"int2": 2, "int4": 4, "uint4": 4, "float4_e2m1fn": 4, "bool": jax.dtypes.itemsize_bits(np.dtype(bool))}
    size, view = -(-part.size * bits.get(kind, 8 * part.itemsize) // 8), inspection.memory(session, "a")
    assert max(view.variables.get("a", {0: 0}).values()) == size * ("host" not in kind) and shown(view)


def test_an_unreduced_array_is_shown_as_partial_sums_and_pulled_as_their_total(monkeypatch):
    session = OneHost(u=(array := unreduced()), w=put(DATA))
    terms = np.stack([half @ half.T for half in np.split(DATA, 2, 1)])
    np.testing.assert_array_equal(session.pull("{'u': u}")["u"], DATA @ DATA.T)
    text = previewed(session, array, monkeypatch)
    assert "partial sums" in text and text.endswith(np.array2string(DATA @ DATA.T, separator=", "))

    view = inspection.inspect(session, "u")
    assert (view.stats.finite, view.stats.max, view.stats.mean) == (32, terms.max(), pytest.approx(terms.mean()))
    assert not view.disagreements and "the sum of 2 numbers, one from each device along data" in shown(view)
    assert inspection.inspect(session, "u[3, 1]").stats.min == terms[:, 3, 1].min()
    tree = inspection.inspect(session, "{'u': u, 'w': w}")
    assert tree.stats.max == DATA.max() and "Left out: u (partial sums)" in shown(tree)

    text = shown(inspection.sharding(session, "u"))
    assert "P(model, None, unreduced={data})" in text and "replicated over spare (2 copies)" in text
    assert inspection.memory(session, None).variables["u"] == dict.fromkeys(range(8), 2 * 4 * 4)
    with pytest.raises(TpunbError, match="u is unreduced: .* partial sums along data.*jax.reshard"):
        concrete(arrays, array, "u")


@pytest.mark.parametrize("why", WITHOUT_VALUES)
def test_an_odd_leaf_gets_a_row_that_says_what_is_wrong(why):
    session = OneHost(tree={"good": put(DATA, "data"), "odd": WITHOUT_VALUES[why]()})
    values, places = inspection.inspect(session, "tree"), inspection.sharding(session, "tree")
    assert values.stats.mean == DATA.mean() and why in shown(values) and why in shown(values.leaves["['odd']"])
    assert set(places.bytes_by_device.values()) == {DATA.nbytes // 2} and why in shown(places.leaves["['odd']"])
    for view in (values, places, inspection.memory(session, "tree")):
        assert re.search(r"(?m)^odd  ", shown(view))
    assert why != "gradient of integers" or session.pull("tree")["odd"].dtype == jax.dtypes.float0
    assert inspection.memory(session, None).variables["tree"] == dict.fromkeys(range(8), DATA.nbytes // 2)


def test_an_array_that_raises_when_it_is_read_spoils_no_other(monkeypatch):
    def is_ready(array):
        if array.shape == (3,):
            raise jax.errors.JaxRuntimeError("INTERNAL: its program failed")
        return True

    session = OneHost(tree={"good": put(DATA, "data"), "bad": put(np.ones(3))}, alone=put(np.ones(3)))
    monkeypatch.setattr(arrays.JaxArray, "is_ready", is_ready)
    values, memory = inspection.inspect(session, "tree"), inspection.memory(session, None)
    assert values.stats.mean == DATA.mean() and re.search("bad is unreadable .*its program failed", shown(values))
    assert re.search(r"(?m)^alone +float32\[3\] +replicated +unknown", shown(memory))
    assert "tree.bad is unreadable" in memory.text() and set(memory.variables["tree"].values()) == {DATA.nbytes // 2}


def test_a_node_that_jax_cannot_flatten_hides_no_array():
    @jax.tree_util.register_pytree_node_class
    class Broken:
        tree_flatten = tree_unflatten = lambda *_: 1 / 0

    array, broken, unsortable = put(DATA), Broken(), {1: put(DATA), "a": None}
    broken.inner, unsortable["a"] = array, unsortable
    found = arrays.leaves([[[[(array, broken, unsortable)]]]])
    assert [path.removeprefix("[0]" * 4) for path, _ in found] == ["[0]", "[1].inner", "[2][1]"]


def test_a_sparse_array_is_its_values_and_their_indices():
    sparse = pytest.importorskip("jax.experimental.sparse")
    session = OneHost(s=sparse.BCOO((jnp.array([2.0, 6.0]), jnp.array([[0, 1], [2, 2]])), shape=(3, 3)))
    assert [row.path for row in inspection.sharding(session, "s").rows] == ["data", "indices"]
    assert inspection.inspect(session, "s").stats.mean == 4 and session.pull("s").data.tolist() == [2, 6]


def test_inside_a_shard_map_a_shape_names_its_manual_axes():
    inside = NamedSharding(mesh(AxisType.Manual).abstract_mesh, P())
    view = inspection.sharding(OneHost(a=jax.ShapeDtypeStruct((4,), np.float32, sharding=inside)), "a")
    assert "(manual: data, model, spare)" in shown(view)


def test_memory_points_out_a_large_array_that_is_whole_on_every_device():
    large = np.zeros(2**18, np.float32)
    view = inspection.memory(OneHost(whole=put(large), split=put(large, "data"), small=put(DATA)), None)
    notes = {row["keys"][0]: row["note"] for row in view.record()["parts"][2]["nodes"] if row["note"]}
    assert notes == {"whole": "replicated, 8 copies"} and "may use 31.2 GiB of a v6e device's 32 GiB" in view.text()


def test_the_largest_numbers_overflow_no_statistic():
    values = np.array([1.7e308, 1.7e308, -1.7e308, -1.7e308, *[0] * 12])
    with jax.enable_x64():
        view = inspection.inspect(OneHost(a=put(values, ("data", "model", "spare"))), "a")
    assert (view.stats.mean, view.stats.std, view.devices[1].mean) == pytest.approx((0, 8.5e307, -1.7e308))


@pytest.mark.parametrize("index", ["[3, 5]", "[1:3, -1]", "[2]", "[..., 3:5]", "[1:][0]"])
def test_a_slice_is_on_the_devices_that_hold_its_elements(index):
    array = put(DATA, "data", ("model", "spare"))
    session, wanted = OneHost(p={"m": array}, shape=arrays.abstract(array)), eval(f"DATA{index}")
    holders = [shard.device.id for shard in array.addressable_shards if np.isin(shard.data, wanted).any()]
    for name in ("p['m']", "shape"):
        view = inspection.sharding(session, name + index)
        assert [shard.device for shard in view.shards] == holders == view.record()["parts"][-1]["chosen"]["devices"]
        assert re.match(rf"{re.escape(name)}\[.*\] is on devices? {holders[0]}\b.* chip", view.text().splitlines()[1])
    assert "This is all of p['m']" in inspection.memory(session, f"p['m']{index}").text()


def test_an_index_that_makes_a_new_array_says_so_and_a_key_is_found_where_it_lies():
    (array, values), session = keys(), OneHost(m=put(DATA, "data"))
    assert "made a new array" in inspection.sharding(session, "m[::2]").text()
    view = inspection.inspect(OneHost(k=array), "k[3]")
    assert list(view.devices) == [4, 5, 6, 7] and view.stats.max == values[3].max() and "key<fry>[4]" in shown(view)


def test_a_view_that_can_zoom_no_more_shows_its_first_picture_and_says_what_to_run(monkeypatch):
    monkeypatch.setattr(page, "is_watching", lambda: True)
    session = OneHost(m=put(np.arange(800.0).reshape(20, 40), "data", ("model", "spare")))
    view = inspection.inspect(session, "m")
    drawn = view.answer("draw", {"mode": "mean", "index": "15, 25"})
    assert drawn["chosen"]["devices"] == [6] and "[15, 25] is on device 6 · host 0 · chip" in drawn["chosen"]["label"]
    session.closed = True
    drawn = view.answer("draw", {"mode": "histogram", "index": "1:3"})
    assert re.search("%tpu_connect.*%tpu_inspect again", drawn["refusal"]) and drawn["grid"]["shape"] == (20, 40)
    controls = [(control["value"], control.get("isOff", False)) for control in drawn["controls"]]
    assert controls == [("largest", False), (0, True), (1, True), ("[:, :]", True)]
