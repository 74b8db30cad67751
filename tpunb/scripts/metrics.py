"""Records the numbers that a script gives to TensorBoard's writers or to W&B. They still go there too."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import numbers
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

from tpunb.process import hooks
from tpunb.process.background import log_errors
from tpunb.process.patches import Hook, Patches
from tpunb.runtime.recorder import Recorder
from tpunb.training.copying import own_writers

Scalars = tuple[Mapping[str, Any], Any]  # values by their names, and their step
_WANDB = "<wandb>"  # stands where a writer has its directory
_STEP_NAMES = ("step", "global_step")


def _one(tag: str, value: Any, step: Any, *_: Any) -> Scalars:
    return {tag: value}, step


def _grouped(tag: str, values: Mapping[str, Any], step: Any, *_: Any) -> Scalars:
    return {tag: values}, step


def _step_first(step: Any, values: Mapping[str, Any], *_: Any) -> Scalars:
    return values, step


# The methods of each library's `SummaryWriter` that write scalars, and how to read their arguments.
_WRITERS: dict[Hook, dict[str, Callable[..., Scalars]]] = {
    hooks.TENSORBOARD_X: {"add_scalar": _one, "add_scalars": _grouped},
    hooks.TORCH_WRITER: {"add_scalar": _one, "add_scalars": _grouped},
    hooks.FLAX_WRITER: {"scalar": _one},
    hooks.CLU_WRITER: {"write_scalars": _step_first},
}


class Taps:
    """Creating it patches the libraries for good. They feed a recorder only while a script runs."""

    def __init__(self) -> None:
        self._recorder: Recorder | None = None
        self._lock = threading.Lock()  # clu writes from several threads
        self._first_places: dict[str, str] = {}  # for each name, the directory that it was first written to
        self._counts: dict[str, int] = {}  # for each name, the step of a value that comes without one
        self._wandb_steps: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._directories: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        for hook, methods in _WRITERS.items():
            hook.install_on_import(functools.partial(self._tap_writer, methods))
        hooks.WANDB.install_on_import(self._tap_wandb)

    @contextlib.contextmanager
    def feeding(self, recorder: Recorder) -> Iterator[None]:
        self._recorder, self._first_places, self._counts = recorder, {}, {}
        try:
            yield
        finally:
            self._recorder = None

    def _tap_writer(self, methods: dict[str, Callable[..., Scalars]], patches: Patches, module: ModuleType) -> None:
        def create(original: Any, writer: Any, *args: Any, **kwargs: Any) -> None:
            original(writer, *args, **kwargs)
            given = args[0] if args else kwargs.get("log_dir") or kwargs.get("logdir")
            self._directories[writer] = os.path.normpath(str(given or ""))

        def write(read: Any, signature: Any, original: Any, writer: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(writer, *args, **kwargs)
            if self._recorder and writer not in own_writers:
                with log_errors("recording a script's scalars"):
                    arguments = signature.bind(writer, *args, **kwargs)
                    arguments.apply_defaults()
                    values, step = read(*arguments.args[1:])
                    self._record(values, step, self._directories.get(writer, ""))
            return result

        patches.wrap(module.SummaryWriter, "__init__", create)
        for method, read in methods.items():
            signature = inspect.signature(getattr(module.SummaryWriter, method))
            patches.wrap(module.SummaryWriter, method, functools.partial(write, read, signature))

    def _tap_wandb(self, patches: Patches, module: ModuleType) -> None:
        inspect.signature(module.Run.log).bind("run", "data", "step", "commit")  # as they are passed on
        patches.wrap(module.Run, "log", self._log_to_wandb)

    def _log_to_wandb(
        self, original: Any, run: Any, data: Any, step: Any = None, commit: Any = None, **more: Any
    ) -> Any:
        if run not in self._wandb_steps:
            self._wandb_steps[run] = run.step if run.resumed else 0  # asking takes a call to W&B's own process
        result = original(run, data, step, commit, **more)
        if self._recorder and run not in own_writers:
            with log_errors("recording a script's scalars"):
                now = self._wandb_steps[run] if step is None else int(step)
                self._wandb_steps[run] = now + (step is None if commit is None else bool(commit))
                # A script that has a step of its own among its values plots against that.
                own = next((data[key] for key in ("step", "global_step", "train/global_step") if key in data), now)
                values = {name: value for name, value in data.items() if name.rpartition("/")[2] not in _STEP_NAMES}
                self._record(values, own if step is None and _number(own) is not None else now, _WANDB)
        return result

    def _record(self, values: Mapping[str, Any], step: Any, place: str) -> None:
        for tag, value in _flatten(values):
            with self._lock:
                first_place = self._first_places.setdefault(tag, place)
                if first_place != place and _WANDB in (first_place, place):  # the script sends it to both
                    continue
                name = tag if place == first_place else f"{os.path.basename(place)}/{tag}"
                at = self._counts.get(name, 0) if step is None else int(step)
                self._counts[name] = at + 1
            if recorder := self._recorder:
                recorder.tap(name, value, at)


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}/")
        elif (number := _number(value)) is not None:
            yield f"{prefix}{name}", number


def _number(value: Any) -> float | None:
    """The library has read the value from its device already, so this doesn't wait."""
    if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1:
        value = value.item()
    return float(value) if isinstance(value, numbers.Real) else None
