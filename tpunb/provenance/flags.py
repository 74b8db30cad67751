"""A run's settings as names with values: those of a command line, of a config and of variables."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import enum
import inspect
import itertools
import os
import re
import types
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np

from tpunb.model.units import count_of, list_some
from tpunb.process.redaction import HIDDEN, SHORTEST_SECRET, hide, hide_value, is_secret, may_be_key
from tpunb.provenance.record import Provenance
from tpunb.provenance.sources import digest

MOST_SETTINGS, _LONGEST_VALUE, _DEEPEST, _LONGEST_LIST = 400, 200, 6, 256
_MOST_PARTS = 1000  # that are looked at in one variable, which may be a tree of weights
_FLAG = re.compile(r"--?[A-Za-z_][\w.-]*")
_ASSIGNMENT = re.compile(r"([-+~]{0,2}[A-Za-z_][\w./@-]*)=(.*)", re.DOTALL)


def hide_in_words(words: Sequence[str]) -> list[str]:
    """A command line without its secrets."""
    shown, flag = [], ""
    for before, word in zip(["", *words], words):
        flag = word if _FLAG.fullmatch(word) and word.startswith("--") else flag
        # A later word may be another value of the flag, or an argument of its own.
        owner = before if _FLAG.fullmatch(before) else flag if may_be_key(word, flag) else ""
        if not word.startswith("--") and is_secret(owner, word):
            shown.append(HIDDEN)
        elif match := _ASSIGNMENT.fullmatch(word):
            shown.append(f"{match[1]}={hide_value(*match.groups())}")
        else:
            shown.append(hide(word))
    return shown


def of_command_line(words: Sequence[str]) -> dict[str, str]:
    """Reads `--a 1`, `--a=1`, `a=1` and `--a`. A flag's value is all the plain words after it."""
    found: dict[str, list[str]] = {}
    positions, flag = itertools.count(1), None
    for word in words:
        if match := _ASSIGNMENT.fullmatch(word):
            found.setdefault(match[1], []).append(match[2])
            flag = None
        elif _FLAG.fullmatch(word):
            found.setdefault(flag := word, [])
        else:
            found.setdefault(flag or f"argument {next(positions)}", []).append(word)
    return {name: " ".join(values) for name, values in found.items()}


def of_values(values: Mapping[str, Any], cuts: list[str] | None = None) -> dict[str, str]:
    """The plain values among these, also inside dicts and configs, by names such as `config.rate`."""
    found: dict[str, str | None] = {}
    for name, value in values.items():
        found |= _parts(name, value, _DEEPEST, iter(range(_MOST_PARTS, 0, -1)))
    if cuts is not None and (others := [shortened(name, 60) for name, text in found.items() if text is None]):
        cuts.append(f"Only small, plain values are stored, which leaves out {list_some(others)}.")
    return {name: text for name, text in found.items() if text is not None}


def is_setting(name: str, value: Any) -> bool:
    """Whether a variable is more than an import, a definition or an object such as an optimizer."""
    if defined := _defined_as(value):
        return defined.rpartition(".")[2] != name.rpartition(".")[2]
    return type(value) in (set, frozenset) or _fields_of(value) is not None or _spelt(name, value) is not None


def _parts(name: str, value: Any, depth: int, effort: Iterator[int]) -> Iterator[tuple[str, str | None]]:
    fields = _fields_of(value)
    if (text := _in_one_piece(name, value, depth, effort)) or not (depth and fields) or len(fields) > MOST_SETTINGS:
        yield name, text
        return
    for key, part in fields.items():
        if not next(effort, 0) or (label := key if type(key) is str else _in_one_piece("", key, 1, effort)) is None:
            yield name, None
            return
        yield from _parts(f"{name}.{label}", part, depth - 1, effort)


def _in_one_piece(name: str, value: Any, depth: int, effort: Iterator[int]) -> str | None:
    if type(value) not in (list, tuple, set, frozenset):
        return _spelt(name, value)
    if not depth or len(value) > _LONGEST_LIST:
        return None
    items = []
    for item in list(value):
        if not next(effort, 0) or (text := _in_one_piece(name, item, depth - 1, effort)) is None:
            return None
        items.append(text)
    return f"[{', '.join(items if type(value) in (list, tuple) else sorted(items))}]"


def _fields_of(value: Any) -> Mapping[Any, Any] | None:
    """It runs none of the user's code, and so touches no array."""
    kind = type(value)
    if issubclass(kind, dict):
        return dict(itertools.islice(dict.items(value), MOST_SETTINGS + 1))
    if kind in (list, tuple):
        return dict(enumerate(value)) if len(value) <= _LONGEST_LIST else {}
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return dict(zip(kind._fields, value))
    if kind.__name__ in ("ConfigDict", "FrozenConfigDict"):
        return vars(value).get("_fields")
    if dataclasses.is_dataclass(kind) or kind in (argparse.Namespace, types.SimpleNamespace):
        fields = dict(getattr(value, "__dict__", {}))
        for name in getattr(kind, "__dataclass_fields__", ()):
            if type(slot := inspect.getattr_static(kind, name, None)) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):  # it has no value yet
                    fields[name] = slot.__get__(value)
        return {name: part for name, part in fields.items() if not name.startswith("_")}
    return None


def _defined_as(value: Any) -> str | None:
    """The name of a class or a function, also under `jax.jit`. That of a lambda or a closure doesn't tell it apart."""
    for _ in range(_DEEPEST):
        if callable(value) and not issubclass(type(value), type | types.FunctionType):
            value = inspect.getattr_static(value, "__wrapped__", None)
    if issubclass(type(value), type | types.FunctionType) and "<" not in value.__qualname__:
        return f"{value.__module__}.{value.__qualname__}"
    return None


def _spelt(name: str, value: Any) -> str | None:
    kind = type(value)
    if kind is str or issubclass(kind, PurePath):
        # A variable of any name may have been given a secret.
        text = str(value)[: 100 * _LONGEST_VALUE]
        is_from_environment = len(text) >= SHORTEST_SECRET and text in os.environ.values()
        return HIDDEN if is_from_environment or may_be_key(text, name) or is_secret(name, text) else repr(hide(text))
    if issubclass(kind, enum.Enum):
        return f"{kind.__name__}.{value._name_}"
    if kind is int and value.bit_length() < 1000:
        return HIDDEN if is_secret(name, str(value)) else str(value)
    is_dtype = issubclass(kind, np.dtype) or (kind.__module__, kind.__name__) == ("torch", "dtype")
    if kind in (bool, float, complex, range, type(None)) or issubclass(kind, np.number | np.bool_) or is_dtype:
        return str(value)
    return "{}" if kind is dict and not value else _defined_as(value)


def bounded(settings: Mapping[str, str], noun: str, cuts: list[str]) -> dict[str, str]:
    """A value that is cut ends with a digest, so that it still differs from another."""
    if len(settings) > MOST_SETTINGS:
        cuts.append(f"Only the first {count_of(MOST_SETTINGS, noun)} are stored.")
        # The insides of one large object must not crowd out a plain `rate`.
        settings = dict(sorted(settings.items(), key=lambda pair: pair[0].count(".")))
    return {
        shortened(name, _LONGEST_VALUE): shortened(value, _LONGEST_VALUE)
        for name, value in itertools.islice(settings.items(), MOST_SETTINGS)
    }


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}… (cut; {digest(text.encode(errors='replace'))})"


def spell(name: str, value: str) -> str:
    if name.startswith("argument "):
        return value
    return f"{name} {value}".rstrip() if name.startswith("-") else f"{name}={value}"


def telling_apart(runs: Sequence[Provenance]) -> list[list[str]]:
    """For each run, its program if they differ, and the settings that differ among the runs of that program."""
    groups = defaultdict(list)
    for run in runs:
        if run.is_known:
            groups[run.program].append(run)
    differing = {program: _differing(group) for program, group in groups.items()}
    return [
        [str(run.program)] * (len(groups) > 1)
        + [
            spell(name, value)
            for (part, name), value in _settings(run).items()
            if (part, name) in differing[run.program]
        ]
        if run.is_known
        else []
        for run in runs
    ]


def _settings(run: Provenance) -> dict[tuple[str, str], str]:
    parts = {"flags": run.flags, "variables": run.variables, "options": run.options}
    return {(part, name): value for part, table in parts.items() for name, value in (table or {}).items()}


def _differing(runs: Sequence[Provenance]) -> set[tuple[str, str]]:
    """A flag differs also by its absence. A cell that doesn't read a variable is simply another cell."""
    uses = Counter(pair for run in runs for pair in _settings(run).items())
    values = Counter(key for key, _ in uses)
    return {key for (key, _), count in uses.items() if values[key] > 1 or (count < len(runs) and key[0] != "variables")}
