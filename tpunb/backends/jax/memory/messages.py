"""The errors of a TPU that is out of memory, in libtpu's words, so that code which catches those catches these."""

from __future__ import annotations

import jax


def _size(count: float) -> str:
    if count < 1024:
        return f"{max(count, 0):.0f}B"
    if count < 1024**2:
        return f"{count / 1024:.1f}K"
    power = 2 if count < 1024**3 else 3 if count < 1024**4 else 4
    return f"{count / 1024**power:.2f}{'MGT'[power - 2]}"


def _exhausted(text: str) -> Exception:
    return jax.errors.JaxRuntimeError(f"RESOURCE_EXHAUSTED: {text}")


def no_room_for_array(wanted: int, free: int, device: jax.Device) -> Exception:
    place = "x".join(map(str, getattr(device, "coords", (0, 0, 0))))
    return _exhausted(
        f"Error allocating device buffer: Attempting to allocate {_size(wanted)}. That was not possible. "
        f"There are {_size(free)} free.; ({place}_HBM{getattr(device, 'core_on_chip', 0)})"
    )


def no_room_for_program(name: str, wanted: int, free: int) -> Exception:
    return _exhausted(
        f"Error loading program '{name}': Attempting to reserve {_size(wanted)} at the bottom of memory. That was not "
        f"possible. There are {_size(free)} free, 0B reserved, and {_size(free)} reservable."
    )


def too_big_to_compile(program: int, arguments: int, capacity: int) -> Exception:
    used = program + arguments
    return _exhausted(
        "XLA:TPU compile permanent error. Ran out of memory in memory space hbm. "
        f"Used {_size(used)} of {_size(capacity)} hbm. Exceeded hbm capacity by {_size(used - capacity)}.\n\n"
        f"Total hbm usage >= {_size(used)}:\n"
        f"    reserved   {_size(0):>12}\n"
        f"    program    {_size(program):>12}\n"
        f"    arguments  {_size(arguments):>12}"
    )
