"""Sizes and durations."""

from tpunb.model.units import format_bytes, parse_bytes, parse_duration


def test_units():
    assert [parse_duration(text) for text in ("90", "1.5m", "2h")] == [90, 90, 7200]
    assert [parse_bytes(text) for text in ("500MB", "8GiB", 12)] == [5 * 10**8, 2**33, 12]
    assert [format_bytes(n) for n in (0, 1536, 1000 * 2**20, None)] == ["0 B", "1.5 KiB", "1000 MiB", "unknown"]
