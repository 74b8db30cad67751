"""Selections of hosts, and other short texts that users type."""

import contextlib

from hypothesis import given
from hypothesis import strategies as st

import tpunb
from tpunb.model.generations import parse_type
from tpunb.model.hosts import format_ranges, parse_hosts
from tpunb.model.units import parse_duration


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
