"""Finds out whether the devices have room for something, before the runtime is asked for it.

On a chip an allocation fails inside the launch. If that happens on one host, after the guard's vote, the others hang.
So a program that spans hosts is refused here, before the vote, if even a lower bound of its need doesn't fit.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from tpunb.backends.jax.memory import messages, parking, sizes
from tpunb.backends.jax.profiling.tracer import wait_for_devices


class Need(NamedTuple):
    """What a program or a transfer wants of the devices."""

    kept: Mapping[Any, int]  # by device, the bytes of its new arrays, less those whose memory it takes over
    most_kept: int
    temporary: int = 0  # on each of those devices, while it runs
    program: str = ""

    @classmethod
    def of(cls, kept: Mapping[Any, int], temporary: int = 0, program: str = "") -> Need:
        return cls(kept, max(kept.values(), default=0), temporary, program)


class Room:
    """Asks the runtime only once half of what was free at its latest look may have been taken."""

    def __init__(self) -> None:
        self.stands_in = False  # for a chip's allocator, in a simulation. So it refuses all that doesn't fit
        self._allowance: float = 0
        self._thread = threading.local()

    def look_again(self) -> None:
        self._allowance = 0

    def claim(self, need: Need, spans_hosts: bool = False) -> None:
        """Makes room if there is too little. It raises if that doesn't help, unless it can leave that to the chip."""
        if need.most_kept + need.temporary <= self._allowance:
            self._allowance -= need.most_kept
        elif not getattr(self._thread, "is_looking", False):  # waiting and parking make small claims of their own
            self._thread.is_looking = True
            try:
                self._look(need, spans_hosts)
            finally:
                self._thread.is_looking = False

    def _look(self, need: Need, spans_hosts: bool) -> None:
        wanted = {device: size + need.temporary for device, size in need.kept.items()}
        free = sizes.free_bytes()
        # A chip pads arrays and leaves gaps between them, so what only just fits by these figures may not fit there.
        is_tight = sizes.short_device({device: 2 * size for device, size in wanted.items()}, free) is not None
        if sizes.short_device(wanted, free) is not None or (is_tight and parking.take_news()):
            parking.make_room()
            free = sizes.free_bytes()
        if spans_hosts and sizes.short_device(wanted, free) is not None:
            _wait_for_queued_work()
            free = sizes.free_bytes()
        self._allowance = max(min(free.values(), default=math.inf) - need.most_kept, 0) / 2
        if (spans_hosts or self.stands_in) and (device := sizes.short_device(wanted, free)) is not None:
            if need.temporary > max(free[device], 0):
                raise messages.no_room_for_program(need.program, need.temporary, free[device])
            raise messages.no_room_for_array(need.kept[device], free[device] - need.temporary, device)


def _wait_for_queued_work() -> None:
    """A program that is still to run holds its arguments and its results, even those that Python has let go of."""
    try:
        wait_for_devices()
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):  # which the runtime says only after it has waited itself
            raise


room = Room()
