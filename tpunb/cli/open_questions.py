"""What only a real slice can say about its runtime. Each function returns its finding, and no answer is a failure."""

from __future__ import annotations

import contextlib
import io

from tpunb.cli.clusters import say
from tpunb.client.slice import Slice
from tpunb.model.errors import HostLostError, RemoteError
from tpunb.model.grouping import group_by_value
from tpunb.model.hosts import name_hosts
from tpunb.model.units import format_bytes
from tpunb.process.machine.growth import is_leak

_COPIES = 20
_LAUNCH_SECONDS = 20

# tpunb may already keep source lines out of programs, so they are also tried with JAX's default limit.
_FINGERPRINTS = """
from tpunb.backends.jax.guard.locations import are_in_fingerprints
fingerprints = [jax.jit(f).lower(x).compile().runtime_executable().fingerprint for f in (jnp.negative, jnp.sum)]
lines_count_here, limit = are_in_fingerprints(), jax.config.jax_traceback_in_locations_limit
jax.config.update("jax_traceback_in_locations_limit", 10)
try:
    lines_count_in_jax = are_in_fingerprints()
finally:
    jax.config.update("jax_traceback_in_locations_limit", limit)
"""
_PINNING = """
import numpy as np
from tpunb.backends.jax import arrays, copying
from tpunb.process.machine.growth import resident_bytes
def size_after_a_copy(shards):
    for pinned in copying.in_pinned_memory([shards])[0].values():
        arrays.read(pinned)
    return resident_bytes()
def growth_over(count, shard_bytes):
    values = np.ones(shard_bytes // 4, np.float32)
    shards = {device.id: jax.device_put(values, device) for device in jax.local_devices()}
    jax.block_until_ready(shards)
    before = resident_bytes()
    sizes = [size_after_a_copy(shards) for _ in range(count)]
    return sizes[-1] - sizes[0], sizes[0] - before, shard_bytes * len(shards)
"""
# The alarm ends the worker, whatever its threads are stuck in. A restart must follow in any case.
_WITHIN_LIMIT = """
import signal
signal.signal(signal.SIGALRM, signal.SIG_DFL)
signal.alarm({seconds})
try:
    {statement}
finally:
    signal.alarm(0)
"""


def _same_or_by_host(answers: list[str]) -> str:
    groups = group_by_value(dict(enumerate(answers)))
    return answers[0] if len(groups) == 1 else "; ".join(f"{one} on {name_hosts(ids)}" for one, ids in groups.items())


def fingerprints_across_hosts(tpu: Slice) -> str:
    """A TPU derives a launch's id from its executable's fingerprint, and halts if hosts' ids differ."""
    tpu.run(_FINGERPRINTS)
    by_host = tpu.eval("tuple(fingerprints)")
    if not all(map(all, by_host)):
        return "the runtime gives executables no fingerprints."
    groups = group_by_value(dict(enumerate(by_host)))
    equality = (
        "are equal on all hosts"
        if len(groups) == 1
        else f"DIFFER between {' and '.join(map(name_hosts, groups.values()))}"
    )
    in_jax, here = (
        _same_or_by_host(tpu.eval(f"'yes' if {name} else 'no'")) for name in ("lines_count_in_jax", "lines_count_here")
    )
    return (
        f"those of two programs {equality}. Do source lines change them? In plain JAX: {in_jax}. Under tpunb: {here}."
    )


def growth_of_pinned_memory(tpu: Slice) -> str:
    tpu.run(_PINNING)
    shard_bytes = 2**22 if tpu.info.simulated else 2**26
    later, first, copied = max(tpu.eval(f"growth_over({_COPIES}, {shard_bytes})"))
    verdict = "It is KEPT, so copies will turn to ordinary memory" if is_leak(later, copied) else "It doesn't pile up"
    return (
        f"with copies of {format_bytes(copied)}, a worker grew by {format_bytes(max(0, first))} in the first, and by "
        f"{format_bytes(max(0, later))} in the next {_COPIES - 1} together. {verdict}."
    )


def _try_unguarded(tpu: Slice, statement: str) -> str | None:
    """Says how the statement failed, if it did."""
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # a simulation warns of the very thing that is tried
            tpu.run(_WITHIN_LIMIT.format(seconds=_LAUNCH_SECONDS, statement=statement), guard=False)
    except (HostLostError, RemoteError) as error:
        return f"hung for {_LAUNCH_SECONDS} s." if "SIGALRM" in str(error) else f"failed:\n{str(error)[-3000:]}\n"
    return None


def a_lone_launch(tpu: Slice) -> str:
    """Host 0 alone launches a program that spans hosts and has no collective. It may leave the slice halted."""
    if len(tpu.info.hosts) == 1:
        return "there is only one host, so none is possible."
    say(f"  A launch on host 0 alone may now halt the chips, or hang for {_LAUNCH_SECONDS} s. A restart follows.")
    confirmed = "That confirms tpunb's rule that every host must make every launch."
    tpu.run("expected = float(halve(x).sum())")  # so that no compilation counts towards the limit
    if failure := _try_unguarded(tpu, "if jax.process_index() == 0: halve(x).block_until_ready()"):
        return f"it {failure} {confirmed}"
    if failure := _try_unguarded(tpu, "found = float(halve(x).sum())"):
        return f"it ended, but the next launch on all hosts {failure} {confirmed}"
    if not all(tpu.eval("found == expected", guard=False)):
        return f"it ended, but the next launch on all hosts gave a wrong value. {confirmed}"
    return "it worked, and so did the next launch on all hosts. This runtime allows more than tpunb's guard does."
