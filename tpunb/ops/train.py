"""One attempt at a run: of a training loop, or of a script."""

from __future__ import annotations

import abc
import contextlib
import functools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tpunb.files.pinning import pinned
from tpunb.ops.base import Op
from tpunb.ops.pins import HandOverPins, attempt_at
from tpunb.protection.pinning.reading import Reads, reads_of_cell
from tpunb.protection.pinning.replayed import ReplayedVariables
from tpunb.protocol.pipe import PipeWriter
from tpunb.protocol.runs import NOT_FINITE, RUN_ENTRIES, DatasetSource, NotFinite, SourceKind
from tpunb.provenance import hosts as provenance
from tpunb.run_log.copies import Copies
from tpunb.scripts.script import Script
from tpunb.training import datasets
from tpunb.training.printed.listening import reading_output
from tpunb.training.recording import call_loop, recording
from tpunb.training.saving import nan_pause
from tpunb.training.stopped_frames import keeping_locals
from tpunb.training.tracking.paths import Path
from tpunb.training.tracking.tracker import tracking
from tpunb.transport.serialization import Parcel, unpack

if TYPE_CHECKING:
    from tpunb.ops.context import OpContext


@dataclass(frozen=True)
class Recorded(Op[None]):
    """Work whose reports and step times are recorded."""

    run_id: str
    copies: Copies
    sources: dict[str, DatasetSource]
    stops_on_nan: bool = field(default=False, kw_only=True)
    tracked: tuple[Path, ...] = field(default=(), kw_only=True)
    may_be_retried: bool = field(default=False, kw_only=True)

    is_run = True
    shows_earlier_output = True
    reaches_the_user = True

    @property
    def has_result(self) -> bool:
        """Whether a value is held under the run's id afterwards."""
        return False

    def run(self, host: OpContext) -> None:
        send = functools.partial(host.topics.publish, RUN_ENTRIES)
        with recording(host.runtime, send, self.copies, host.request.earlier) as recorder:
            if self.stops_on_nan:
                who = host.request.id, host.rank
                nan_pause.arm(host.runtime, lambda *metric: host.topics.publish(NOT_FINITE, NotFinite(*who, *metric)))
            with (
                reading_output(host.runtime, recorder, host.states[PipeWriter]),
                pinned(host.reloader.mirror, self.run_id, host.runtime.note),
                self._pinned_values(host) if self.may_be_retried else contextlib.nullcontext(),
            ):
                if host.rank == 0 and not recorder.is_retry:
                    self.record_source(host, recorder.write)
                host.runtime.datasets = datasets.attach(host.runtime, self.sources, host.namespace)
                with tracking(host.runtime, self.tracked, self.stops_on_nan):
                    self.work(host)

    def _pinned_values(self, host: OpContext) -> contextlib.AbstractContextManager[None]:
        """Pins the values that the run starts with, or gives them to its retry."""
        attempt, recorder = attempt_at(self.run_id, host), host.runtime.recorder
        if recorder and recorder.is_retry:
            attempt.begin_retry(host.states.pop(HandOverPins, ()), lambda: self.reads(host))
        else:
            attempt.begin_first(self.reads(host), host.states[ReplayedVariables])
        return attempt.following()

    def reads(self, host: OpContext) -> Reads:
        """The variables of cells that the work may read."""
        return Reads().follow(self._dataset_variables, host.namespace)

    @property
    def text(self) -> str:
        return " ".join([super().text, *self._dataset_variables])

    @property
    def _dataset_variables(self) -> list[str]:
        return [source.value for source in self.sources.values() if source.kind is SourceKind.VARIABLE]

    @abc.abstractmethod
    def record_source(self, host: OpContext, write: provenance.Write) -> None:
        """Adds to the record of what the run is what the notebook couldn't know."""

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

    def reads(self, host: OpContext) -> Reads:
        if isinstance(self.loop, str):
            reads = reads_of_cell(host.shell.transform_cell(self.loop), host.namespace)
            return reads.follow(self._dataset_variables, host.namespace)
        return super().reads(host).follow((), host.namespace, unpack(self.loop, "the training function"))

    def record_source(self, host: OpContext, write: provenance.Write) -> None:
        if isinstance(self.loop, str):
            provenance.record_cell(write, self.loop, host.shell.transform_cell, host.namespace, host.reloader.mirror)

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

    @property
    def text(self) -> str:
        return " ".join(self._dataset_variables)

    def record_source(self, host: OpContext, write: provenance.Write) -> None:
        if not self.script.synced_name:
            provenance.record_own_script(write, self.script.target, self.script.is_module)

    def work(self, host: OpContext) -> None:
        from tpunb.scripts.running import Scripts  # here, as only workers need it

        with keeping_locals(host.runtime, may_hide=True):
            host.states[Scripts].run(self.script, host.runtime, host.reloader)
