"""Takes one host's trace, and makes its summary there."""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, Protocol

from tpunb.model.hosts import SliceInfo
from tpunb.model.stacks import Place
from tpunb.planning.hlo.traffic import collectives_by_name, may_be_widened
from tpunb.planning.records import Compiled
from tpunb.process import frames
from tpunb.profiling.analysis.records import HostSummary
from tpunb.profiling.analysis.summary import summarise
from tpunb.profiling.notes import Estimate, Notes
from tpunb.profiling.reading.xplane import notes_as_plane, read_xplane
from tpunb.profiling.sampler import Sampler
from tpunb.profiling.trace import Line, Operation, Trace

frames.never_interrupt(__file__)


class KnownProgram(NamedTuple):
    """What the framework knows of a program that is in a trace."""

    compiled: Compiled
    real_lines: Callable[[Sequence[Line]], Sequence[Line]]  # for the lines that an operation of it names
    launched_at: Place | None  # the line of the user's code that launched it most often


class Tracer(Protocol):
    """A framework's profiler, while it runs and afterwards."""

    def begin_step(self, number: int) -> None:
        """Marks a step for other tools."""

    def count_compilations(self) -> int:
        """A number that grows with each one."""

    def stop(self, notes: Notes) -> bytes:
        """Adds what it has seen to `notes`, and returns an `.xplane.pb` file's bytes. Any thread may call this."""

    def find_program(self, program: str, operations: Collection[Operation]) -> KnownProgram | None: ...


class Taken(NamedTuple):
    summary: HostSummary
    file: bytes  # the trace, with the notes


class Capture:
    """Traces from when it is made until it is stopped. Make it on the thread that launches programs."""

    def __init__(self, start_tracer: Callable[[], Tracer], info: SliceInfo, host: int, rank: int) -> None:
        self.tracer, self._info = start_tracer(), info
        self.notes = Notes(host, rank, info.type.name, start_ns=time.time_ns())
        self._sampler: Sampler | None = Sampler()
        self._stopping = threading.Lock()
        self._data = b""

    def stop(self) -> None:
        """Any thread may call this, and more than once."""
        with self._stopping:
            if sampler := self._sampler:
                self._sampler, self.notes.end_ns = None, time.time_ns()
                try:
                    sampler.stop(self.notes)
                finally:
                    self._data = self.tracer.stop(self.notes)

    def finish(self, keeps_file: bool) -> Taken:
        data, self._data = self._data, b""
        trace = read_xplane(data)
        trace.notes = self.notes
        self._describe_operations(trace)
        summary = summarise(trace, self.notes.host)
        return Taken(summary, data + notes_as_plane(self.notes) if keeps_file else b"")

    def _describe_operations(self, trace: Trace) -> None:
        """Notes what only this process knows: the text of source lines, and the meshes of collectives."""
        by_program: defaultdict[str, list[Operation]] = defaultdict(list)
        for operation in trace.operations:
            by_program[operation.program].append(operation)
        for program, operations in by_program.items():
            known = self.tracer.find_program(program, operations)
            collectives, is_widened = {}, False
            if known and any(operation.exchange for operation in operations):
                collectives = collectives_by_name(known.compiled, self._info.type, self._info.devices)
                is_widened = self._info.simulated and may_be_widened(known.compiled.hlo)
            for operation in operations:
                found = operation.exchange and (
                    collectives.get(operation.name) or collectives.get(operation.exchange.name)
                )
                if found:
                    seconds = None if is_widened and "f32[" in found.shape else found.seconds
                    self.notes.estimates[operation.key] = Estimate(found.axes, found.nbytes, seconds)
                stack = (*(found.constraint if found else ()), *operation.stack)
                lines = known.real_lines(stack) if known else stack
                if line := next((line for line in lines if frames.is_user_file(line[0])), None):
                    self.notes.sources[operation.key] = frames.place(*line, "")
            # JAX's own programs, such as that of `device_put`, have no line of the user's but the call.
            if known and known.launched_at and not any(one.key in self.notes.sources for one in operations):
                self.notes.sources |= {one.key: known.launched_at for one in operations}
