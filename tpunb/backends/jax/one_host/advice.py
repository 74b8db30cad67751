"""One line with the cause and the remedy, for each of JAX's usual errors in code that was written for one host."""

from __future__ import annotations

import linecache
import re
import traceback
from types import FrameType
from typing import Any

import jax

from tpunb.backends.jax import arrays
from tpunb.backends.jax.one_host.allowances import NOT_THE_SAME
from tpunb.model.hosts import name_ranks

_SPANS = (
    "The array spans hosts, and this one has only a part. To get all of such an array x, call "
    "jax.experimental.multihost_utils.process_allgather(x, tiled=True) on every host. print(x) works as it is."
)
_ELSEWHERE = (
    "This host has none of the devices, which belong to {others}: jax.devices() lists those of all hosts. Make the "
    "mesh from all {total} of them, or use jax.local_devices() for what each host does by itself."
)
_MESH = (
    "The {hosts} hosts have {total} devices together, and jax.devices() lists them all. Give the mesh a shape whose "
    "product is jax.device_count(), and not one host's {local}."
)
_PMAP = (
    "pmap takes one row for each of this host's {local} devices, and not for all {total}. Give each host its own part "
    "of the data, with a first axis of jax.local_device_count()."
)
_DIFFERENT = (
    "Each host runs the whole program, so unseeded random numbers differ. Seed them alike, as with np.random.seed(0). "
    "If each host has its own part of the data, use jax.make_array_from_process_local_data(sharding, part)."
)
_TIED = (
    "The array is on this host's own devices, from where JAX doesn't spread it over hosts. If each host has all of it, "
    "use jax.device_put(np.asarray(x), sharding). If only this one has it, make it on a mesh of all devices."
)
_KEY = "device_put can't spread a PRNG key over hosts. Use jax.jit(lambda key: key, out_shardings=sharding)(key)."
_NUMPY = "jit doesn't split a NumPy array over hosts. Give it jax.device_put(x, sharding) instead."
_CLOSURE = "A jitted function can't have an array that spans hosts as a constant. Pass the array as an argument."
_ORDER = (
    "The mesh of jax.set_mesh has the slice's devices in another order than the target's. Call device_put inside "
    "`with jax.set_mesh(sharding.mesh):`."
)
_BY_MESSAGE = {
    NOT_THE_SAME: _DIFFERENT,
    "Closing over jax.Array that spans": _CLOSURE,
    "Passing non-trivial shardings for numpy inputs": _NUMPY,
    r"Number of devices \d+ must (equal|be >=) the product": _MESH,
    "Received incompatible devices.*_device_put_reshard": _ORDER,
}
_NEEDS_WHOLE = "Fetching value for `jax.Array` that spans|the first argument must be a fully addressable array"
_NEEDS_OWN_DEVICES = "For a cross-host reshard|device_put's second argument must be|should match the aval mesh"


def advice_on(error: BaseException) -> str:
    """The error may be a library's own, which it raised on meeting JAX's."""
    seen = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen and jax.process_count() > 1:
        if line := _advice(link):
            return f"Hint: {line}"
        seen.add(id(link))
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
    return ""


def _advice(error: BaseException) -> str:
    stack = list(traceback.walk_tb(error.__traceback__))
    if not stack or not isinstance(error, AssertionError | ValueError | RuntimeError | IndexError):
        return ""
    values = [value for frame, _ in stack if _module(frame).startswith("jax.") for value in frame.f_locals.values()]
    values += [item for value in values if type(value) in (tuple, list) for item in value]
    others = next(filter(None, map(_owners_if_elsewhere, reversed(values))), "")
    counts = {"hosts": jax.process_count(), "total": jax.device_count(), "local": jax.local_device_count()}
    return _template(str(error), stack, bool(others)).format(others=others, **counts)


def _template(message: str, stack: list[tuple[FrameType, int]], is_elsewhere: bool) -> str:
    for pattern, template in _BY_MESSAGE.items():
        if re.search(pattern, message):
            return template
    last, line = stack[-1]
    is_in_array = _module(last) == "jax._src.array"
    if re.search(_NEEDS_WHOLE, message) or (is_in_array and not message and "iter" in last.f_code.co_name):
        return _ELSEWHERE if is_elsewhere and not any(map(_is_shared, last.f_locals.values())) else _SPANS
    is_in_pmap = any(_module(frame) == "jax._src.pmap" for frame, _ in stack)
    if is_elsewhere and (is_in_array or is_in_pmap or re.search(_NEEDS_OWN_DEVICES, message)):
        return _ELSEWHERE
    if "device_put's second argument must be" in message:
        is_key = any(arrays.is_array(value) and arrays.is_key(value) for value in last.f_locals.values())
        return _KEY if is_key else _TIED
    if is_in_pmap and _has_too_many_rows(stack):
        return _PMAP
    is_reshape = message.startswith(f"cannot reshape array of size {jax.device_count()} ")
    return _MESH if is_reshape and "devices" in linecache.getline(last.f_code.co_filename, line) else ""


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_shared(value: Any) -> bool:
    return arrays.is_array(value) and not value.is_fully_addressable and bool(value.sharding.addressable_devices)


def _owners_if_elsewhere(value: Any) -> str:
    """Names the hosts of an array or a mesh that has no device on this one."""
    if arrays.is_array(value):
        devices = value.sharding.device_set
    elif isinstance(value, jax.sharding.Mesh) and not value.empty:
        devices = value.devices.flat
    else:
        return ""
    ranks = {device.process_index for device in devices}
    return "" if jax.process_index() in ranks else name_ranks(ranks)


def _has_too_many_rows(stack: list[tuple[FrameType, int]]) -> bool:
    """Whether the arguments of the outermost `pmap` have more rows than this host has devices."""
    calls = (frame.f_locals for frame, _ in stack if _module(frame) == "jax._src.pmap")
    leaves = jax.tree.leaves(next((call["args"] for call in calls if "args" in call), ()))
    return any(getattr(leaf, "shape", ())[:1] == (jax.device_count(),) for leaf in leaves)
