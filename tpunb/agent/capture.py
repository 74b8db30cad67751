"""The agent's reading of a worker's output: logged whole, and sent on by request in bounded batches."""

from __future__ import annotations

import asyncio
import codecs
import os
from collections.abc import Callable
from typing import Any

from tpunb.agent.log_buffer import LogBuffer
from tpunb.output.native_log_filter import NativeLogFilter
from tpunb.output.records import Display
from tpunb.output.transcript import Transcript
from tpunb.protocol import pipe
from tpunb.protocol.requests import Reply

BATCH_SECONDS = 0.015
FLOOD_BATCH_SECONDS = 0.25
_NATIVE_STDERR = -1
_STREAMS = {
    pipe.NATIVE: "stdout",
    pipe.STDOUT: "stdout",
    pipe.STDOUT_BLOCK: "stdout",
    pipe.STDERR: "stderr",
    pipe.STDERR_BLOCK: "stderr",
    _NATIVE_STDERR: "stderr",
}


class Capture:
    def __init__(self, log: LogBuffer, head_lines: int, notify: Callable[..., None]) -> None:
        self.mark = pipe.new_mark()
        self._log, self._head_lines, self._notify = log, head_lines, notify
        self._reader = pipe.PipeReader(self.mark)
        self._decoders = {kind: codecs.getincrementaldecoder("utf-8")("replace") for kind in _STREAMS}
        self._filters = {pipe.NATIVE: NativeLogFilter(), _NATIVE_STDERR: NativeLogFilter()}
        self._open: list[tuple[str, Transcript]] = []  # a request may run between another's steps
        self._between: Transcript | None = None  # what threads print between cells goes to the next
        self._timer: asyncio.TimerHandle | None = None
        self._loop = asyncio.get_running_loop()
        (self._out, self.stdout), (self._err, self.stderr) = os.pipe(), os.pipe()
        for fd, read in ((self._out, self._read_stdout), (self._err, self._read_stderr)):
            os.set_blocking(fd, False)
            self._loop.add_reader(fd, read)

    def close(self, crash: str = "") -> None:
        """Sends on whatever the worker wrote before it ended, and logs where it crashed."""
        for _ in range(16):  # bounded, as a process that it left behind may keep writing
            if not self._read_stdout() | self._read_stderr():
                break
        self._log.write(crash.encode())
        for request_id, transcript in self._open:
            self._notify("output", request_id, transcript.drain(final=True))
        self._open.clear()
        for fd in (self._out, self._err):
            self._loop.remove_reader(fd)
        for fd in (self._out, self._err, self.stdout, self.stderr):
            os.close(fd)

    def _read_stdout(self) -> bool:
        data = _read(self._out)
        for kind, payload in self._reader.feed(data):
            if kind == pipe.MESSAGE:
                getattr(self, "_on_" + payload[0])(*payload[1:])
            else:
                self._write(kind, payload)
        return bool(data)

    def _read_stderr(self) -> bool:
        if data := _read(self._err):
            self._write(_NATIVE_STDERR, data)
        return bool(data)

    def _write(self, kind: int, data: bytes) -> None:
        self._log.write(data)
        text = self._decoders[kind].decode(data)
        if kind in self._filters:
            text = self._filters[kind].strip(text)
        if text and (transcript := self._transcript()):
            transcript.write(_STREAMS[kind], text, kind in (pipe.STDOUT_BLOCK, pipe.STDERR_BLOCK))

    def _transcript(self) -> Transcript | None:
        if not self._open:
            return self._between
        transcript = self._open[-1][1]
        if self._timer is None:
            delay = FLOOD_BATCH_SECONDS if transcript.flooding else BATCH_SECONDS
            self._timer = self._loop.call_later(delay, self._flush)
        return transcript

    def _flush(self) -> None:
        self._timer = None
        for request_id, transcript in self._open:
            if records := transcript.drain():
                self._notify("output", request_id, records)

    def _on_ready(self) -> None:
        self._read_stderr()
        self._between = Transcript(self._head_lines)

    def _on_begin(self, request_id: str, shows_output: bool) -> None:
        transcript = Transcript(self._head_lines)
        if shows_output and self._between and not self._open:
            transcript, self._between = self._between, transcript
        self._open.append((request_id, transcript))
        self._transcript()

    def _on_display(self, display: Display) -> None:
        if transcript := self._transcript():
            transcript.display(display)

    def _on_clear(self, wait: bool) -> None:
        if transcript := self._transcript():
            transcript.clear(wait)

    def _on_done(self, reply: Reply) -> None:
        self._read_stderr()
        request_id, transcript = self._open.pop()
        if self._timer and not self._open:
            self._timer.cancel()
            self._timer = None
        self._notify("done", request_id, transcript.drain(final=True), reply)

    def _on_forward(self, *message: Any) -> None:
        self._notify(*message)


def _read(fd: int) -> bytes:
    try:
        return os.read(fd, 65536)
    except BlockingIOError:
        return b""
