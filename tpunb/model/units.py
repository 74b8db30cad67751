"""Sizes and durations, read from and written for people."""

from __future__ import annotations

import re

from tpunb.model.errors import TpunbError

_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for suffix, base in (("", 1024), ("ib", 1024), ("b", 1000))
}


def _parse(value: str | float, units: dict[str, int], kind: str, examples: str) -> float:
    match = re.fullmatch(r"\s*([0-9]+\.?[0-9]*(?:e\+?[0-9]{1,2})?)\s*([a-z]*)\s*", str(value).lower())
    if not match or match[2] not in units or float(match[1]) == 0:
        raise TpunbError(f"Can't read {value!r} as a {kind}. Write a positive one, such as {examples}.")
    return float(match[1]) * units[match[2]]


def parse_duration(value: str | float) -> float:
    return _parse(value, _SECONDS, "duration", "90, 30s, 20m or 2h")


def parse_bytes(value: str | float) -> int:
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
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def format_quantity(value: float, gap: str = "") -> str:
    """With a metric prefix: `12.3k`."""
    for prefix in ("", "k", "M", "G", "T", "P", "E"):
        if abs(value) < 999.5 or prefix == "E":
            break
        value /= 1000
    return f"{value:.3g}{gap}{prefix}"
