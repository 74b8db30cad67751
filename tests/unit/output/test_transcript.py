"""From one host's raw text to lines."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tqdm import tqdm

from tpunb.output.records import Text
from tpunb.output.transcript import Transcript


def lines_of(transcript):
    return [line for record in transcript.drain(final=True) if isinstance(record, Text) for line in record.lines]


@given(st.lists(st.text("ab \t", max_size=5), max_size=80), st.randoms())
def test_a_transcript_does_not_depend_on_how_the_text_arrives(lines, rng):
    text, transcript = "".join(line + rng.choice(["\n", "\r\n"]) for line in lines), Transcript(head=20)
    while text:
        cut = rng.randint(1, 30)
        transcript.write("stdout", text[:cut])
        text = text[cut:]
    notice = [f"… {len(lines) - 30} lines left out; %tpu_logs has them …"]
    assert lines_of(transcript) == (lines if len(lines) <= 30 else lines[:20] + notice + lines[-10:])


@pytest.mark.parametrize("arrives_at_once", [True, False])
def test_nested_bars_leave_one_line(arrives_at_once):
    writes, transcript = [], Transcript(head=100)
    file = SimpleNamespace(write=writes.append, flush=lambda: None)
    for _ in tqdm(range(3), "outer", file=file, mininterval=0):
        for _ in tqdm(range(3), "inner", file=file, mininterval=0, leave=False):
            pass
    for text in ["".join(writes)] if arrives_at_once else writes:
        transcript.write("stderr", text)
    (bar,) = lines_of(transcript)
    assert bar.startswith("outer: 100%")
