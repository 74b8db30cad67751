"""Parses and formats sizes and durations as people write them."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tpunb.model.errors import TpunbError

_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for suffix, base in (("", 1024), ("ib", 1024), ("b", 1000))
}


def _parse(value: str | float, units: dict[str, int], kind: str, examples: str) -> float:
    """Reads a positive number with one of `units`. `kind` and `examples` are for the error message."""
    match = re.fullmatch(r"\s*([0-9]+\.?[0-9]*(?:e\+?[0-9]{1,2})?)\s*([a-z]*)\s*", str(value).lower())
    if not match or match[2] not in units or float(match[1]) == 0:
        raise TpunbError(f"Can't read {value!r} as a {kind}. Write a positive one, such as {examples}.")
    return float(match[1]) * units[match[2]]


def parse_duration(value: str | float) -> float:
    """Reads a duration such as `90`, `30s` or `2h`, and returns it in seconds."""
    return _parse(value, _SECONDS, "duration", "90, 30s, 20m or 2h")


def parse_bytes(value: str | float) -> int:
    """Reads a size, and returns it in bytes. `MB` is a power of 1000, and `MiB` and `M` are powers of 1024."""
    return int(_parse(value, _BYTES, "size", "500MB or 8GiB"))


def format_bytes(count: float | None) -> str:
    if count is None:
        return "unknown"
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if abs(count) < 1024 or unit == "TiB":
            break
        count /= 1024
    return f"{count:.0f} {unit}" if abs(count) >= 100 else f"{count:.3g} {unit}"


def format_duration(seconds: float | None) -> str:
    if seconds is None:
        return "unknown"
    if seconds >= 3600:
        return f"{seconds // 3600:.0f} h {seconds % 3600 // 60:.0f} min"
    if seconds >= 120:
        return f"{seconds // 60:.0f} min {seconds % 60 // 1:.0f} s"
    for unit, scale in (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= scale * 0.9995:
            return f"{seconds / scale:.3g} {unit}"
    return f"{seconds * 1e9:.0f} ns" if seconds else "0 s"


def count_of(count: int, noun: str, plural: str | None = None) -> str:
    """Writes a count with its noun in the singular or the plural, such as `1 host` or `1,024 hosts`."""
    if count != 1:
        noun = plural or f"{noun}s"
    return f"{count:,} {noun}"


def format_quantity(value: float, gap: str = "") -> str:
    """Writes a number with a metric prefix, such as `12.3k`. `gap` goes between the number and the prefix."""
    for prefix in ("", "k", "M", "G", "T", "P", "E"):
        if abs(value) < 999.5 or prefix == "E":
            break
        value /= 1000
    return f"{value:.3g}{gap}{prefix}"


def list_some(names: Sequence[str], most: int = 3) -> str:
    """Writes the first few names, as in `a, b, c and 4 more`."""
    shown = list(names) if len(names) <= most + 1 else [*names[:most], f"{len(names) - most:,} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))
