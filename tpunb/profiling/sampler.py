"""Looks at the loop's thread a few hundred times a second, to learn which line runs while the devices are idle."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import linecache
import re
import sys
import threading
import time
from collections.abc import Mapping
from types import CodeType, FrameType

from tpunb.process import frames
from tpunb.process.background import start_thread
from tpunb.profiling.notes import Activity, Notes
from tpunb.profiling.trace import Doing

_PERIOD_SECONDS = 0.002
_OUR_INPUT = tuple(f"{frames.PACKAGE}training/{name}.py" for name in ("batches", "datasets"))
_WAITS_FOR_HOSTS = ("_exchange", "wait_for_other_hosts")
_INPUT_FUNCTION = re.compile(
    r"__next__$|__iter__$|device_put|make_array_from|host_local_array_to|(\w*_)?(load|loader)(_|$)"
    r"|(\w*_)?(get|make|next|read|fetch|sample|prepare)_(\w*_)?(batch|data|input)"
)
_ASSIGNS_INPUT = re.compile(r"\s*[\w, ()]*\b(batch|inputs|examples)\b[\w, ()]*=[^=]")
_LOOPS_OVER_INPUT = re.compile(r".*\bfor\b[^:]*(batch|loader)")
_CALLS_STEP = re.compile(r"[\w.]*(step|update)\w*\(")
_PREFETCHER = f"{frames.PACKAGE}backends/prefetch.py"
_Line = tuple[str, int, str]  # a file, a line in it, and the function


def _is_training_generator(code: CodeType) -> bool:
    return bool(code.co_flags & inspect.CO_GENERATOR) and {"tpunb", "steps"}.issubset(code.co_names)


def _gets_input(code: CodeType, file: str, line: int, offset: int) -> bool:
    """Goes by the instruction that is running, since `step(state, next(batches))` gets input for only a while."""
    text = linecache.getline(file, line)
    while offset > 0 and dis.opname[code.co_code[offset]] == "CACHE":
        offset -= 2
    if dis.opname[code.co_code[offset]] == "FOR_ITER":
        return bool(_LOOPS_OVER_INPUT.match(text))
    first, _, column, _ = next(itertools.islice(code.co_positions(), offset // 2, None))
    running = linecache.getline(file, first or line).encode()[column:].decode(errors="replace")
    return running.startswith("next(") or bool(_ASSIGNS_INPUT.match(text) and not _CALLS_STEP.match(running))


@functools.lru_cache(maxsize=4096)
def _doing_at(code: CodeType, file: str, line: int, offset: int) -> Doing:
    """What one frame says of its thread. `file` tells apart code objects that are equal."""
    if file.startswith(frames.PACKAGE):
        if code.co_name in _WAITS_FOR_HOSTS:
            return Doing.HOSTS
        return Doing.INPUT if file in _OUR_INPUT else Doing.TPUNB
    if _INPUT_FUNCTION.match(code.co_name):
        return Doing.INPUT
    is_generator = code.co_flags & inspect.CO_GENERATOR and code.co_name != "<genexpr>"
    is_generator = is_generator and not _is_training_generator(code)
    if frames.is_user_file(file) and (is_generator or _gets_input(code, file, line, offset)):
        return Doing.INPUT
    return Doing.PYTHON


def look_at(frame: FrameType | None) -> tuple[Doing, _Line | None]:
    """What a thread with this innermost frame is doing, and the innermost line of the user's code in it."""
    stack = [(one.f_code, one.f_code.co_filename, one.f_lineno or 0, max(0, one.f_lasti)) for one in frames.walk(frame)]
    users = [depth for depth, (_, file, *_) in enumerate(stack) if frames.is_user_file(file)]
    if any(code.co_name == "wait_for_devices" and file.startswith(frames.PACKAGE) for code, file, *_ in stack):
        return Doing.DEVICES, None
    if not users:
        return Doing.TPUNB, None
    code, file, line, _ = stack[users[0]]
    called = [_doing_at(*one) for one in reversed(stack[: users[0]])]
    # A loop that is itself a generator yields no batches, so its callers are not getting any.
    loop = next((depth for depth in users if _is_training_generator(stack[depth][0])), users[-1])
    callers = [_doing_at(*one) for one in stack[users[0] : loop + 1]]
    # What tpunb calls, such as a transfer for a report, is tpunb's doing.
    before_ours = called[: called.index(Doing.TPUNB)] if Doing.TPUNB in called else called
    if Doing.HOSTS in called:
        doing = Doing.HOSTS
    elif Doing.INPUT in (*callers, *before_ours):
        doing = Doing.INPUT
    else:
        doing = Doing.TPUNB if Doing.TPUNB in called else Doing.PYTHON
    return doing, (file, line, code.co_name)


def _prefetcher_in(frame: FrameType | None) -> FrameType | None:
    return next((one for one in frames.walk(frame) if one.f_code.co_filename == _PREFETCHER), None)


def look_at_thread(thread: int, innermost: Mapping[int, FrameType]) -> tuple[Doing, _Line | None, bool]:
    """Also says whether the thread waits for `shard_batches`. The line is then the loader's, which runs elsewhere."""
    doing, line = look_at(innermost.get(thread))
    if doing is not Doing.INPUT or not _prefetcher_in(innermost.get(thread)):
        return doing, line, False
    # The loaders that have kept up are waiting for room, outside the user's code.
    loaders = (look_at(frame)[1] for other, frame in innermost.items() if other != thread and _prefetcher_in(frame))
    return doing, next(filter(None, loaders), line), True


class Sampler:
    """Samples the thread that makes it."""

    def __init__(self) -> None:
        self._thread, self._stopped = threading.get_ident(), threading.Event()
        self._changes: list[tuple[int, tuple]] = []  # when each new sight began
        self._latest_ns = time.time_ns()
        self._sampling = start_thread("profile", self._sample)

    def _sample(self) -> None:
        while not self._stopped.wait(_PERIOD_SECONDS):
            seen = look_at_thread(self._thread, frames.of_all_threads(sys._current_frames))
            if not self._changes or self._changes[-1][1] != seen:
                self._changes.append((self._latest_ns, seen))
            self._latest_ns = time.time_ns()

    def stop(self, notes: Notes) -> None:
        self._stopped.set()
        self._sampling.join()
        ends = [*(start for start, _ in self._changes[1:]), self._latest_ns]
        place = functools.cache(frames.place)
        notes.samples = [
            Activity(doing.name, start, end, line and place(*line))
            for (start, (doing, line, _)), end in zip(self._changes, ends)
        ]
        lines = dict.fromkeys(line for _, (_, line, is_prefetched) in self._changes if line and is_prefetched)
        notes.prefetching = [place(*line) for line in lines]
