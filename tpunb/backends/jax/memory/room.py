"""Finds out whether the devices have room for something, before the runtime is asked for it.

On a chip an allocation fails inside the launch. If that happens on one host, after the guard's vote, the others hang.
So a program that spans hosts is refused here, before the vote, if even a lower bound of its need doesn't fit.
That bound leaves out a chip's temporaries, as steps run well for which its compiler reports more than is free.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

from tpunb.backends.jax.capacity import sizes
from tpunb.backends.jax.memory import messages, parking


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
        self._news = 0  # the latest for which room was made
        self._served: dict[tuple[str, int], int] = {}  # the same for each program, by its name and its temporaries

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
        temporary = need.temporary if self.stands_in else 0  # only the stand-in's figure is exact
        wanted, free = {device: size + temporary for device, size in need.kept.items()}, sizes.free_bytes()
        if sizes.short_device(wanted, free) is not None:
            # The stand-in's devices also get the arguments of callbacks, which must not wait for their own program.
            parking.find_room(wanted, may_wait=spans_hosts or not self.stands_in)
            free = sizes.free_bytes()
        elif self._takes_precaution(need, free):
            parking.make_room()
            free = sizes.free_bytes()
        self._allowance = max(min(free.values(), default=math.inf) - need.most_kept, 0) / 2
        if (spans_hosts or self.stands_in) and (device := sizes.short_device(wanted, free)) is not None:
            if temporary > max(free[device], 0):
                raise messages.no_room_for_program(need.program, temporary, free[device])
            raise messages.no_room_for_array(need.kept[device], free[device] - temporary, device)

    def _takes_precaution(self, need: Need, free: Mapping[Any, int]) -> bool:
        """Whether to make room for what may fit as it is. That is slow, so it happens once after each failed cell."""
        likely, news = {device: size + need.temporary for device, size in need.kept.items()}, parking.latest_news()
        if sizes.short_device(likely, free) is not None:
            # Each program has its own turn, as the user may have let go of the old weights since an earlier one's.
            key = need.program, need.temporary
            seen, self._served[key] = self._served.get(key, 0), news
            return seen != news
        # A chip pads arrays and leaves gaps between them, so what only just fits by these figures may not fit there.
        if sizes.short_device({device: 2 * size for device, size in likely.items()}, free) is not None:
            seen, self._news = self._news, news
            return seen != news
        return False


room = Room()
