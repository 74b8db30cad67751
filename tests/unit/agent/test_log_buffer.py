"""A host's log of all that it printed."""

from hypothesis import given
from hypothesis import strategies as st

from tpunb.agent.log_buffer import LogBuffer


@given(st.lists(st.binary(max_size=30), max_size=20), st.integers(0, 300))
def test_the_log_keeps_its_end(writes, start):
    log, everything = LogBuffer(kept=50), b"".join(writes)
    for data in writes:
        log.write(data)
    offset, data = log.read(start, 1000)
    assert data == everything[offset:] and offset <= max(start, len(everything) - 50)


def test_a_full_disk_does_not_break_the_log(monkeypatch):
    with open("/dev/full", "wb", buffering=0) as full:
        monkeypatch.setattr("tempfile.TemporaryFile", lambda **_: full)
        (log := LogBuffer()).write(b"lost")
    assert log.end == 0
