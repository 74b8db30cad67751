"""Reads the tracked variables once in each step, and tells the run's log which others could be tracked."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import numpy as np

from tpunb.model.errors import TpunbError
from tpunb.process import frames
from tpunb.process.background import log_errors
from tpunb.runtime.context import Runtime
from tpunb.runtime.metric_values import metric_name
from tpunb.training.tracking import survey
from tpunb.training.tracking.laps import Lap
from tpunb.training.tracking.paths import ABSENT, Path, part_of, variables_of

frames.never_interrupt(__file__)
_MARKED = "tpunb.steps"  # stands for the program, in a loop that marks its steps
_SURVEYED_LAPS = 3
_OFFERED = 8
_LONGEST_VECTOR = 4096


@contextlib.contextmanager
def tracking(runtime: Runtime, paths: Sequence[Path], stops_on_nan: bool) -> Iterator[None]:
    """Surrounds a run's code."""
    runtime.tracker = tracker = Tracker(runtime, paths, stops_on_nan)
    try:
        yield
    except BaseException:
        tracker.close(has_failed=True)
        raise
    else:
        tracker.close(has_failed=False)
    finally:
        runtime.tracker = None


@dataclass
class _Found:
    """What one lap has read. Its values are by path, with whether the user's own code had them."""

    step: int
    is_surveyed: bool
    values: dict[Path, tuple[Any, Any, bool]] = field(default_factory=dict)  # as seen, and as copied for the log
    scalars: dict[str, Any] = field(default_factory=dict)


@dataclass
class _Program:
    """A program that is the step, or may be."""

    lap: tuple[Lap, _Found] | None = None
    waiting: deque[_Found] = field(default_factory=deque)  # until it turns out to be the step
    laps: int = 0
    outputs: Sequence[Any] = ()  # the scalars of its latest launch
    scalars: dict[str, Any] | None = None  # of the latest survey
    changing: list[str] = field(default_factory=list)  # those of them that were new since the survey before


@dataclass(frozen=True)
class _Element:
    """One number of a vector that is read later. Indexing on the devices would be a launch."""

    vector: Any
    index: int

    def is_ready(self) -> bool:
        return bool(self.vector.is_ready())

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        return np.asarray(np.asarray(self.vector)[self.index])


class Tracker:
    def __init__(self, runtime: Runtime, paths: Sequence[Path], stops_on_nan: bool) -> None:
        assert runtime.recorder
        self._runtime, self._recorder, self._state = runtime, runtime.recorder, runtime.own_thread("track")
        self._paths, self._stops_on_nan = paths, stops_on_nan
        self._programs: dict[Hashable, _Program] = {}
        self._step: _Program | None = None
        self._latest: _Program | None = None
        self._recorded: dict[Path, Any] = {}  # the latest value of each, as it was seen
        self._recorded_step: int | None = None
        self._faults: dict[Path, str] = {}  # why a variable that is there can't be recorded
        self._warned: set[Path] = set()
        self._has_offered = False

    # What the step finder calls.

    def after_launch(self, key: Hashable, step: int, outputs: Sequence[Any]) -> None:
        """Begins a lap. `step` is the step's number, if this program is the step."""
        is_marked = bool(self._state.steps_begun)
        program = self._program(_MARKED if is_marked else key)
        if self._state.bars_launches or not (self._paths or self._is_surveying(program)):
            return
        if program.lap and not is_marked:  # its loop has no head to come to, as with `map`
            program.lap[0].end()
        elif program.lap:
            program.lap[1].values.clear()
        if self._paths:
            program.outputs, self._latest = [output for output in outputs if not output.shape], program
        if self._state.loops or not is_marked:
            lap = self._begin_lap(program, step)
            lap.ends_by_itself = not is_marked
            self._runtime.guard.interrupts.follow(self._state, lap, lap.offsets)

    def before_evaluation(self) -> None:
        """An evaluation may put its own loss into the variable that has the step's."""
        if self._paths and not self._state.bars_launches and self._step and self._step.lap:
            lap, found = self._step.lap
            early = _Found(found.step, is_surveyed=False)
            for frame in lap.offsets:
                self._read(early, frame)
            given = {id(output) for program in self._programs.values() for output in program.outputs}
            found.values = {path: one for path, one in early.values.items() if id(one[0]) in given} | found.values

    def choose(self, key: Hashable, counts_anew: bool) -> None:
        """That program is the step from now on. With `counts_anew`, what was recorded belongs to no step."""
        self._step = program = self._program(key)
        if counts_anew and self._recorded:
            self._recorder.forget([metric_name(path.text) for path in self._recorded])
            self._recorded, self._recorded_step = {}, None
        while program.waiting:
            self._record(program.waiting.popleft())

    def join_step(self, key: Hashable, first: int, shift: int) -> None:
        """That program's launches from number `first` on are steps too, with numbers that are higher by `shift`."""
        program = self._program(key)
        if program.lap:
            program.lap[0].end()
        for found in program.waiting:
            if found.step >= first:
                found.step += shift
                self._record(found)
        del self._programs[key]

    # What a `tpunb.steps` loop calls.

    def end_step(self, step: int, is_complete: bool) -> None:
        program = self._program(_MARKED)
        if program is not self._step:
            self._drop_laps(but=program)
            self.choose(_MARKED, counts_anew=True)
        if self._paths or self._is_surveying(program):
            has_launched = program.lap is not None
            lap = self._begin_lap(program, step)
            assert program.lap
            program.lap[1].step, lap.has_failed = step, lap.has_failed or not (is_complete or has_launched)
            lap.end()

    def close(self, has_failed: bool) -> None:
        for program in self._programs.values():
            if program.lap and program.lap[0].ends_by_itself:
                program.lap[0].has_failed |= has_failed
                program.lap[0].end()
        self._drop_laps()
        if self._step is None and self._latest:  # the run has made only one step
            self._step = self._latest
            for found in self._latest.waiting:
                self._record(found)
        if not has_failed:
            self._tell(is_over=True)

    # Laps.

    def _program(self, key: Hashable) -> _Program:
        return self._programs.get(key) or self._programs.setdefault(key, _Program())

    def _is_surveying(self, program: _Program) -> bool:
        is_needed = self._paths or not self._recorder.has_metrics
        return bool(is_needed) and self._runtime.rank == 0 and program.laps < _SURVEYED_LAPS

    def _begin_lap(self, program: _Program, step: int) -> Lap:
        """Goes on with the lap that is open, if there is one."""
        backend = self._runtime.backend
        callers = [f for f in frames.walk(sys._getframe()) if not (frames.is_plumbing(f) or backend.is_framework(f))]
        if program.lap:
            program.lap[0].offsets = {frame: frame.f_lasti for frame in callers}
        else:
            found = _Found(step, self._is_surveying(program))
            lap = Lap(callers, functools.partial(self._read, found), functools.partial(self._end_lap, program, found))
            program.lap = lap, found
        return program.lap[0]

    def _drop_laps(self, but: _Program | None = None) -> None:
        for program in self._programs.values():
            if program.lap and program is not but:
                self._state.followers.pop(program.lap[0], None)
                program.lap = None

    def _end_lap(self, program: _Program, found: _Found, lap: Lap) -> None:
        self._state.followers.pop(lap, None)
        program.lap, program.laps = None, program.laps + 1
        if lap.has_failed:  # a value that hasn't changed may be that of the step before
            found.values = {path: one for path, one in found.values.items() if one[0] is not self._recorded.get(path)}
        if (last := self._recorder.last_of_stretch) is not None:
            found.step = last
        if found.is_surveyed:
            program.changing, program.scalars = _changing(program.scalars or {}, found.scalars), found.scalars
        if program is not self._step:
            return program.waiting.append(found)
        self._record(found)
        if found.is_surveyed and program.laps == _SURVEYED_LAPS:
            self._tell(is_over=False)

    # Reading.

    def _read(self, found: _Found, frame: FrameType) -> None:
        """The innermost frame that has a name as a scalar counts, but the user's come before a library's."""
        code = frame.f_code
        is_users = frames.is_user_file(code.co_filename)
        names = (*code.co_varnames, *code.co_cellvars, *code.co_freevars, *code.co_names)
        open_paths = (path for path in self._paths if path not in found.values or is_users > found.values[path][2])
        paths = [path for path in open_paths if path.variable in names]
        if not (paths or found.is_surveyed):
            return
        variables, self._state.bars_launches = variables_of(frame), True
        try:
            for path in paths:
                try:
                    if (pair := self._copy(path, variables.get(path.variable, ABSENT))) is not None:
                        found.values[path] = *pair, is_users
                except Exception as error:  # the user's objects can raise when they are looked at
                    self._faults[path] = str(error) if isinstance(error, TpunbError) else f"It raised {error!r}."
            if found.is_surveyed:
                with log_errors("looking for scalars"):
                    for name, value in survey.scalars_in(variables, self._runtime.backend):
                        found.scalars.setdefault(name, value)
        finally:
            self._state.bars_launches = False

    def _copy(self, path: Path, value: Any) -> tuple[Any, Any] | None:
        """The value, and a copy that stays as it is. None if there is no such variable at present."""
        backend = self._runtime.backend
        for place, key in enumerate(path.keys, 1):
            if isinstance(key, int) and (array := backend.arrays.as_array(value)):
                length = array.shape[0] if len(array.shape) == 1 else 0
                if place < len(path.keys) or not -length <= key < length <= _LONGEST_VECTOR:
                    raise TpunbError(f"It indexes an array of shape {list(array.shape)}.")
                return value, _Element(backend.training.read_later(value), key)
            if value is ABSENT or (value := part_of(value, key)) is ABSENT:
                return None
        if value is ABSENT or value is None:
            return None
        if not isinstance(value, int | float):
            shape = getattr(value, "shape", None)
            if shape is None or math.prod(shape) != 1:
                raise TpunbError(f"It has shape {list(shape)}." if shape else f"It is a {type(value).__name__}.")
            is_array = backend.lazy.is_on_device(value) if backend.lazy else backend.arrays.as_array(value)
            if not is_array and len(leaves := backend.arrays.leaves(value)) == 1:
                ((_, value),) = leaves  # the array in a variable of NNX
        return value, self._recorder.take(metric_name(path.text), value)

    def _record(self, found: _Found) -> None:
        if not found.values or found.step == self._recorded_step:
            return
        self._recorded_step = found.step
        self._recorded |= {path: seen for path, (seen, _, _) in found.values.items()}
        for path in self._warned & found.values.keys():
            self._warned.remove(path)
            self._warn(path, "")
        copies = {metric_name(path.text): copy for path, (_, copy, _) in found.values.items()}
        self._recorder.record(found.step, copies)

    # Telling the user.

    def _tell(self, is_over: bool) -> None:
        if self._runtime.rank:
            return
        names = self._step.changing[:_OFFERED] if self._step else []
        others = f" These would work: {', '.join(names)}." if names else ""
        for path in self._paths:
            if path not in self._recorded:
                if fault := self._faults.get(path):
                    why = f"It must be one number. {fault}"
                elif self._step:
                    why = f"The loop {'had no such variable' if is_over else 'has no such variable so far'}."
                else:
                    why = "tpunb found no steps in this run. For those inside a scan, use tpunb.report_steps."
                self._warned.add(path)
                self._warn(path, f"--track {path.text} records nothing. {why}{others}")
        if (
            not (self._has_offered and is_over)
            and not self._recorder.has_metrics
            and (self._step or self._stops_on_nan)
        ):
            self._has_offered = True
            self._recorder.write({"type": "trackable", "names": names, "stops_on_nan": self._stops_on_nan})

    def _warn(self, path: Path, text: str) -> None:
        self._recorder.write({"type": "warning", "about": f"--track {path.text}", "text": text})


def _changing(earlier: dict[str, Any], scalars: dict[str, Any]) -> list[str]:
    """Each new value under its first name. Losses come first, and Python's floats last, as many are only times."""
    names: dict[int, str] = {}
    for name, value in sorted(scalars.items(), key=lambda pair: pair[0].count(".") + pair[0].count("[")):
        if earlier.get(name) is not value:
            names.setdefault(id(value), name)
    return sorted(names.values(), key=lambda name: ("loss" not in name.lower(), isinstance(scalars[name], float)))
