"""The agent's reading of a worker's output: logged whole, and sent on by request in bounded batches."""

from __future__ import annotations

import asyncio
import codecs
import os
import pickle
from collections.abc import Callable

from tpunb.agent.log_buffer import LogBuffer
from tpunb.output.native_log_filter import NativeLogFilter
from tpunb.output.records import Clear, Display, Held, Output, Question
from tpunb.output.transcript import Transcript
from tpunb.process import log
from tpunb.protocol import pipe
from tpunb.protocol.hosts import RequestDone, RequestOutput
from tpunb.protocol.topics import Publication
from tpunb.transport.messages import dispatch, handles

BATCH_SECONDS = 0.015
FLOOD_BATCH_SECONDS = 0.25
_LAST_OUTPUT_BYTES = 32_000
_ECHO_BYTES = 1_000_000  # in a second; more would keep other messages to the worker waiting
_FOLLOWED_A_PEER = b"JAX distributed service detected fatal errors"
_STREAMS = {
    pipe.NATIVE: "stdout",
    pipe.STDOUT: "stdout",
    pipe.STDOUT_BLOCK: "stdout",
    pipe.STDERR: "stderr",
    pipe.STDERR_BLOCK: "stderr",
    pipe.NATIVE_STDERR: "stderr",
}


class Capture:
    """Reads one worker's pipes. `send` takes messages for the controller."""

    def __init__(self, kept: LogBuffer, head_lines: int, send: Callable[[object], None]) -> None:
        self.mark = pipe.new_mark()
        self._kept, self._head_lines, self._send = kept, head_lines, send
        self._reader = pipe.PipeReader(self.mark)
        self._decoders = {kind: codecs.getincrementaldecoder("utf-8")("replace") for kind in _STREAMS}
        self._filters = {pipe.NATIVE: NativeLogFilter(), pipe.NATIVE_STDERR: NativeLogFilter()}
        self._open: list[tuple[str, Transcript]] = []  # a request may run between another's steps
        self._between: Transcript | None = None  # what threads print between cells goes to the next
        self._tails = [bytearray()]  # the end of the output since the last request, and that of each open one
        self.has_followed_a_peer = False  # a request may still end between the worker's saying so and its exit
        self.to_worker: Callable[[object], None] = lambda _: None
        self._echoed_depth: int | None = None  # how many requests are open while the one that wants an echo runs
        self._echo_second, self._echoed_bytes = 0, 0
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
        self._keep(crash.encode())
        for request_id, transcript in self._open:
            self._send(RequestOutput(request_id, transcript.drain(final=True)))
        self._open.clear()
        for fd in (self._out, self._err):
            self._loop.remove_reader(fd)
        for fd in (self._out, self._err, self.stdout, self.stderr):
            os.close(fd)

    def last_output(self) -> str:
        """The end of what the worker has printed in the requests that are running, or else since the last one."""
        return b"".join(self._tails[1:] or self._tails).decode(errors="replace")

    def _keep(self, data: bytes | bytearray) -> None:
        self._kept.write(data)
        self._tails[-1] += data
        del self._tails[-1][:-_LAST_OUTPUT_BYTES]

    def _read_stdout(self) -> bool:
        data, forked = _read(self._out), bytearray()
        for kind, payload in self._reader.feed(data):
            if kind == pipe.MESSAGE:
                self._echo(pipe.FORKED, forked)  # before a message that may end the echo
                forked.clear()
                try:
                    dispatch(self, pickle.loads(payload))
                except Exception:
                    log.logger.exception("Can't handle a message of the worker's.")
            elif kind == pipe.FORKED:
                forked += payload
            else:
                self._write(kind, payload)
        self._echo(pipe.FORKED, forked)
        return bool(data)

    def _read_stderr(self) -> bool:
        if data := _read(self._err):
            self.has_followed_a_peer |= _FOLLOWED_A_PEER in self._tails[-1][-len(_FOLLOWED_A_PEER) :] + data
            self._write(pipe.NATIVE_STDERR, data)
        return bool(data)

    def _write(self, kind: int, data: bytes | bytearray) -> None:
        self._keep(data)
        text = self._decoders[kind].decode(data)
        if kind in self._filters:
            text = self._filters[kind].strip(text)
            self._echo(kind, text.encode())  # without the start-up messages, whose numbers are no metrics
        if text and (transcript := self._transcript()):
            transcript.write(_STREAMS[kind], text, kind in (pipe.STDOUT_BLOCK, pipe.STDERR_BLOCK))

    def _echo(self, kind: int, data: bytes | bytearray) -> None:
        if not data or len(self._open) != self._echoed_depth:
            return
        if (second := int(self._loop.time())) != self._echo_second:
            self._echo_second, self._echoed_bytes = second, 0
        self._echoed_bytes += len(data)
        self.to_worker(pipe.Echo(kind, bytes(data) if self._echoed_bytes <= _ECHO_BYTES else pipe.GAP))

    def _transcript(self) -> Transcript | None:
        """Where output goes now. If that is a request, this also sees to it that the output is sent soon."""
        if not self._open:
            return self._between
        _, transcript = self._open[-1]
        if self._timer is None:
            delay = FLOOD_BATCH_SECONDS if transcript.flooding else BATCH_SECONDS
            self._timer = self._loop.call_later(delay, self._flush)
        return transcript

    def _flush(self) -> None:
        self._timer = None
        for request_id, transcript in self._open:
            if records := transcript.drain():
                self._send(RequestOutput(request_id, records))

    @handles(pipe.Ready)
    def _on_ready(self, _: pipe.Ready) -> None:
        self._read_stderr()
        self._between = Transcript(self._head_lines)

    @handles(pipe.Began)
    def _on_began(self, message: pipe.Began) -> None:
        transcript = Transcript(self._head_lines)
        if message.shows_earlier_output and self._between and not self._open:
            transcript, self._between = self._between, transcript
        self._open.append((message.request_id, transcript))
        self._tails[0].clear()
        self._tails.append(bytearray())
        self._transcript()

    @handles(pipe.WantEcho)
    def _on_want_echo(self, message: pipe.WantEcho) -> None:
        self._read_stderr()
        self._echoed_depth = len(self._open) if message.is_wanted else None
        if not message.is_wanted:
            self.to_worker(pipe.Echo())

    @handles(Display)
    def _on_display(self, display: Display) -> None:
        if transcript := self._transcript():
            transcript.display(display)

    @handles(Clear)
    def _on_clear(self, clear: Clear) -> None:
        if transcript := self._transcript():
            transcript.clear(clear.wait)

    @handles(Question)
    def _on_question(self, question: Question) -> None:
        self._send_at_once(question)

    @handles(Held)
    def _on_held(self, held: Held) -> None:
        self._send_at_once(held)

    def _send_at_once(self, record: Output) -> None:
        request_id, transcript = self._open[-1]
        self._send(RequestOutput(request_id, [*transcript.drain(), record]))

    @handles(pipe.Ended)
    def _on_ended(self, message: pipe.Ended) -> None:
        self._read_stderr()
        request_id, transcript = self._open.pop()
        self._tails.pop()
        if self._timer and not self._open:
            self._timer.cancel()
            self._timer = None
        self._send(RequestDone(request_id, transcript.drain(final=True), message.reply))

    @handles(Publication)
    def _on_publication(self, publication: Publication) -> None:
        self._send(publication)

    @handles(pipe.Logged)
    def _on_logged(self, message: pipe.Logged) -> None:
        log.keep(message.record)


def _read(fd: int) -> bytes:
    try:
        return os.read(fd, 65536)
    except BlockingIOError:
        return b""
