"""torch_xla's profiler. This module is the backend's `Profiler`."""

from __future__ import annotations

import contextlib
from collections.abc import Collection

import torch_xla
import torch_xla.core.xla_model as xm
from torch_xla.debug import metrics, profiler

from tpunb.model.errors import TpunbError
from tpunb.process import hooks
from tpunb.process.frames import never_interrupt
from tpunb.profiling.notes import Notes
from tpunb.profiling.session import YieldingSession
from tpunb.profiling.trace import Operation

never_interrupt(__file__)


def wait_for_devices() -> None:
    xm.wait_device_ops()


def start_tracer() -> TorchTracer:
    hooks.XLA_PROFILER.require()
    if profiler._profile_state.profile_session is not None:
        raise TpunbError(
            "A trace from torch_xla's start_trace is running, and there can be only one. Call stop_trace() on the "
            "hosts, or wait until it ends."
        )
    return TorchTracer()


class TorchTracer:
    def __init__(self) -> None:
        self._session = YieldingSession(hooks.XLA_PROFILER, torch_xla._XLAC.profiler, "TslProfilerSessionWrapper")
        self._step = contextlib.ExitStack()

    def begin_step(self, number: int) -> None:
        self._step.close()
        # Not `StepTrace`, which also opens a scope and launches the graph.
        self._step.enter_context(torch_xla._XLAC.profiler.TraceMe("train", _r=1, step_num=number))

    def count_compilations(self) -> int:
        return (metrics.metric_data("CompileTime") or (0,))[0]

    def stop(self, notes: Notes) -> bytes:
        self._step.close()
        return self._session.stop()

    def find_program(self, program: str, operations: Collection[Operation]) -> None:
        """torch_xla doesn't show its executables."""
