"""Records the numbers that a script gives to TensorBoard or to W&B. They still go there too.

Whichever writer a script uses for TensorBoard, its numbers end in an `EventFileWriter` or in TensorFlow's operation.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import math
import numbers
import os
import re
import sys
import threading
import weakref
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np

from tpunb.process import frames, hooks
from tpunb.process.background import log_errors
from tpunb.process.patches import Patches
from tpunb.run_log.names import is_step_name
from tpunb.runtime.recorder import Recorder
from tpunb.training.copying import own_writers

_WANDB = "<wandb>"  # stands where a writer has its directory
_JAX_EVENTS = ("jax/", "/jax/")  # of `jax.monitoring`, which Tunix passes on to its writers
_SCALARS = "scalars"  # TensorBoard's plugin
# For each of TensorFlow's types of numbers, the field of a `TensorProto` that holds them, and their packed form.
_TENSOR_TYPES = {1: ("float_val", "<f4"), 2: ("double_val", "<f8"), 3: ("int_val", "<i4"), 9: ("int64_val", "<i8")}


class Taps:
    """Creating it patches the libraries for good. They feed a recorder only while a script runs."""

    def __init__(self) -> None:
        self._recorder: Recorder | None = None
        self._lock = threading.Lock()  # clu writes from several threads
        self._first_places: dict[str, str] = {}  # for each name, the directory that it was first written to
        self._counts: dict[str, int] = {}  # for each name, the step of a value that comes without one
        self._wandb_steps: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._directories: dict[int, str] = {}  # by the id of TensorFlow's handle, as a reference keeps its file open
        for hook in (hooks.TENSORBOARD, hooks.TENSORBOARD_X, hooks.TENSORFLOW_1_EVENTS):
            hook.install_on_import(self._tap_events)
        hooks.TENSORFLOW_SUMMARIES.install_on_import(self._tap_tensorflow)
        hooks.WANDB.install_on_import(self._tap_wandb)
        hooks.WANDB_DISABLED.install_on_import(self._tap_disabled_wandb)

    @contextlib.contextmanager
    def feeding(self, recorder: Recorder) -> Iterator[None]:
        self._recorder, self._first_places, self._counts = recorder, {}, {}
        try:
            yield
        finally:
            self._recorder = None

    def _tap_events(self, patches: Patches, module: ModuleType) -> None:
        def add_event(original: Any, writer: Any, event: Any) -> None:
            original(writer, event)
            if self._recorder and writer not in own_writers:
                with log_errors("recording a script's scalars"):
                    # An event that was given no step has step 0. Only the `FileWriter` that made it knows which.
                    has_step = event.step or sys._getframe(2).f_locals.get("step", 0) is not None
                    for value in event.summary.value:
                        tag, place = _ungrouped(value.tag, str(writer.get_logdir()))
                        self._record({tag: _scalar_in(value)}, event.step if has_step else None, place)

        patches.wrap(module.EventFileWriter, "add_event", add_event)

    def _tap_tensorflow(self, patches: Patches, module: ModuleType) -> None:
        def create(original: Any, writer: Any, logdir: Any, *args: Any, **kwargs: Any) -> Any:
            self._directories[id(writer)] = os.fsdecode(logdir.numpy()) if hasattr(logdir, "numpy") else str(logdir)
            return original(writer, logdir, *args, **kwargs)

        def write(original: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if self._recorder and result is None:  # inside `tf.function` it is an operation, and nothing has a value
                with log_errors("recording a script's scalars"):
                    writer, step, tensor, tag, metadata = signature.bind(*args, **kwargs).args[:5]
                    if isinstance(metadata, bytes) and _SCALARS.encode() in metadata:
                        self._record({str(tag): np.asarray(tensor)}, step, self._directories.get(id(writer), ""))
            return result

        signature = inspect.signature(module.write_summary)
        patches.wrap(module, "create_summary_file_writer", create)
        patches.wrap(module, "write_summary", write)

    def _tap_wandb(self, patches: Patches, module: ModuleType) -> None:
        inspect.signature(module.Run.log).bind("run", "data", "step", "commit")  # as they are passed on
        patches.wrap(module.Run, "log", self._log_to_wandb)

    def _tap_disabled_wandb(self, patches: Patches, module: ModuleType) -> None:
        """Such a run has a `log` of its own."""

        def make(original: Any, *args: Any, **kwargs: Any) -> Any:
            run = original(*args, **kwargs)
            own_log, self._wandb_steps[run] = run.log, 0
            log = functools.partial(self._log_to_wandb, lambda _, *given, **more: own_log(*given, **more), run)
            run.log = vars(sys.modules["wandb"])["log"] = log
            return run

        patches.wrap(module._WandbInit, "make_disabled_run", make)

    def _log_to_wandb(
        self, original: Any, run: Any, data: Any, step: Any = None, commit: Any = None, **more: Any
    ) -> Any:
        if run not in self._wandb_steps:
            self._wandb_steps[run] = 0
            with log_errors("asking W&B for a resumed run's step"):  # which takes a call to its own process
                self._wandb_steps[run] = run.step if run.resumed and run.settings.mode != "shared" else 0
        result = original(run, data, step, commit, **more)
        if self._recorder:
            with log_errors("recording a script's scalars"):
                now = self._wandb_steps[run] if step is None else int(step)
                self._wandb_steps[run] = now + (step is None if commit is None else bool(commit))
                # A script that has a step of its own among its values plots against that.
                steps = [name for name in data if is_step_name(name)]
                own = data[min(steps, key=lambda name: ("step" not in name, len(name)))] if steps else now
                values = {name: value for name, value in data.items() if name not in steps}
                self._record(values, own if step is None and _is_number(own) else now, _WANDB, not run.disabled)
        return result

    def _record(self, values: Mapping[str, Any], step: Any, place: str, are_read: bool = True) -> None:
        """`are_read` says that the library has read the values from their devices, so that doing so doesn't wait."""
        place = os.path.normpath(place)
        for tag, value in _flatten(values):
            if tag.startswith(_JAX_EVENTS):
                continue
            with self._lock:
                first_place = self._first_places.setdefault(tag, place)
                if first_place != place and _WANDB in (first_place, place):  # the script sends it to both
                    continue
                name = tag if place == first_place else f"{os.path.basename(place)}/{tag}"
                at = self._counts.get(name, 0) if step is None else int(step)
                self._counts[name] = at + 1
            if recorder := self._recorder:
                number = value.item() if are_read and hasattr(value, "item") else value
                recorder.tap(name, float(number) if isinstance(number, numbers.Real) else number, at)


def _ungrouped(tag: str, directory: str) -> tuple[str, str]:
    """`add_scalars("norms", {"a": 1})` writes `norms` to a directory `norms/a` or `norms_a`. Here it is `norms/a`."""
    for start in (f"/{tag}/", f"/{tag.replace('/', '_')}_"):
        parent, found, member = directory.rpartition(start)
        callers = itertools.islice(frames.walk(sys._getframe()), 8)
        if found and any(frame.f_code.co_name == "add_scalars" for frame in callers):
            return f"{tag}/{member}", parent
    return tag, directory


def _scalar_in(value: Any) -> Any:
    """The number in one `Value` of an event's summary, or None."""
    if value.WhichOneof("value") == "simple_value":
        return value.simple_value
    tensor = value.tensor
    if value.metadata.plugin_data.plugin_name != _SCALARS or tensor.dtype not in _TENSOR_TYPES:
        return None
    field, packing = _TENSOR_TYPES[tensor.dtype]
    return next(iter(getattr(tensor, field) or np.frombuffer(tensor.tensor_content, packing)), None)


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}/")
        elif _is_number(value):
            yield f"{prefix}{name}", value


def _is_number(value: Any) -> bool:
    if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1:
        return re.search("float|int|bool", str(getattr(value, "dtype", ""))) is not None
    return isinstance(value, numbers.Real)
