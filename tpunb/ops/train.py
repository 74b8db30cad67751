"""One attempt at a run: of a training loop, or of a script."""

from __future__ import annotations

import abc
import functools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tpunb.files.pinning import pinned
from tpunb.ops.base import Op
from tpunb.protocol.runs import NOT_FINITE, RUN_ENTRIES, DatasetSource, NotFinite
from tpunb.run_log.copies import Copies
from tpunb.scripts.script import Script
from tpunb.training import datasets
from tpunb.training.recording import call_loop, recording
from tpunb.training.saving import nan_pause
from tpunb.training.stopped_frames import keeping_locals
from tpunb.transport.serialization import Parcel

if TYPE_CHECKING:
    from tpunb.ops.context import OpContext


@dataclass(frozen=True)
class Recorded(Op[None]):
    """Work whose reports and step times are recorded."""

    run_id: str
    copies: Copies
    sources: dict[str, DatasetSource]
    stops_on_nan: bool = field(default=False, kw_only=True)

    is_run = True
    shows_earlier_output = True
    reaches_the_user = True

    @property
    def has_result(self) -> bool:
        """Whether a value is held under the run's id afterwards."""
        return False

    def run(self, host: OpContext) -> None:
        send = functools.partial(host.topics.publish, RUN_ENTRIES)
        with recording(host.runtime, send, self.copies, host.request.earlier):
            if self.stops_on_nan:
                who = host.request.id, host.rank
                nan_pause.arm(host.runtime, lambda *metric: host.topics.publish(NOT_FINITE, NotFinite(*who, *metric)))
            host.runtime.datasets = datasets.attach(host.runtime, self.sources, host.namespace)
            with pinned(host.reloader.mirror, self.run_id, host.runtime.note):
                self.work(host)

    @abc.abstractmethod
    def work(self, host: OpContext) -> None: ...


@dataclass(frozen=True)
class Train(Recorded):
    loop: str | Parcel  # a cell's code, or a function with its config
    cell_number: int | None = None

    @property
    def source(self) -> str | None:
        return self.loop if isinstance(self.loop, str) else None

    @property
    def has_result(self) -> bool:
        return isinstance(self.loop, Parcel)

    def work(self, host: OpContext) -> None:
        host.runtime.failures.make_room_for_run(self.source or "")
        with keeping_locals(host.runtime, may_hide=False):
            if isinstance(self.loop, str):
                host.shell.run(self.loop, host.request.filename)
            else:
                host.hold(self.run_id, call_loop(self.loop))


@dataclass(frozen=True)
class RunScript(Recorded):
    script: Script

    imports_anew = True

    def work(self, host: OpContext) -> None:
        from tpunb.scripts.running import Scripts  # here, as only workers need it

        with keeping_locals(host.runtime, may_hide=True):
            host.state(Scripts).run(self.script, host.runtime, host.reloader)
