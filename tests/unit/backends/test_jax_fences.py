"""Fences on devices that are busy, full or cleared out."""

from unittest import mock

import jax
import numpy as np
import pytest

from tpunb.backends.jax import training
from tpunb.backends.jax.profiling import fences
from tpunb.process import hooks, patches
from tpunb.runtime.zooming.idleness import Idleness


@pytest.fixture(autouse=True)
def one_device(monkeypatch):
    devices = jax.local_devices()[:1]
    monkeypatch.setattr(jax, "local_devices", lambda: devices)
    monkeypatch.setattr(fences, "_programs", {})
    monkeypatch.setattr(fences, "_used", {tuple(devices)})
    monkeypatch.setattr(patches, "_failures", {})
    monkeypatch.setattr(hooks.JAX_LAUNCH, "is_on", True)
    monkeypatch.setattr(hooks.JAX_FENCES, "is_on", False)
    fences.prepare()


churn = jax.jit(lambda x: jax.lax.fori_loop(0, 4000, lambda _, x: jax.numpy.cos(x), x))


def queue_work():
    """It takes some tenths of a second."""
    return churn(np.ones(2**14, np.float32))


def test_deleting_all_live_arrays_neither_crashes_nor_hurries_a_fence():
    result, earlier = queue_work(), jax.live_arrays()
    (fence,) = fences.fence()
    for array in jax.live_arrays():
        if not any(array is other for other in earlier):
            array.delete()
    assert not fence.is_ready()
    fence.wait()
    assert result.is_ready() and fence.is_ready()


def test_a_reported_scalar_that_is_deleted_crashes_nothing():
    loss, earlier = jax.numpy.float32(3), jax.live_arrays()
    reading = training.JaxTraining.read_later(None, loss)
    assert np.asarray(reading) == 3
    reading = training.JaxTraining.read_later(None, loss)
    for array in jax.live_arrays():
        if not any(array is other for other in earlier):
            array.delete()
    assert reading.is_ready()
    with pytest.raises(RuntimeError, match="deleted"):
        np.asarray(reading)


@pytest.mark.parametrize(
    ("error", "goes_on"),
    [(ValueError("RESOURCE_EXHAUSTED"), True), (jax.errors.JaxRuntimeError("INTERNAL"), True), (TypeError(), False)],
)
def test_a_fence_that_fails_spares_the_loop(error, goes_on):
    (lane,) = fences._programs
    with mock.patch.dict(fences._programs, {lane: mock.Mock(**{"execute_sharded.side_effect": error})}):
        assert fences.fence() is None
    fences._used.add(lane)
    assert bool(fences.fence()) == goes_on == (not patches.failed_hooks())


def test_an_idle_worker_is_not_borrowed_until_its_devices_are_done():
    idleness, result = Idleness(fences), queue_work()
    for _ in range(2):
        with idleness.lent(), idleness.borrowed(0.01) as is_idle:
            assert not is_idle or result.is_ready()
    idleness._waiter.join()
    with idleness.lent(), idleness.borrowed(20) as is_idle:
        assert is_idle
    assert len(fences.fence()) == 1  # a paused run's clock still gets its own
