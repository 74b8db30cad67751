"""Reads logs: what the hosts have printed, and what tpunb has noted for itself."""

from __future__ import annotations

from collections.abc import Iterable

from tpunb.client.session.session import Session
from tpunb.model.errors import TpunbError
from tpunb.process import log
from tpunb.protocol.hosts import ReadHostLog, ReadLog, ReadLogTail
from tpunb.protocol.notebook import AskAgent, ReadControllerLog
from tpunb.transport.messages import Call
from tpunb.views.logs import InternalLogsView

_CHUNK_BYTES = 4 * 2**20
_INTERNAL_SECONDS = 3.0


def _check_tail(tail: int | None) -> None:
    if tail is not None and tail < 1:
        raise TpunbError(f"Can't show the last {tail} lines. Give a positive number.")


def read_output(session: Session, rank: int, tail: int | None, grep: str | None) -> str:
    """What one rank has printed; or only the lines that contain `grep`, and of those the last `tail`."""
    _check_tail(tail)
    text = (grep or "").encode()
    if tail is not None:
        return session.remote.call(AskAgent(rank, ReadLogTail(tail, text))).decode(errors="replace")
    kept: list[bytes] = []
    unfinished: list[bytes] = []  # the parts of a line that spans chunks
    offset = 0
    while True:
        part = session.remote.call(AskAgent(rank, ReadLog(offset, _CHUNK_BYTES)))
        *finished, rest = part.data.split(b"\n")
        if finished:
            finished[0], unfinished = b"".join([*unfinished, finished[0]]), []
        kept += [line for line in finished if text in line]
        unfinished.append(rest)
        offset = part.end
        if len(part.data) < _CHUNK_BYTES:
            break
    last = b"".join(unfinished)
    if last and text in last:
        kept.append(last)
    return b"".join(line + b"\n" for line in kept).decode(errors="replace")


def read_internal(
    session: Session | None, ranks: Iterable[int], tail: int | None, grep: str | None
) -> InternalLogsView:
    """tpunb's own logs: the notebook's, and with a session the controller's and those of these ranks' hosts."""
    _check_tail(tail)
    logs = {"notebook": log.recent()}
    if session:
        calls: dict[str, Call[str]] = {"controller": ReadControllerLog()}
        for rank in ranks:  # the ranks of one host share a log
            calls.setdefault(f"host {session.info.hosts[rank].host}", AskAgent(rank, ReadHostLog(), _INTERNAL_SECONDS))
        for name, call in calls.items():
            try:
                logs[name] = session.remote.call(call, patience=_INTERNAL_SECONDS + 1)
            except TpunbError as error:  # this is just when the other logs are wanted
                logs[name] = f"This log is out of reach. {error}\n"
                if name == "controller":
                    break
    return InternalLogsView({name: _select_lines(text, tail, grep) for name, text in logs.items()})


def _select_lines(text: str, tail: int | None, grep: str | None) -> str:
    lines = [line for line in text.splitlines(keepends=True) if (grep or "") in line]
    return "".join(lines[-tail:] if tail else lines)
