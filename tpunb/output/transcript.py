"""One host's output for one request, turned from raw text into a bounded series of records."""

from __future__ import annotations

import re
from collections import deque

from tpunb.output.records import Clear, Display, Output, Text, Unfinished

LINE_CHARS = 10_000
MAX_DISPLAYS = 500
LIVE_TAIL_LINES = 10
_HELD_ROWS = 8
_CHARS_PER_LINE = 200  # turns a budget in lines into one in characters
_GLUE = "\ud800"  # a newline that doesn't end an entry; decoding never yields this character
_GAP_NOTE = "lines left out; %tpu_logs has them …"
_CONTROL = re.compile(r"(\r|\n|\x1b\[A)")


def _clip(line: str) -> str:
    if len(line) > LINE_CHARS:
        line = line[:LINE_CHARS] + " … (line cut; %tpu_logs has it all)"
    return line.replace(_GLUE, "\n")


def after_last_gap(lines: list[str]) -> list[str]:
    """The lines that follow the last place where a transcript left some out."""
    gaps = [position for position, line in enumerate(lines) if line.endswith(_GAP_NOTE)]
    return lines[gaps[-1] + 1 :] if gaps else lines


class _Screen:
    """The rows of a stream that a carriage return or a cursor movement could still rewrite."""

    def __init__(self) -> None:
        self.rows = [""]
        self._cursor = 0
        self._returned = False
        self._is_redrawn = False  # the latest text followed a carriage return, as a bar's does

    def write(self, text: str) -> list[str]:
        is_plain = not (self._returned or self._is_redrawn or "\r" in text or "\x1b[A" in text)
        if is_plain and len(self.rows) == 1:
            *finished, rest = (self.rows[0] + text).split("\n")
            self.rows[0] = rest[: LINE_CHARS + 1]
            return finished
        finished = []
        for token in filter(None, _CONTROL.split(text)):
            if token == "\r":
                self._returned = True
            elif token == "\x1b[A":
                self._cursor = max(0, self._cursor - 1)
            elif token == "\n":
                self._cursor += 1
                self._returned = False
                if self._cursor == len(self.rows):
                    self.rows.append("")
                finished += self.release(keep=_HELD_ROWS)  # nested bars come back up to these rows
            elif self._returned:
                self.rows[self._cursor], self._returned, self._is_redrawn = token, False, True
            else:
                self._is_redrawn = False
                finished += self.release()
                self.rows[self._cursor] = (self.rows[self._cursor] + token)[: LINE_CHARS + 1]
        return finished

    def release(self, keep: int = 0) -> list[str]:
        """Finishes the rows above the cursor, but for the last `keep`."""
        count = max(0, self._cursor - keep)
        finished, self.rows = self.rows[:count], self.rows[count:]
        self._cursor -= count
        return finished


class Transcript:
    """Passes on the first `head` lines and the last fifth as many, and counts those between."""

    def __init__(self, head: int) -> None:
        self._head = head
        self._records: list[Output] = []
        self._shown: tuple[tuple[str, str], ...] = ()
        self._reset()

    def _reset(self) -> None:
        self._screens = {"stdout": _Screen(), "stderr": _Screen()}
        self._lines_left, self._chars_left = self._head, self._head * _CHARS_PER_LINE
        self._displays = 0
        self._tail: deque[tuple[str, str]] = deque(maxlen=max(LIVE_TAIL_LINES, self._head // 5))
        self._past_head = 0
        self._clear_pending = False

    @property
    def flooding(self) -> bool:
        return self._past_head > 0

    def write(self, stream: str, text: str, together: bool = False) -> None:
        """Takes text that the host has written. `together` says that its lines belong together, as a matrix's do."""
        self._begin_output(stream)
        if together and not self.flooding:
            text = text[:-1].replace("\n", _GLUE) + text[-1:]
        self._finish_lines(stream, self._screens[stream].write(text))

    def display(self, display: Display) -> None:
        if display.update:
            self._records = [
                record
                for record in self._records
                if not (isinstance(record, Display) and record.update) or record.display_id != display.display_id
            ]
            self._records.append(display)
            return
        self._begin_output(None)
        self._displays += 1
        if self._displays <= MAX_DISPLAYS:
            self._flush_tail(LIVE_TAIL_LINES)
            self._records.append(display)
        elif self._displays == MAX_DISPLAYS + 1:
            self._records.append(Text("stdout", (f"… displays after the first {MAX_DISPLAYS} are left out",)))

    def clear(self, wait: bool) -> None:
        if wait:
            self._clear_pending = True
        else:
            self._reset()
            self._records, self._shown = [Clear()], ()

    def _begin_output(self, stream: str | None) -> None:
        if self._clear_pending:
            self.clear(wait=False)
        for name, screen in self._screens.items():
            if name != stream and len(screen.rows) > 1:
                self._finish_lines(name, screen.release())

    def _finish_lines(self, stream: str, lines: list[str]) -> None:
        head = []
        for line in lines:
            if self._lines_left <= 0 or self._chars_left <= 0:
                break
            head.append(_clip(line))
            self._lines_left -= 1 + line.count(_GLUE)
            self._chars_left -= len(head[-1])
        if head:
            self._records.append(Text(stream, tuple(head)))
        if rest := lines[len(head) :]:
            self._past_head += len(rest)
            self._tail.extend((stream, _clip(line)) for line in rest[-(self._tail.maxlen or 0) :])

    def _tail_lines(self, limit: int) -> list[tuple[str, str]]:
        lines = list(self._tail)[-limit:]
        while len(lines) > 1 and sum(len(line) for _, line in lines) > limit * _CHARS_PER_LINE:
            lines = lines[(len(lines) + 3) // 4 :]
        if skipped := self._past_head - len(lines):
            lines.insert(0, ("stdout", f"… {skipped:,} {_GAP_NOTE}"))
        return lines

    def _flush_tail(self, limit: int) -> None:
        self._records += [Text(stream, (line,)) for stream, line in self._tail_lines(limit)]
        self._tail.clear()
        self._past_head = 0

    def drain(self, final: bool = False) -> list[Output]:
        """The records since the last call. `final` also finishes lines that lack a newline."""
        if final:
            for stream, screen in self._screens.items():
                self._finish_lines(stream, screen.release() + [row for row in screen.rows if row.strip()])
                screen.rows = [""]
            self._flush_tail(self._tail.maxlen or 0)
        rows = [(name, row) for name, screen in self._screens.items() for row in screen.rows if row.strip()]
        unfinished = (*self._tail_lines(LIVE_TAIL_LINES), *((name, _clip(row)) for name, row in rows))
        if unfinished != self._shown:
            self._shown = unfinished
            self._records.append(Unfinished(unfinished))
        records, self._records = self._records, []
        return records
