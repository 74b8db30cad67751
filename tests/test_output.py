"""From a worker's pipe to merged lines, without a cluster."""

import io
import os
import random

from hypothesis import given
from hypothesis import strategies as st
from tqdm import tqdm

from tpunb.analysis.chatter import ChatterFilter
from tpunb.analysis.merge import line_item, merge
from tpunb.analysis.transcript import Transcript
from tpunb.host import pipe
from tpunb.records.output import Text


def merged(*outputs):
    items = {rank: [line_item("stdout", line) for line in lines] for rank, lines in enumerate(outputs)}
    return [(ranks, item.text) for ranks, item in merge(items)]


def lines_of(transcript):
    return [line for record in transcript.drain(final=True) if isinstance(record, Text) for line in record.lines]


@given(st.lists(st.lists(st.sampled_from("abcde"), max_size=60), min_size=1, max_size=5))
def test_merging_loses_and_reorders_nothing(outputs):
    result = merged(*outputs)
    for rank, lines in enumerate(outputs):
        assert [text for ranks, text in result if rank in ranks] == lines


@given(st.lists(st.sets(st.integers(0, 4), min_size=1), max_size=100))
def test_what_several_hosts_print_appears_once(printers):
    outputs = [[str(line) for line, ranks in enumerate(printers) if rank in ranks] for rank in range(5)]
    assert sorted(merged(*outputs), key=lambda pair: int(pair[1])) == [
        (sorted(r), str(n)) for n, r in enumerate(printers)
    ]


def test_lines_that_differ_stay_together_in_host_order():
    assert [text for _, text in merged(["x", "a0", "b0", "y"], ["x", "a1", "b1", "y"])] == [
        "x",
        "a0",
        "b0",
        "a1",
        "b1",
        "y",
    ]


@given(st.lists(st.text("ab \t", max_size=5), max_size=80), st.randoms())
def test_a_transcript_does_not_depend_on_how_the_text_arrives(lines, rng):
    text, transcript = "".join(line + rng.choice(["\n", "\r\n"]) for line in lines), Transcript(head=20)
    while text:
        cut = rng.randint(1, 30)
        transcript.write("stdout", text[:cut])
        text = text[cut:]
    notice = [f"… {len(lines) - 30} lines left out; %tpu_logs has them …"]
    assert lines_of(transcript) == (lines if len(lines) <= 30 else lines[:20] + notice + lines[-10:])


def test_nested_bars_leave_one_line():
    file, transcript = io.StringIO(), Transcript(head=100)
    for _ in tqdm(range(3), "outer", file=file, mininterval=0):
        for _ in tqdm(range(3), "inner", file=file, mininterval=0, leave=False):
            pass
    transcript.write("stderr", file.getvalue())
    (bar,) = lines_of(transcript)
    assert bar.startswith("outer: 100%")


def test_gloo_chatter_is_removed_however_its_threads_interleave():
    rng = random.Random(0)
    for _ in range(100):
        message = [
            "[Gloo] Rank ",
            "12",
            " is connected to ",
            "3",
            " peer ranks. ",
            "Expected number of connected peer ranks is : ",
            "3",
            "\n",
        ]
        threads, chatter = [list(message) for _ in range(4)], ChatterFilter()
        kept = chatter.strip("7\n")
        while threads := [thread for thread in threads if thread]:
            kept += chatter.strip(rng.choice(threads).pop(0))
        assert kept + chatter.strip("42\n") == "7\n42\n"


@given(st.lists(st.tuples(st.booleans(), st.binary(max_size=9000)), max_size=6), st.integers(1, 5000))
def test_the_pipe_keeps_messages_and_native_bytes_in_order(writes, chunk):
    mark = pipe.new_mark()
    writer = pipe.PipeWriter(mark)
    os.close(writer._fd)
    read_end, writer._fd = os.pipe()
    for is_message, data in writes:
        writer.send(data) if is_message else os.write(writer._fd, data)
    writer.send(b"end")
    os.close(writer._fd)
    reader, got = pipe.PipeReader(mark), b""
    with open(read_end, "rb") as file:
        while data := file.read(chunk):
            got += b"".join(b"<" + part[0] + b">" if kind == pipe.MESSAGE else part for kind, part in reader.feed(data))
    assert got == b"".join(b"<" + data + b">" if is_message else data for is_message, data in writes) + b"<end>"


def test_only_clocks_and_native_chatter_are_ignored():
    assert merged(["ids [0, 1]"], ["ids [2, 3]"]) == [([0], "ids [0, 1]"), ([1], "ids [2, 3]")]
    bars = [[tqdm.format_meter(5, 9, seconds, unit=" rows")] for seconds in (0.1, 4000)]
    assert [ranks for ranks, _ in merged(*bars)] == [[0, 1]]
    python, native = (f"I1225 08:00:00.1 77 train.{kind}:3] hello\n" for kind in ("py", "cc"))
    assert ChatterFilter().strip(python + native) == python
