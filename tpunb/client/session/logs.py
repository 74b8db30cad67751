"""Reads a host's log, a chunk at a time."""

from __future__ import annotations

from collections import deque

from tpunb.client.session.session import Session
from tpunb.model.errors import TpunbError

_CHUNK = 4 * 2**20


def read_logs(session: Session, rank: int, tail: int | None, grep: str | None) -> str:
    if tail is not None and tail < 1:
        raise TpunbError(f"Can't show the last {tail} lines. Give a positive number.")
    lines: deque[bytes] = deque(maxlen=tail)
    # A short tail is almost always within the last chunk.
    for offset in (-_CHUNK, 0) if tail and grep is None else (0,):
        lines.clear()
        rest, count = b"", 0
        while True:
            offset, data = session.remote.call("ask", rank, 10, "log", offset, _CHUNK)
            *whole, rest = (rest + data).split(b"\n")
            count += len(whole)
            lines.extend(whole if grep is None else (line for line in whole if grep.encode() in line))
            offset += len(data)
            if len(data) < _CHUNK:
                break
        if rest and (grep or "").encode() in rest:
            lines.append(rest)
        if offset < _CHUNK or count > (tail or 0):
            break
    return b"".join(line + b"\n" for line in lines).decode(errors="replace")
