"""The names that can be tracked: a variable, or a part of one such as `metrics['loss']` or `state.step`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from types import FrameType
from typing import Any, NamedTuple

from tpunb.model.errors import TpunbError
from tpunb.process import frame_locals

ABSENT = object()
_NAME = r"[^\W\d]\w*"
_PART = rf"\.({_NAME})|\[(-?\d+)\]|\[(?:'([^']*)'|\"([^\"]*)\"|([^]['\"]+))\]"  # a magic's line loses its quotes


class Path(NamedTuple):
    text: str
    variable: str
    keys: tuple[str | int, ...] = ()

    def attribute(self, name: str) -> Path:
        return Path(f"{self.text}.{name}", self.variable, (*self.keys, name))

    def item(self, key: str | int) -> Path:
        return Path(f"{self.text}[{key!r}]", self.variable, (*self.keys, key))


def parse_all(names: str | Iterable[str]) -> tuple[Path, ...]:
    names = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    return tuple(dict.fromkeys(map(_parse, names)))


def _parse(name: Any) -> Path:
    if not (isinstance(name, str) and (whole := re.fullmatch(rf"({_NAME})((?:{_PART})*)", name.strip()))):
        raise TpunbError(
            f"Can't track {name!r}. Give the name of one variable, or of a part of one, such as loss, state.step or "
            "metrics['loss']. Repeat --track for each."
        )
    path = Path(whole[1], whole[1])
    for attribute, index, *keys in re.findall(_PART, whole[2]):
        path = path.attribute(attribute) if attribute else path.item(int(index) if index else "".join(keys))
    return path


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Its own, and the globals that its code names. Another global may be left over from an earlier cell."""
    known = frame.f_globals
    return {name: known[name] for name in frame.f_code.co_names if name in known} | frame_locals.read(frame)


def part_of(value: Any, key: str | int) -> Any:
    """`ABSENT` if there is no such part."""
    if isinstance(value, Mapping) and key in value:  # which adds nothing to a defaultdict
        return value[key]
    if isinstance(key, str):
        return getattr(value, key, ABSENT)
    has_item = hasattr(value, "__len__") and not isinstance(value, Mapping) and -len(value) <= key < len(value)
    return value[key] if has_item else ABSENT
