import contextlib
import importlib.util

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tpunb
from tests.topologies import libtpu_devices, slice_info
from tpunb.analysis.setup_cells import SetupCell, remember
from tpunb.analysis.topology import distance
from tpunb.host.logbook import Logbook
from tpunb.records.generations import parse_type
from tpunb.records.hosts import format_ranges, parse_hosts
from tpunb.records.units import format_bytes, parse_bytes, parse_duration


@pytest.mark.parametrize(
    ("text", "topology", "expected"),
    [
        ("v5e-16", None, ("v5e-16", "4x4", 4, 4)),
        ("v5litepod-16", None, ("v5e-16", "4x4", 4, 4)),
        ("V6E-16", None, ("v6e-16", "4x4", 4, 4)),
        ("TPU-V6E", "4x4", ("v6e-16", "4x4", 4, 4)),
        ("v6e-1", None, ("v6e-1", "1x1", 1, 1)),
        ("v6e-8", None, ("v6e-8", "2x4", 1, 8)),
        ("v2-8", None, ("v2-8", "2x2", 1, 8)),
        ("v3-32", None, ("v3-32", "4x4", 4, 8)),
        ("v4-8", None, ("v4-8", "2x2x1", 1, 4)),
        ("v5p-32", None, ("v5p-32", "2x2x4", 4, 4)),
        ("v5p-512", None, ("v5p-512", "4x8x8", 64, 4)),
        ("v5p", "4x4x28", ("v5p-896", "4x4x28", 112, 4)),
        ("v7x-16", None, ("tpu7x-16", "2x2x2", 2, 8)),
    ],
)
def test_types(text, topology, expected):
    kind = parse_type(text, topology)
    assert (kind.name, kind.topology_name, kind.hosts, kind.devices_per_host) == expected


@pytest.mark.parametrize(
    ("text", "topology", "message"),
    [
        ("v6e-12", None, "no v6e-12. The nearest sizes are v6e-4, v6e-8, v6e-16"),
        ("v6e", None, "no size"),
        ("v6e-16", "4x8", "is a v6e-32, not a v6e-16"),
        ("v4", "4x4", "no topology '4x4'"),
    ],
)
def test_impossible_types(text, topology, message):
    with pytest.raises(tpunb.ConnectError, match=message):
        parse_type(text, topology)


@pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="libtpu is for Linux x86-64 only")
def test_simulated_coordinates_are_libtpus():
    megacore = {"chip_config_name": "megacore"}
    types = {
        "v6e-16": ("v6e:4x4", {}),
        "v6e-8": ("v6e:2x4", {"chips_per_host_bounds": (2, 4, 1)}),
        "v5e-128": ("v5e:8x16", {}),
        "v3-32": ("v3:4x4", {}),
        "v4-64": ("v4:2x4x4", megacore),
        "v5p-256": ("v5:4x4x8", megacore),
        "tpu7x-32": ("tpu7x:2x2x4", {}),
    }
    for name, expected in zip(types, libtpu_devices(list(types.values()))):
        assert [[d.host, list(d.coords), d.core] for d in slice_info(name).devices] == expected, name


def test_wraparound_shortens_distances():
    assert distance(parse_type("v6e-128"), (0, 0, 0), (7, 15, 0)) == 7 + 1
    assert distance(parse_type("v5p-128"), (0, 0, 0), (3, 3, 2)) == 1 + 1 + 2
    assert distance(parse_type("v5p-64"), (0, 0, 0), (1, 3, 3)) == 7


@given(st.sets(st.integers(0, 99), min_size=1))
def test_host_lists_round_trip(hosts):
    assert parse_hosts(format_ranges(hosts), 100) == tuple(sorted(hosts))


@given(st.text("0123456789-,x .ev6pmsGiB²", max_size=12))
def test_parsers_accept_or_explain(text):
    for parse in (lambda: parse_hosts(text, 4), lambda: parse_type(text), lambda: parse_type("v4", text)):
        with contextlib.suppress(tpunb.TpunbError):
            assert parse()
    with contextlib.suppress(tpunb.TpunbError):
        assert parse_duration(text) > 0


def test_units():
    assert [parse_duration(text) for text in ("90", "1.5m", "2h")] == [90, 90, 7200]
    assert [parse_bytes(text) for text in ("500MB", "8GiB", 12)] == [5 * 10**8, 2**33, 12]
    assert [format_bytes(n) for n in (0, 1536, 1000 * 2**20, None)] == ["0 B", "1.5 KiB", "1000 MiB", "unknown"]


def test_without_cell_ids_an_edit_is_told_from_a_sequel():
    cells = []
    for code in ["import os\nn = 1", "n = n + 1", "def f(): return 1", "import os\nn = 5", "def f(): return 2"]:
        cells = remember(cells, SetupCell(code))
    assert [cell.code for cell in cells] == ["import os\nn = 5", "n = n + 1", "def f(): return 2"]


@given(st.lists(st.binary(max_size=30), max_size=20), st.integers(0, 300))
def test_the_log_keeps_its_end(writes, start):
    log, everything = Logbook(kept=50), b"".join(writes)
    for data in writes:
        log.write(data)
    offset, data = log.read(start, 1000)
    assert data == everything[offset:] and offset <= max(start, len(everything) - 50)


def test_a_cell_with_several_setup_calls_keeps_them_all_and_no_import_is_lost():
    cells = []
    for call in [("a", "1", 0), ("b", "1", 1), ("c", "1", 2), ("z", "2", 0), ("A", "1", 0), ("B", "1", 1)]:
        cells = remember(cells, SetupCell(*call[:2], part=call[2]))
    assert [cell.code for cell in cells] == ["A", "B", "z"]
    assert len(remember([SetupCell("import os\nn = 1")], SetupCell("n = 2"))) == 2


def test_a_full_disk_does_not_break_the_log(monkeypatch):
    with open("/dev/full", "wb", buffering=0) as full:
        monkeypatch.setattr("tempfile.TemporaryFile", lambda **_: full)
        (log := Logbook()).write(b"lost")
    assert log.end == 0
