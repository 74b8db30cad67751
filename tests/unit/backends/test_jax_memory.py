"""Making room on devices whose figures are a real chip's, and arrays that wait in the host's memory."""

import threading
from types import SimpleNamespace
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tpunb.backends.jax import copying
from tpunb.backends.jax.capacity import sizes
from tpunb.backends.jax.memory import parking
from tpunb.backends.jax.memory.room import Need, Room
from tpunb.backends.jax.planning.abstract_call import make_portable
from tpunb.runtime.failures import Failures
from tpunb.training.saving.replacement import Replacement

VALUES = np.arange(1024, dtype=np.float32)
GB = 10**9


@pytest.fixture
def chip(monkeypatch):
    """A device that has `free` bytes, and `queued` more after a wait. `did` lists the slow things that were done."""
    chip = SimpleNamespace(device=jax.devices()[0], free=0, queued=0, did=[])
    wait = parking.wait_for_devices

    def drain():
        wait()
        chip.did.append("wait")
        chip.free, chip.queued = chip.free + chip.queued, 0

    monkeypatch.setattr(sizes, "free_bytes", lambda: {chip.device: chip.free})
    monkeypatch.setattr(parking, "wait_for_devices", drain)
    monkeypatch.setattr(parking, "gc", SimpleNamespace(collect=lambda: chip.did.append("collect")))
    monkeypatch.setattr(parking, "_idle", [])
    monkeypatch.setattr(parking, "_news", 0)
    return chip


@pytest.fixture
def runtime(chip):
    backend, namespace = Mock(parking=parking, advice_on=lambda error: None), {}
    return SimpleNamespace(backend=backend, namespace=namespace, failures=Failures(backend, namespace))


def parked(array):
    holder = [array]
    assert parking.make_way_for_twin(holder, [holder]) == array.nbytes
    return holder[0]


def test_a_chips_temporaries_refuse_nothing_and_park_once_after_an_error(chip):
    chip.free, room, idle = 51 * GB, Room(), [jnp.asarray(VALUES)]
    start, step = (Need.of({chip.device: GB}, 56 * GB, name) for name in ("start", "step"))
    room.claim(step, spans_hosts=True)
    assert chip.did == []

    weights = idle[0]
    parking.offer([idle])
    parking.note_new_idle()
    room.claim(start, spans_hosts=True)
    assert idle[0] is weights
    del weights
    for _ in range(5):
        room.claim(step, spans_hosts=True)
    assert chip.did == ["collect"] * 2 and idle[0].sharding.memory_kind == "pinned_host"


@pytest.mark.parametrize("spans_hosts", [False, True])
def test_room_is_made_only_if_waiting_is_not_enough(chip, spans_hosts):
    chip.queued = 3 * GB
    with jax.transfer_guard("disallow_explicit"):
        jax.eval_shape(lambda: Room().claim(Need.of({chip.device: 2 * GB}), spans_hosts))
    assert chip.did == ["wait"]
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"allocate 3\.73G\. .* 2\.79G free"):
        Room().claim(Need.of({chip.device: 4 * GB}, 56 * GB), spans_hosts=True)
    assert chip.did == ["wait", "wait", "collect"]


def test_a_state_is_not_parked_for_room_that_queued_work_frees(chip):
    chip.queued, state = GB, [jnp.asarray(VALUES)]
    assert parking.make_way_for_twin(state, [state]) == 0 and chip.did == ["wait"]


@pytest.mark.parametrize("is_committed", [False, True])
def test_a_copy_of_a_parked_array_is_built_on_the_devices(chip, is_committed):
    array = jax.device_put(VALUES, chip.device if is_committed else None)
    built = copying.build(copying.describe_array(parked(array)), lambda _: VALUES.view(np.uint8))
    assert (built.format, built.committed) == (array.format, is_committed) and (built == VALUES).all()


def test_a_failed_restore_spares_the_frames_of_the_error_being_handled(runtime):
    def fail(weights):
        raise RuntimeError

    state = [jnp.asarray(VALUES)]
    try:
        fail("the user's")
    except RuntimeError as error:
        with pytest.raises(RuntimeError) as failure, Replacement(runtime) as replacement:
            replacement.make_way_for_twin(state)
            fail("half read")
        assert error.__traceback__.tb_next.tb_frame.f_locals == {"weights": "the user's"}
        assert failure.tb.tb_next.tb_frame.f_locals == {}


def test_a_plan_takes_a_parked_array_for_one_on_the_devices(chip):
    mesh = jax.make_mesh((1,), ("data",))
    array = jax.device_put(VALUES, jax.NamedSharding(mesh, jax.P("data")))
    call, _ = make_portable(abs, (parked(array),), {}, "abs")
    assert call.open(mesh)[1][0].sharding == array.sharding


def test_only_an_error_from_a_parked_array_is_explained_as_one(runtime):
    state = parked(jnp.asarray(VALUES))
    with pytest.raises(ValueError, match="memory_space") as failure:
        jax.jit(lambda w: w + jnp.ones(w.shape))(state)
    assert "only between a cell's top-level statements" in runtime.failures._keep_and_format(failure.value)
    unrelated = "Ran out of memory in memory space hbm."
    assert runtime.failures._keep_and_format(ValueError(unrelated)) == f"ValueError: {unrelated}"


def test_an_array_that_cannot_return_is_tried_again_only_after_a_change(chip, runtime):
    runtime.namespace["w"], returns = parked(jnp.asarray(VALUES)), runtime.failures.returns
    for change in (returns.expect, parking.note_new_idle):
        chip.did.clear()
        change()
        for _ in range(3):
            returns.before_statement()
        assert chip.did == ["wait", "collect"]
    chip.free = VALUES.nbytes
    returns.before_statement()
    assert runtime.namespace["w"].sharding.memory_kind == "device"


def test_arrays_come_back_that_another_thread_is_just_parking(chip, monkeypatch):
    chip.free, idle, move = GB, [jnp.asarray(VALUES)], parking._move
    taker = threading.Thread(target=parking.bring_back, args=([idle], False))

    def move_while_wanted(array, home):
        if home is None:
            taker.start()
            taker.join(0.1)
        return move(array, home)

    monkeypatch.setattr(parking, "_parked", type(parking._parked)())
    monkeypatch.setattr(parking, "_move", move_while_wanted)
    parking.offer([idle])
    parking.make_room()
    taker.join()
    assert idle[0].sharding.memory_kind == "device"
