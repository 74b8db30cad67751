"""A run's settings as names with values: those of a command line, of a config and of variables."""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import os
import re
import types
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np

from tpunb.model.units import count_of
from tpunb.process.redaction import HIDDEN, SHORTEST_SECRET, hide, hide_value, is_secret, looks_random
from tpunb.provenance.record import Provenance
from tpunb.provenance.sources import digest

_MOST_SETTINGS, _LONGEST_VALUE, _DEEPEST, _LONGEST_LIST = 400, 200, 4, 16
_MOST_PARTS = 1000  # that are looked at in one variable, which may be a tree of weights
_FLAG = re.compile(r"--?[A-Za-z_][\w.-]*")
_ASSIGNMENT = re.compile(r"([-+~]{0,2}[A-Za-z_][\w./@-]*)=(.*)", re.DOTALL)


def hide_in_words(words: Sequence[str]) -> list[str]:
    """A command line without its secrets."""
    shown = []
    for before, word in zip(["", *words], words):
        if _FLAG.fullmatch(before) and not word.startswith("--") and is_secret(before, word):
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


def of_values(values: Mapping[str, Any]) -> dict[str, str]:
    """The plain values among these, also inside dicts and configs, by names such as `config.rate`."""
    parts = (itertools.islice(_parts(name, value, _DEEPEST), _MOST_PARTS) for name, value in values.items())
    return {name: text for name, text in itertools.chain.from_iterable(parts) if text is not None}


def _parts(name: str, value: Any, depth: int) -> Iterator[tuple[str, str | None]]:
    if type(value) in (list, tuple) and len(value) <= _LONGEST_LIST:
        items = [_spelt(name, item) for item in value]
        yield name, None if None in items else f"[{', '.join(map(str, items))}]"
    elif depth and (fields := _fields_of(value)) and len(fields) <= _MOST_SETTINGS:
        for key, part in list(fields.items()):
            if type(key) is str:
                yield from _parts(f"{name}.{key}", part, depth - 1)
    else:
        yield name, _spelt(name, value)


def _fields_of(value: Any) -> Mapping[Any, Any] | None:
    """It runs none of the user's code, and so touches no array."""
    kind = type(value)
    if issubclass(kind, dict):
        return dict(itertools.islice(dict.items(value), _MOST_SETTINGS + 1))
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return dict(zip(kind._fields, value))
    if kind.__name__ in ("ConfigDict", "FrozenConfigDict"):
        return vars(value).get("_fields")
    if dataclasses.is_dataclass(kind) or kind in (argparse.Namespace, types.SimpleNamespace):
        return {name: part for name, part in getattr(value, "__dict__", {}).items() if not name.startswith("_")}
    return None


def _spelt(name: str, value: Any) -> str | None:
    kind = type(value)
    if kind is str or issubclass(kind, PurePath):
        # A variable of any name may have been given a secret.
        text = str(value)[: 100 * _LONGEST_VALUE]
        is_from_environment = len(text) >= SHORTEST_SECRET and text in os.environ.values()
        is_bare_secret = looks_random(text) and "/" not in text.strip("/")[:8] and "://" not in text
        return HIDDEN if is_from_environment or is_bare_secret or is_secret(name, text) else repr(hide(text))
    if kind in (bool, float, type(None)) or issubclass(kind, np.number | np.bool_):
        return str(value)
    return str(value) if kind is int and value.bit_length() < 1000 else None


def bounded(settings: Mapping[str, str], noun: str, cuts: list[str]) -> dict[str, str]:
    """A value that is cut ends with a digest, so that it still differs from another."""
    if len(settings) > _MOST_SETTINGS:
        cuts.append(f"Only the first {count_of(_MOST_SETTINGS, noun)} are stored.")
    return {
        shortened(name, _LONGEST_VALUE): shortened(value, _LONGEST_VALUE)
        for name, value in itertools.islice(settings.items(), _MOST_SETTINGS)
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
