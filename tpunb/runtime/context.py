"""This process's place in a slice, if it has one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tpunb.model.errors import TpunbError

if TYPE_CHECKING:
    from tpunb.backends.protocol import Backend
    from tpunb.guard.guard import Guard
    from tpunb.guard.request_state import RequestState
    from tpunb.run_log.recorder import Recorder
    from tpunb.runtime.dead_threads import DeadThreads
    from tpunb.runtime.failures import Failures


class Runtime:
    """What the `tpunb.*` host calls need. A worker is one, and so is a process of a Ray Train job."""

    backend: Backend
    guard: Guard
    failures: Failures
    dead_threads: DeadThreads
    rank: int
    hosts: tuple[int, ...]  # of each rank
    recorder: Recorder | None = None  # while a run is going
    datasets: dict[str, Any] = {}

    def serve(self) -> None:
        """Runs the next request that is waiting."""
        raise NotImplementedError

    def share_classes(self, activation: RequestState) -> None:
        """Has the classes that its cell has defined so far count as the same on all hosts."""

    @property
    def own_recorder(self) -> Recorder | None:
        """None in a cell that runs between two steps, which is no part of the run."""
        activation = self.guard.activation
        return self.recorder if activation is None or activation.request.is_run else None

    def own_thread(self, call: str) -> RequestState:
        if (activation := self.guard.activation) is None:
            raise TpunbError(f"tpunb.{call} waits for the other hosts, so call it on the cell's own thread.")
        return activation

    def note(self, text: str) -> None:
        """Tells the user something that all hosts know."""
        if (recorder := self.own_recorder) is None:
            print(text)
        elif self.rank == 0:
            recorder.write({"type": "note", "text": text})


runtime: Runtime | None = None


def require_runtime(call: str) -> Runtime:
    if runtime is None:
        raise TpunbError(f"tpunb.{call} works on the hosts. Use it in a %%tpu cell, or under tpu.call or tpu.train.")
    return runtime
