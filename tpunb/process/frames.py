"""Reading Python frames: which are the user's, where they stand, and which loops they are in."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import dis
import functools
import inspect
import itertools
import linecache
import os
import re
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, TypeVar

from tpunb.model.stacks import Place, Site, Stack
from tpunb.process import frame_locals
from tpunb.process.garbage import collector_paused

PACKAGE = str(Path(__file__).parents[1]) + os.sep
_LIBRARIES = (PACKAGE, "<frozen", "<string>", sysconfig.get_path("stdlib") + os.sep)
_LOOKING = threading.Lock()
_request_starts: set[int] = set()  # the ids of code objects, which are slow to hash
_never_interrupted = {__file__, frame_locals.__file__}
_adopted: set[str] = set()  # the installed packages that have been run as scripts
_paths: dict[str, str] = {}  # the path of each of the user's files, by the name that sites have for it
Function = TypeVar("Function", bound=Callable[..., Any])


class LeaveStatement(BaseException):
    """Ends a cell's top-level statement, or a run's function. A cell goes on with its next statement."""


def catches_leaving(frame: FrameType | None) -> bool:
    """Whether this is one of the two frames that call the user's code and catch `LeaveStatement`."""
    code = frame.f_code if frame else None
    return code is not None and code.co_name in ("run_code", "call_loop") and code.co_filename.startswith(PACKAGE)


def starts_requests(function: Function) -> Function:
    """Marks the function under which requests run. A request's stack ends there."""
    _request_starts.add(id(function.__code__))
    return function


def never_interrupt(filename: str) -> None:
    """A module calls this with its `__file__` if an interrupt must never be raised in its own code."""
    _never_interrupted.add(filename)


def may_interrupt(frame: FrameType) -> bool:
    return frame.f_code.co_filename not in _never_interrupted


def is_library_file(filename: str) -> bool:
    return filename.startswith(_LIBRARIES) or re.search(r"/(site|dist)-packages/", filename) is not None


def is_plumbing(frame: FrameType) -> bool:
    """Whether the frame is tpunb's, or of something through which that runs the user's code."""
    filename = frame.f_code.co_filename
    return filename.startswith(PACKAGE) or "/IPython/" in filename or filename in ("<string>", contextlib.__file__)


def adopt(path: str) -> None:
    """Has an installed file, or those in a directory that ends in a slash, count as the user's code from now on."""
    _adopted.add(path)
    _user_file.cache_clear()


@functools.lru_cache(maxsize=4096)
def _user_file(filename: str) -> str | None:
    if is_library_file(filename) and not filename.startswith(tuple(_adopted)):
        return None
    name = os.path.basename(filename)  # a project may sit in another directory on each host
    _paths[name] = filename
    return name


def is_user_file(filename: str) -> bool:
    return _user_file(filename) is not None


def walk(frame: FrameType | None) -> Iterator[FrameType]:
    """Gives `frame` and its callers, as far as the start of the request that it belongs to."""
    while frame and id(frame.f_code) not in _request_starts:
        yield frame
        frame = frame.f_back


def user_frames(frame: FrameType | None) -> list[FrameType]:
    return [outer for outer in walk(frame) if _user_file(outer.f_code.co_filename)]


def call_site() -> Site:
    """The lines of the user's code that have led to the current call."""
    site = []
    frame: FrameType | None = sys._getframe(1)
    while frame and id(code := frame.f_code) not in _request_starts:  # every launch comes here, so `walk` is too slow
        if name := _user_file(code.co_filename):
            site.append((name, frame.f_lineno))
        frame = frame.f_back
    return tuple(reversed(site))


def describe_line(file: str, line: int) -> str:
    """One line of a site with its code, as in `cell 3, line 2: y = x * 100`."""
    return str(Place(file, line, "", linecache.getline(_paths.get(file, file), line).strip()))


def place(filename: str, line: int, function: str) -> Place:
    return Place(filename, line, function, linecache.getline(filename, line).strip(), is_user_file(filename))


def path_prefix() -> str:
    """What reports leave out of a path: the working directory, which may differ between hosts that are at one place."""
    try:
        return "" if os.getcwd() == "/" else f"{os.getcwd()}/"
    except OSError:  # it has been deleted
        return ""


def of_all_threads(look: Callable[[], dict[int, Any]]) -> dict[int, Any]:
    """Calls `sys._current_frames` or `sys._current_exceptions`, with the garbage collector off.

    They hold a lock that a starting thread needs. In Python 3.11 a collection can begin inside them and let such a
    thread run, and then the whole process hangs.
    """
    with _LOOKING, collector_paused():
        return look()


def current_stack() -> Stack:
    def places(frame: FrameType | None) -> tuple[Place, ...]:
        codes = [(outer.f_code, outer.f_lineno or 0) for outer in walk(frame)]
        found = (place(code.co_filename, line, code.co_name) for code, line in reversed(codes))
        return tuple(dataclasses.replace(one, file=one.file.removeprefix(prefix)) for one in found)

    prefix = path_prefix()
    frames = of_all_threads(sys._current_frames)
    main = threading.main_thread()
    others = [t for t in threading.enumerate() if t is not main and not t.name.startswith("tpunb-")]
    threads = tuple((thread.name, places(frames.get(thread.ident or 0))) for thread in others)
    return Stack(places(frames[main.ident or 0]), threads)


def parse_dump(dump: str) -> tuple[Place, ...]:
    """The main thread's frames in a dump by faulthandler, which lists that thread last."""
    found = re.findall(r'File "(.*)", line (\d+) in (.*)', dump.strip().rpartition("\n\n")[2])
    return tuple(place(filename, int(line), function) for filename, line, function in reversed(found))


def loops(code: CodeType) -> tuple[tuple[int, int], ...]:
    """The first and last line of each loop statement in `code` itself."""
    return _loops(code, code.co_filename)  # code objects from different files can be equal


@functools.lru_cache(maxsize=256)
def _loops(code: CodeType, filename: str) -> tuple[tuple[int, int], ...]:
    own_lines = {line for _, _, line in code.co_lines()}
    try:
        tree = ast.parse("".join(linecache.getlines(filename)))
    except SyntaxError:
        tree = ast.Module([], [])
    if tree.body:
        nodes = (node for node in ast.walk(tree) if isinstance(node, ast.For | ast.AsyncFor | ast.While))
        return tuple((node.lineno, node.end_lineno or 0) for node in nodes if node.lineno in own_lines)
    # No source, as under %%time: the bytecode still shows `for` loops.
    lines = {i.offset: i.positions.lineno or 0 for i in dis.get_instructions(code) if i.positions}
    spans = [(i.offset, i.argval) for i in dis.get_instructions(code) if i.opname == "FOR_ITER"]
    bodies = [(lines[start], max(n for at, n in lines.items() if start <= at < end)) for start, end in spans]
    return tuple((first, last) for first, last in bodies if last > first)


def loop_depth(frame: FrameType) -> int:
    """In how many loops of its own function the frame's current line is."""
    return sum(first <= (frame.f_lineno or 0) <= last for first, last in loops(frame.f_code))


def loop_start(frame: FrameType) -> int | None:
    """If the frame is beginning another round of a loop, the offset at which that begins.

    It reads only bytecode, so it is right even if the source has been edited since.
    """
    jumps = _backward_jumps(frame.f_code)
    return frame.f_lasti if frame.f_lasti in jumps.values() else jumps.get(frame.f_lasti)


@functools.lru_cache(maxsize=256)
def _backward_jumps(code: CodeType) -> dict[int, int]:
    return {i.offset: i.argval for i in dis.get_instructions(code) if "JUMP_BACKWARD" in i.opname}


def is_in_loop(frame: FrameType) -> bool:
    """Unlike `loop_depth` it reads no source, which is slow for a library's files."""
    return any(start <= frame.f_lasti <= end for end, start in _backward_jumps(frame.f_code).items())


@functools.lru_cache(maxsize=256)
def loop_around(code: CodeType, offset: int) -> range | None:
    """The offsets of the innermost loop that has this one."""
    around = [(start, end) for end, start in _backward_jumps(code).items() if start <= offset <= end]
    return range(max(around)[0], max(around)[1] + 1) if around else None


def is_at_loop_head(frame: FrameType) -> bool:
    return any(first == frame.f_lineno for first, _ in loops(frame.f_code))


def targets_of_waiting_loop(frame: FrameType) -> tuple[str, ...]:
    """If `frame` is asking a `for` loop's iterator for more, the variables that the answer will be assigned to."""
    return _targets(frame.f_code, frame.f_lasti)


@functools.lru_cache(maxsize=256)
def _targets(code: CodeType, offset: int) -> tuple[str, ...]:
    instructions = itertools.dropwhile(lambda i: i.offset < offset, dis.get_instructions(code))
    current = next(instructions, None)
    if current is None or current.opname != "FOR_ITER":
        return ()
    names: list[str] = []
    for instruction in instructions:
        if "FAST" in instruction.opname and not code.co_flags & inspect.CO_OPTIMIZED:
            return ()  # the variables of a comprehension outside any function, which can't be read
        if instruction.opname.startswith("STORE"):  # from Python 3.13, one instruction may have two names
            names += instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
        elif not instruction.opname.startswith(("UNPACK", "EXTENDED_ARG")):
            break
    return tuple(names)


def values_of(frame: FrameType, names: Iterable[str]) -> list[Any]:
    """What these names mean in the frame. One without a value gives None."""
    variables = frame_locals.read(frame)
    return [variables.get(name, frame.f_globals.get(name)) for name in names]
