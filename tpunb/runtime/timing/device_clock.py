"""A clock that counts the devices' queue. It is read at once, and tells the time when the devices have caught up."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from queue import SimpleQueue

from tpunb.backends.capabilities import DeviceQueue, Fence
from tpunb.process.background import start_thread
from tpunb.process.frames import never_interrupt

never_interrupt(__file__)


@dataclass(slots=True, eq=False)
class Moment:
    """A place in the run's code, with the time by which both the host and its devices had passed it."""

    at: float  # by `perf_counter`; only the host's time until the moment has passed
    fences: Sequence[Fence]
    ends_hold: bool
    is_fenced: bool = False  # otherwise the devices may be behind it
    has_passed: bool = False
    held: float = 0.0  # for how long the run had been held by then

    def since(self, earlier: Moment) -> float:
        return (self.at - self.held) - (earlier.at - earlier.held)


class DeviceClock:
    """Moments pass in the order in which they were read. Only the run's own thread reads them."""

    def __init__(self, queue: DeviceQueue | None) -> None:
        self._queue = queue
        self._coming: deque[Moment] = deque()
        self._latest = Moment(time.perf_counter(), (), ends_hold=False, has_passed=True)
        self._holds, self._has_fences = 0, False
        self._passing = threading.Lock()
        self._awaited: SimpleQueue[Moment | None] = SimpleQueue()
        if queue:
            queue.prepare()
            start_thread("clock", self._follow)

    def read(self, counts_queue: bool = True) -> Moment:
        """Without `counts_queue` this launches no fence, and the latest programs count only from the next moment."""
        fences = None
        if self._queue and counts_queue:
            fences = self._queue.fence()
            self._has_fences = fences is not None
        moment = Moment(time.perf_counter(), fences or (), ends_hold=self._holds > 0, is_fenced=self._has_fences)
        self._coming.append(moment)
        self.catch_up()  # as the other thread may wait for the GIL for longer than a step takes
        if moment.fences:
            self._awaited.put(moment)
        return moment

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        """Leaves out the time of the code inside it. The devices' time on what was queued before still counts."""
        self.read()
        self._holds += 1
        try:
            yield
        finally:
            self.read()
            self._holds -= 1

    def catch_up(self) -> None:
        """Lets the moments pass that the devices have reached. Any thread may call this."""
        with self._passing:
            while self._coming and all(fence.is_ready() for fence in self._coming[0].fences):
                moment, latest = self._coming.popleft(), self._latest
                moment.at = time.perf_counter() if moment.fences else max(moment.at, latest.at)
                moment.held = latest.held + (moment.at - latest.at if moment.ends_hold else 0)
                moment.fences, moment.has_passed, self._latest = (), True, moment

    @property
    def is_behind(self) -> bool:
        """Whether the devices have yet to come to some moment. Any thread may ask."""
        self.catch_up()
        return bool(self._coming)

    def wait(self) -> None:
        """Returns once the devices have come to every moment. Other threads run meanwhile."""
        with self._passing:
            fences = [fence for moment in self._coming for fence in moment.fences]
        for fence in fences:
            fence.wait()
            self.catch_up()

    def close(self) -> None:
        self._awaited.put(None)

    def _follow(self) -> None:
        while moment := self._awaited.get():
            for fence in moment.fences:
                fence.wait()
            self.catch_up()
