"""JAX as a backend."""

from __future__ import annotations

import os
import statistics
from types import FrameType

import jax

from tpunb.backends.base import Backend, Joined
from tpunb.backends.jax import arrays, collectives, copying, joining, scripts, settings, steps
from tpunb.backends.jax.guard import launches
from tpunb.backends.jax.hooks import compilations, shard_lists
from tpunb.backends.jax.memory import parking
from tpunb.backends.jax.memory.room import room
from tpunb.backends.jax.one_host import advice, printing
from tpunb.backends.jax.planning import abstract_call, live_call
from tpunb.backends.jax.profiling import executables, fences, tracer
from tpunb.backends.jax.training import JaxTraining
from tpunb.model.hosts import ProcessConfig
from tpunb.model.status import DeviceUsage
from tpunb.process.log import logger

_DIRECTORY = os.path.dirname(jax.__file__) + os.sep


class JaxBackend(Backend):
    name = "JAX"

    def __init__(self) -> None:
        shard_lists.install()
        self.arrays = self.builder = self.donation = arrays
        self.training = JaxTraining()
        self.scripts = scripts
        steps.install()
        self.launches = launches
        self.queue = fences
        fences.install()
        self.trace_cache = jax
        self.compiler = live_call
        self.planning = abstract_call
        self.collectives = collectives
        self.jobs = joining
        self.profiler = tracer
        executables.follow_launches()
        self.copying = copying
        self.settings = settings
        self.parking = parking
        self.printing = printing
        self._has_logged_duty_cycle_error = False

    def join(self, config: ProcessConfig) -> Joined:
        compilations.listeners.append(executables.note)
        return joining.join(config)

    def is_framework(self, frame: FrameType) -> bool:
        return frame.f_code.co_filename.startswith(_DIRECTORY)

    def advice_on(self, error: BaseException) -> str:
        return advice.advice_on(error)

    def memory(self) -> dict[int, tuple[int, int]]:
        stats = {device.id: device.memory_stats() or {} for device in jax.local_devices()}
        return {i: (s["bytes_in_use"], s["bytes_limit"]) for i, s in stats.items() if s.get("bytes_limit")}

    def usage(self) -> DeviceUsage:
        if not (memory := self.memory()):
            return DeviceUsage()
        used, capacity = map(sum, zip(*memory.values()))
        return DeviceUsage(used, capacity)

    def adds_up_arrays(self) -> bool:
        return room.stands_in

    def duty_cycle(self) -> float | None:
        if jax.default_backend() != "tpu":
            return None
        try:
            from libtpu.sdk import tpumonitoring

            return statistics.fmean(map(float, tpumonitoring.get_metric("duty_cycle_pct").data()))
        except Exception as error:  # the module and its metrics vary with libtpu's version
            if not self._has_logged_duty_cycle_error:
                self._has_logged_duty_cycle_error = True
                logger.warning("libtpu gives no duty cycle: %r", error)
            return None
