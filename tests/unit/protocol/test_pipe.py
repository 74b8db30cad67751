"""A worker's pipe to its agent."""

import os
import pickle

from hypothesis import given
from hypothesis import strategies as st

from tpunb.protocol import pipe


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
            got += b"".join(
                b"<" + pickle.loads(part) + b">" if kind == pipe.MESSAGE else part for kind, part in reader.feed(data)
            )
    assert got == b"".join(b"<" + data + b">" if is_message else data for is_message, data in writes) + b"<end>"
