"""Finds the user's own names for what a refused launch was given. It runs only once the request has failed."""

from __future__ import annotations

import dis
import functools
import itertools
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, FunctionType, MethodType, ModuleType, TracebackType
from typing import Any, NamedTuple

from tpunb.backends.capabilities import Launches
from tpunb.guard.origins import Origin, number_for
from tpunb.guard.reports import Clues, NamedValue
from tpunb.process import frames
from tpunb.process.background import log_errors
from tpunb.runtime.frame_variables import is_plain_name, locals_of

_MOST_OBJECTS = 2000
_MOST_ITEMS = 32  # a longer container is data, and not a setting
_MOST_VALUES = 200
_MOST_ARRAYS = 16
_TEXT_CHARS = 40
_NAMES_KEPT = 4


def find_clues(error: BaseException, arguments: Sequence[Origin], launches: Launches) -> Clues:
    """`error` is the refusal, and `arguments` are those of the launch."""
    entry, innermost = error.__traceback__, None
    while entry:
        innermost = entry if frames.is_user_file(entry.tb_frame.f_code.co_filename) else innermost
        entry = entry.tb_next
    if innermost is None:
        return Clues()
    frame = innermost.tb_frame
    variables = {name: value for name, value in frame.f_globals.items() if is_plain_name(name)} | locals_of(frame)
    words = list(_words(_instructions_of_call(innermost)))
    used = {word: variables[word] for word in words if word in variables}
    return Clues(_holders(used | variables, arguments, launches), _values(used, set(words), launches))


def _instructions_of_call(entry: TracebackType) -> list[dis.Instruction]:
    """Those that compute the expression that was being evaluated, and not the rest of its line."""
    placed = [
        (one, (at.lineno, at.col_offset or 0), (at.end_lineno or at.lineno, at.end_col_offset or 0))
        for one in dis.get_instructions(entry.tb_frame.f_code)
        if (at := one.positions) and at.lineno
    ]
    done = [item for item in placed if item[0].offset <= entry.tb_lasti]
    return [one for one, start, end in done if start >= done[-1][1] and end <= done[-1][2]]


def _words(instructions: Iterable[dis.Instruction]) -> Iterator[str]:
    """The variables, attributes and keys that the code reads, also in the functions that it defines."""
    for one in instructions:
        if one.opname.startswith("LOAD") or "LOAD_FAST" in one.opname:
            if isinstance(one.argval, CodeType):
                own = {*one.argval.co_varnames, *one.argval.co_cellvars}
                yield from (word for word in _words(dis.get_instructions(one.argval)) if word not in own)
            else:  # from Python 3.13, one instruction may have two names
                parts = one.argval if isinstance(one.argval, tuple) else [one.argval]
                yield from (part for part in parts if isinstance(part, str))


def _holders(variables: dict[str, Any], arguments: Sequence[Origin], launches: Launches) -> tuple[tuple[str, ...], ...]:
    names: dict[Origin, list[str]] = defaultdict(list)
    for name, value in variables.items():
        with log_errors("looking for arrays in a variable"):  # the user's objects can raise when they are looked at
            for arrays in () if _is_of_ipython(value) else launches.origins(value, quickly=True).values():
                for path, origin in arrays.items():
                    names[origin].append(name + path)
    return tuple(tuple(names.get(origin, ())[:_NAMES_KEPT]) for origin in arguments)


def _is_of_ipython(value: Any) -> bool:
    """Such an object, as `exit` is, leads to all the variables."""
    return str(type(value).__module__).startswith("IPython.")


class _Reached(NamedTuple):
    value: Any
    label: str
    inside: str = ""  # the user's name for the library's object in which it was found
    needs: frozenset[str] = frozenset()  # the attributes and keys on the way; they count if the user's code has them


def _values(used: dict[str, Any], words: set[str], launches: Launches) -> tuple[NamedValue, ...]:
    """The plain values that the call names, and those that its functions and objects could compile in."""
    pending = deque(_Reached(value, name) for name, value in used.items())
    seen, leaves = set(), []
    for _ in range(_MOST_OBJECTS):
        if not pending:
            break
        one = pending.popleft()
        if type(one.value) in (bool, int, float, complex, str, type(None)) or hasattr(type(one.value), "__array__"):
            leaves.append(one)
        elif id(one.value) not in seen and not _is_of_ipython(one.value):
            seen.add(id(one.value))
            with log_errors("looking into a variable"):  # the user's objects can raise when they are looked at
                pending += _parts(one, words)
    found: dict[str, NamedValue] = {}
    arrays = itertools.count()
    for value, label, inside, needs in leaves:
        name = f"`{label}` inside `{inside}`" if inside else f"`{label}`"
        if name in found or not needs <= words or len(found) == _MOST_VALUES:
            continue
        if not hasattr(type(value), "__array__"):
            text = repr(value)
            shown = text if len(text) <= _TEXT_CHARS else f"{text[:_TEXT_CHARS]}…"
            found[name] = NamedValue(name, "" if type(value) is str else shown, number_for(text))  # it may be a secret
        elif not launches.origin(value) and next(arrays) < _MOST_ARRAYS and (maker := launches.own_value(value)):
            found[name] = NamedValue(name, maker.what, maker.digest)
    return tuple(sorted(found.values(), key=lambda value: not value.text))


def _parts(whole: _Reached, words: set[str]) -> Iterator[_Reached]:
    """What an object leads to. The words in the user's functions are added to `words`."""
    value, label, inside, needs = whole
    kind = type(value)
    if kind is FunctionType:
        yield from _parts_of_function(whole, words)
    elif kind is MethodType:
        yield from (whole._replace(value=value.__func__), whole._replace(value=value.__self__))
    elif issubclass(kind, functools.partial):
        yield from (whole._replace(value=part) for part in (value.func, *value.args))
        yield from (_Reached(part, key, inside or label, needs) for key, part in value.keywords.items())
    elif issubclass(kind, tuple | list):
        fields = getattr(kind, "_fields", None)
        for place, part in enumerate(value if len(value) <= _MOST_ITEMS else ()):
            is_method = fields and callable(part)  # as an optimizer's are
            step = "" if is_method else f".{fields[place]}" if fields else f"[{place}]"
            yield _Reached(part, label + step, inside, needs)
    elif issubclass(kind, dict):
        for key, part in itertools.islice(dict.items(value), _MOST_VALUES):
            if isinstance(key, str):
                yield _Reached(part, f"{label}[{key!r}]", inside, needs | {key})
    elif not issubclass(kind, ModuleType) or frames.is_user_file(vars(value).get("__file__") or "<frozen"):
        attributes = dict(vars(value)) if kind.__dictoffset__ else {}
        if "__wrapped__" in attributes:  # as a jitted function has
            yield whole._replace(value=attributes["__wrapped__"])
        for name, part in attributes.items():
            if is_plain_name(name) and not name.startswith("_"):
                yield _Reached(part, f"{label}.{name}", inside, needs | {name})
        for method in vars(kind).values():
            method = vars(method).get("__wrapped__", method) if type(method) is FunctionType else None
            if type(method) is FunctionType and frames.is_user_file(method.__code__.co_filename):
                yield whole._replace(value=method)


def _parts_of_function(whole: _Reached, words: set[str]) -> Iterator[_Reached]:
    function, code = whole.value, whole.value.__code__
    variables: dict[str, Any] = {}
    if is_users := frames.is_user_file(code.co_filename):
        own = {*code.co_varnames, *code.co_cellvars}
        read = list(_words(dis.get_instructions(code)))
        words.update(read)
        variables = {
            word: function.__globals__[word] for word in read if word in function.__globals__ and word not in own
        }
        defaults = function.__defaults__ or ()
        variables |= dict(zip(code.co_varnames[: code.co_argcount][::-1], defaults[::-1]))
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        try:
            variables[name] = cell.cell_contents
        except ValueError:  # it has no value yet
            continue
    inside = "" if is_users else whole.inside or whole.label
    return (_Reached(value, name, inside, whole.needs) for name, value in variables.items())
