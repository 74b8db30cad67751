"""The process that runs user code. Its main thread serves an ordered inbox of requests."""

from __future__ import annotations

import ctypes
import dataclasses
import faulthandler
import json
import os
import pickle
import queue
import signal
import socket
import sys
import threading
import zlib
from pathlib import Path
from typing import Any

from tpunb.backends import load_backend
from tpunb.backends.protocol import Joined
from tpunb.cluster.doctor import checks
from tpunb.guard.guard import Guard
from tpunb.guard.request_state import RequestState
from tpunb.model.hosts import Address, Device, Naming, ProcessConfig, SliceInfo
from tpunb.model.stacks import Stack
from tpunb.ops import programs
from tpunb.ops.cells import OPERATIONS, REPORT_DEAD_THREADS, SHOW_OUTPUT
from tpunb.process import frames
from tpunb.protocol.pipe import PipeWriter
from tpunb.protocol.requests import Reply, Request
from tpunb.runtime import context
from tpunb.runtime.dead_threads import DeadThreads
from tpunb.runtime.failures import Failures
from tpunb.runtime.reloader import Reloader
from tpunb.runtime.shell import create_shell
from tpunb.transport.blobs import Depot
from tpunb.transport.link import Link
from tpunb.transport.peer import portable
from tpunb.transport.serialization import share_classes

_PR_SET_PDEATHSIG = 1


class Worker(context.Runtime):
    depot: Depot
    info: SliceInfo
    devices: dict[int, Device]

    def __init__(self, settings: dict[str, Any]) -> None:
        self.pipe = PipeWriter(bytes.fromhex(settings["mark"]))
        self.pipe.capture_streams()
        self.dead_threads = DeadThreads()
        self.shell = create_shell(self.pipe.send)
        self.debugger: Any = None
        self.synced = Reloader(Path(settings["directory"]))
        self._settings = settings
        self._agent = Link(socket.socket(fileno=settings["link"]))
        self._agent.sock.set_inheritable(False)
        self._sending = threading.Lock()
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._activations: dict[str, RequestState] = {}

    @property
    def is_between_steps(self) -> bool:
        return self.recorder is not None

    def share_classes(self, activation: RequestState) -> None:
        share_classes(self.shell.user_ns, activation.request.id, activation.classes)

    def run(self) -> None:
        threading.Thread(target=self._listen, name="tpunb-inbox", daemon=True).start()
        for _ in ("greet", "join", "adopt"):  # the framework starts on the main thread
            self._answer(*self._inbox.get())
        self.pipe.send("ready")
        while True:
            self.serve()

    def serve(self) -> None:
        """Runs the inbox's next request. `steps()` also calls this, between two steps."""
        activation: RequestState = self._inbox.get()
        request, interrupts = activation.request, self.guard.interrupts
        if outer := interrupts.activation:
            self.share_classes(outer)
        self.pipe.send("begin", request.id, request.op in SHOW_OUTPUT)
        interrupts.switch(activation)
        try:
            try:
                activation.interruptible = True
                try:
                    reply = Reply(OPERATIONS[request.op](self, request, **request.args))
                finally:
                    activation.finish()
            finally:
                activation.interruptible = False
                self.share_classes(activation)
        except BaseException as error:
            reply = Reply(failure=self.failures.describe(error, activation))
        del self._activations[request.id]
        if os.getpid() != self._pid:
            os._exit(0)  # a child that user code forked has come to the end of the cell
        if request.op in REPORT_DEAD_THREADS and (deaths := self.dead_threads.take()):
            reply = dataclasses.replace(reply, dead_threads=deaths)
        self.pipe.send("done", reply)
        interrupts.switch(outer)

    def _listen(self) -> None:
        try:
            while True:
                token, method, args = self._agent.receive()
                if token is None:
                    getattr(self, "on_" + method)(*args)
                elif method in ("greet", "join", "adopt"):
                    self._inbox.put((token, method, args))
                else:
                    threading.Thread(target=self._answer, args=(token, method, args), name="tpunb-side").start()
        except ConnectionError:
            os.killpg(0, signal.SIGKILL)  # the agent is gone, so nobody else would end this group

    def _answer(self, token: int, method: str, args: tuple) -> None:
        try:
            message = token, "return", getattr(self, "on_" + method)(*args)
        except Exception as error:
            message = token, "raise", portable(error)
        with self._sending:
            self._agent.send(message)

    def on_greet(self) -> dict[str, Any]:
        self._pid = os.getpid()
        self.backend = load_backend(self._settings["backend"])
        ip = self._settings["ip"]
        with socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET) as probe:
            probe.bind((ip, 0))
            port = probe.getsockname()[1]
        process_id = os.environ.get("TPUNB_PROCESS_ID")
        return {
            "pid": self._pid,
            "facts": checks.facts(self._settings["backend"]),
            "port": port,
            "process_id": process_id,
        }

    def on_join(self, seat: ProcessConfig, secret: bytes) -> tuple[Joined, int]:
        self.depot = Depot(seat.ip, secret)
        joined = self.backend.join(seat)
        self.rank = joined.rank
        return joined, self.depot.port

    def on_adopt(self, packed_info: bytes, controller: Address, secret: bytes) -> str | None:
        """Takes up its place in the slice. Returns a warning if the guard is weaker than it should be."""
        info = pickle.loads(zlib.decompress(packed_info))
        self.info, Naming.rank = info, info.rank_noun
        self.devices = {device.id: device for device in info.devices}
        link = Link.dial(controller, secret)
        link.send((None, "voter", (self.rank,)))
        self.guard = Guard(self.backend, link, len(info.hosts))
        self.failures = Failures(self.backend, self.shell.user_ns)
        self.shell.before_statement = self.guard.interrupts.before_statement
        self.shell.user_ns["tpunb"] = sys.modules["tpunb"]
        self.hosts = tuple(host.host for host in info.hosts)
        self.guard.interrupts.listen()
        context.runtime = self
        return self.backend.guard_launches(self.guard.before_launch) if len(info.hosts) > 1 else None

    def on_request(self, request: Request) -> None:
        self._activations[request.id] = activation = RequestState(request)
        self._inbox.put(activation)

    def on_interrupt(self, request_id: str, mode: str) -> None:
        if activation := self._activations.get(request_id):
            self.guard.interrupts.ask(activation, mode)

    def on_stack(self) -> Stack:
        if not context.runtime:
            return frames.current_stack()
        activation = self.guard.interrupts.activation
        return dataclasses.replace(frames.current_stack(), statement=activation.statement) if activation else Stack()

    def on_complete(self, code: str, cursor: int) -> tuple[int, list[str]]:
        return self.shell.complete_code(code, cursor)

    on_scratch = staticmethod(programs.tend_scratch)

    def on_usage(self) -> dict[str, Any]:
        return self.backend.usage()


def main(settings_json: str) -> None:
    settings = json.loads(settings_json)
    sys.argv = [""]
    if sys.platform == "linux":  # works even while native code holds the GIL
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    faulthandler.enable(settings["dumps"], all_threads=False)  # the report of a crash has it, not the cell's output
    faulthandler.register(signal.SIGUSR2, settings["dumps"])
    signal.signal(signal.SIGINT, lambda *_: None)  # interrupts come as requests, to all hosts at once
    Worker(settings).run()
