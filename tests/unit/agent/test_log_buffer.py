"""A host's log of all that it printed."""

import tracemalloc
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from tpunb.agent import log_buffer
from tpunb.agent.log_buffer import LogBuffer


@given(st.lists(st.binary(max_size=30), max_size=20), st.integers(0, 300))
def test_the_log_keeps_its_end(writes, start):
    log, everything = LogBuffer(kept=50), b"".join(writes)
    for data in writes:
        log.write(data)
    part = log.read(start, 1000)
    offset = part.end - len(part.data)
    assert part.data == everything[offset:] and offset <= max(start, len(everything) - 50)


def test_a_full_disk_does_not_break_the_log(monkeypatch):
    with open("/dev/full", "wb", buffering=0) as full:
        monkeypatch.setattr("tempfile.TemporaryFile", lambda **_: full)
        (log := LogBuffer()).write(b"lost")
    assert log.end == 0


@given(
    st.lists(st.sampled_from([b"a", b"b", b"ab" * 4, b"\n"]), max_size=40),
    st.integers(1, 5),
    st.sampled_from([b"", b"b", b"bba"]),
)
def test_a_tail_has_the_last_matching_lines_cut_to_length(writes, count, text):
    log = LogBuffer()
    for data in writes:
        log.write(data)
    with mock.patch.multiple(log_buffer, _CHUNK_BYTES=3, TAIL_LINE_BYTES=6, _CUT=b"..."):
        found = log.tail(count, text)
    lines = [line for line in b"".join(writes).splitlines() if text in line][-count:]
    assert found.splitlines() == [line if len(line) <= 6 else line[:6] + b"..." for line in lines]


def test_a_tail_after_a_huge_line_takes_little_memory():
    log = LogBuffer()
    for data in (*[b"x" * 2**20] * 50, b"\nlast\n"):
        log.write(data)
    tracemalloc.start()
    first, second = log.tail(2).splitlines()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert first.startswith(b"xxx") and b"line cut" in first and second == b"last" and peak < 8 * 2**20
