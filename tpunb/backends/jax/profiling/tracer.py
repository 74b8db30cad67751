"""JAX's profiler. This module is the backend's `Profiler`."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections import Counter
from collections.abc import Collection
from types import FrameType
from typing import Any

import jax
import numpy as np

from tpunb.backends.jax.profiling import executables, signatures
from tpunb.backends.jax.profiling.executables import Birth
from tpunb.model.errors import TpunbError
from tpunb.model.stacks import Place
from tpunb.process import frames, hooks
from tpunb.process.patches import Patches
from tpunb.profiling.capture import KnownProgram
from tpunb.profiling.notes import Activity, Compilation, Notes
from tpunb.profiling.session import YieldingSession
from tpunb.profiling.trace import Doing, Operation

frames.never_interrupt(__file__)


@jax.jit
def tpunb_fence(x: Any) -> Any:
    return x + 1


def wait_for_devices() -> None:
    """A device runs programs in order, so this waits for one more. Live arrays don't show results that were dropped."""
    mesh = jax.sharding.Mesh(np.array(jax.local_devices()), ("local",))
    with jax.set_mesh(mesh):
        zeros = jax.device_put(np.zeros(mesh.size, np.float32), jax.NamedSharding(mesh, jax.P("local")))
        tpunb_fence(zeros).block_until_ready()


def start_tracer() -> JaxTracer:
    hooks.JAX_PROFILER.require()
    from jax._src import profiler

    if any(name.endswith("session") and value for name, value in vars(profiler._profile_state).items()):
        raise TpunbError(
            "A trace from jax.profiler.start_trace is running, and there can be only one. Call "
            "jax.profiler.stop_trace() on the hosts, or wait until it ends."
        )
    return JaxTracer()


def _users_line(frame: FrameType) -> Place | None:
    return next(
        (frames.place(f.f_code.co_filename, f.f_lineno, f.f_code.co_name) for f in frames.user_frames(frame)), None
    )


class JaxTracer:
    def __init__(self) -> None:
        from jax._src.lib import _profiler

        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0  # which would record every Python call
        # `start_trace` would write two files.
        self._session = YieldingSession(hooks.JAX_PROFILER, _profiler, "ProfilerSession", options)
        self._thread, self._step = threading.get_ident(), contextlib.ExitStack()
        self._executables = executables.alive()  # which keeps them until the trace has been read
        self._reads: list[Activity] = []
        self._compilations: list[Compilation] = []
        self._began_ns: dict[str, int] = {}  # when JAX began to trace each function
        self._sites: dict[tuple, int] = {}  # a number for each path through the user's code that leads to a launch
        self._launches: dict[str, list[int]] = {}  # the sites of each program's
        self._launch_lines: Counter[tuple[int, tuple[str, int]]] = Counter()  # by the serial of an executable
        self._patches = Patches()
        hooks.JAX_READS.install(self._note_reads, within=self._patches)
        executables.listeners.append(self._on_compiled)
        executables.launch_listeners.append(self._on_launch)
        jax.monitoring.register_event_time_span_listener(self._on_span)

    def begin_step(self, number: int) -> None:
        self._step.close()
        self._step.enter_context(jax.profiler.StepTraceAnnotation("train", step_num=number))

    def count_compilations(self) -> int:
        return len(self._compilations)

    def _note_reads(self, patches: Patches) -> None:
        from jax._src.array import ArrayImpl

        self._read_value = ArrayImpl._value.fget
        patches.replace(ArrayImpl, "_value", property(self._read))

    def _read(self, array: Any) -> Any:
        if array._npy_value is not None or threading.get_ident() != self._thread:
            return self._read_value(array)
        start_ns, value = time.time_ns(), self._read_value(array)
        files = (outer.f_code.co_filename for outer in frames.walk(sys._getframe(1)))
        # tpunb's own reads, such as those of the guard, are none of the user's doing.
        if frames.is_user_file(
            next((f for f in files if f.startswith(frames.PACKAGE) or frames.is_user_file(f)), __file__)
        ):
            self._reads.append(Activity(Doing.READ.name, start_ns, time.time_ns(), _users_line(sys._getframe())))
        return value

    def _on_launch(self, serial: int, program: str) -> None:
        callers = frames.user_frames(sys._getframe())
        site = tuple((frame.f_code, frame.f_lasti) for frame in callers)
        self._launches.setdefault(program, []).append(self._sites.setdefault(site, len(self._sites)))
        if callers:
            self._launch_lines[serial, (callers[0].f_code.co_filename, callers[0].f_lineno)] += 1

    def _on_span(self, event: str, start: float, end: float, fun_name: str = "", **details: Any) -> None:
        if event.startswith("/jax/core/compile/") and threading.get_ident() == self._thread:
            function = fun_name.removeprefix("jit(").removesuffix(")")
            if event.endswith("/jaxpr_trace_duration") or function not in self._began_ns:
                self._began_ns[function] = int(start * 1e9)

    def _on_compiled(self, executable: Any, birth: Birth) -> None:
        new, before = birth.signature, sorted(self._executables.values(), key=lambda one: -one.serial)
        self._executables[executable] = birth
        if threading.get_ident() != self._thread or not self._began_ns:
            return
        earlier = [one.signature for one in before if new and one.signature and one.signature.function == new.function]
        function, start_ns = min(self._began_ns.items(), key=lambda pair: pair[1])
        function = new.function.partition(" at ")[0] if new else function
        start_ns = self._began_ns.get(function, start_ns)
        self._began_ns.clear()
        # JAX's own small programs, such as `x + 1`, are compiled for each shape that anything gives them.
        is_users = new is not None and frames.is_user_file(new.function.partition(" at ")[2].rpartition(":")[0])
        place = _users_line(sys._getframe())
        is_repeat = any((one.function, one.place) == (function, place) for one in self._compilations)
        cause = signatures.explain(new, earlier) if new and earlier and (is_users or is_repeat) else ""
        self._compilations.append(Compilation(function, start_ns, time.time_ns(), cause, place))

    def stop(self, notes: Notes) -> bytes:
        try:
            self._patches.undo()
            executables.listeners.remove(self._on_compiled)
            executables.launch_listeners.remove(self._on_launch)
            jax.monitoring.unregister_event_time_span_listener(self._on_span)
            self._step.close()
            notes.reads, notes.compilations, notes.sites = self._reads, self._compilations, self._launches
        finally:
            data = self._session.stop()
        return data

    def find_program(self, program: str, operations: Collection[Operation]) -> KnownProgram | None:
        lines = {serial: frames.place(*line, "") for (serial, line), _ in reversed(self._launch_lines.most_common())}
        return executables.find_program(self._executables, program, operations, lines)
