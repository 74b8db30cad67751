"""The process that runs user code. Its main thread serves an ordered inbox of requests."""

from __future__ import annotations

import builtins
import ctypes
import dataclasses
import faulthandler
import getpass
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

from tpunb.backends.base import Backend, Joined
from tpunb.backends.specs import find_backend
from tpunb.cluster import synced_code
from tpunb.cluster.doctor import checks
from tpunb.files.mirror import Mirror
from tpunb.guard.channel import VoteChannel
from tpunb.model.hosts import Naming, SliceInfo, device_places
from tpunb.model.stacks import Stack
from tpunb.model.status import DeviceUsage, HookFailure
from tpunb.ops.base import SideOp
from tpunb.ops.context import WorkerParts
from tpunb.process import frames, log
from tpunb.process.background import log_errors, start_thread
from tpunb.process.patches import failed_hooks
from tpunb.process.source import PACKAGE_ROOT
from tpunb.protection.pinning.replayed import ReplayedVariables
from tpunb.protocol import hosts, pipe
from tpunb.protocol.pausing import USER_ANSWERS, InBackground, Unattended, WantBoundary
from tpunb.protocol.setup_cells import LATEST_VALUES
from tpunb.protocol.topics import WorkerTopics
from tpunb.protocol.torn import Assignment, Variable
from tpunb.runtime import variables
from tpunb.runtime.asking import Asking
from tpunb.runtime.context import Runtime
from tpunb.runtime.dead_threads import DeadThreads
from tpunb.runtime.pausing import Pausing
from tpunb.runtime.printing import Printer
from tpunb.runtime.reloading.reloader import Reloader
from tpunb.runtime.shell import create_shell
from tpunb.runtime.widgets.relay import HostWidgets
from tpunb.training.preemption import SyncPoints
from tpunb.transport import serialization
from tpunb.transport.blobs import LocalBlobs
from tpunb.transport.door import Door
from tpunb.transport.link import Frame, Link, listen
from tpunb.transport.messages import FrameKind, as_sendable, dispatch, handles
from tpunb.transport.serialization import Parcel, unwrap, wrap
from tpunb.worker.inbox import Inbox

_PR_SET_PDEATHSIG = 1
_START_CALLS = hosts.Greet, hosts.JoinSlice, hosts.TakePlace  # in the order in which they come


class Worker:
    """Answers the agent. A thread reads its messages, and the main thread starts the framework and runs requests."""

    def __init__(self, settings: hosts.WorkerSettings) -> None:
        self._settings = settings
        self._pipe = pipe.PipeWriter(bytes.fromhex(settings.pipe_mark))
        self._pipe.capture_streams()
        log.send_to(lambda record: self._pipe.send(pipe.Logged(record)))
        self._dead_threads = DeadThreads()
        self._shell = create_shell(self._pipe.send)
        self._agent = Link(socket.socket(fileno=settings.agent_socket))
        self._agent.sock.set_inheritable(False)
        self._blobs = LocalBlobs(Door.inherited(settings.blob_door), (settings.ip, settings.blob_port))
        self._sending = threading.Lock()
        self._start_calls: queue.SimpleQueue[tuple[int, object]] = queue.SimpleQueue()
        # Each of the three start calls sets one of these.
        self._backend: Backend
        self._rank: int
        self._inbox: Inbox | None = None

    def run(self) -> None:
        start_thread("listener", self._listen)
        for _ in _START_CALLS:
            self._answer(*self._start_calls.get())
        self._pipe.send(pipe.Ready())
        while True:
            self._started.serve_next()

    @property
    def _started(self) -> Inbox:
        assert self._inbox, "the worker has not finished starting"
        return self._inbox

    def _listen(self) -> None:
        try:
            while True:
                self._route(self._agent.receive_frame())
        finally:
            os.kill(os.getpid(), signal.SIGKILL)  # the agent is gone, and its sweeper ends what this has started

    def _route(self, frame: Frame) -> None:
        if frame.kind is FrameKind.ONE_WAY:
            with log_errors("handling a message"):
                dispatch(self, pickle.loads(frame.body))
            return
        try:
            call = pickle.loads(frame.body)
        except Exception as error:
            return self._reply(frame.token, FrameKind.ERROR, as_sendable(error))
        if isinstance(call, _START_CALLS):  # a framework must start on the main thread
            self._start_calls.put((frame.token, call))
        else:
            start_thread("side", self._answer, frame.token, call)

    def _answer(self, token: int, call: object) -> None:
        try:
            self._reply(token, FrameKind.RESULT, dispatch(self, call))
        except Exception as error:
            self._reply(token, FrameKind.ERROR, as_sendable(error))

    def _reply(self, token: int, kind: FrameKind, value: object) -> None:
        with self._sending:
            self._agent.send(value, kind, token)

    @handles(hosts.Greet)
    def greet(self, _: hosts.Greet) -> hosts.Greeting:
        spec = find_backend(self._settings.backend)
        self._backend = spec.load()
        with listen(self._settings.ip) as probe:
            free_port = probe.getsockname()[1]
        host = os.environ.get("TPUNB_PROCESS_ID")
        facts = checks.facts(spec.distribution)
        return hosts.Greeting(os.getpid(), facts, free_port, int(host) if host else None)

    @handles(hosts.JoinSlice)
    def join_slice(self, message: hosts.JoinSlice) -> Joined:
        joined = self._backend.join(message.config)
        self._rank = joined.rank
        log.logger.info("Rank %d has started %s with %d devices.", joined.rank, joined.framework, len(joined.devices))
        return joined

    @handles(hosts.TakePlace)
    def take_place(self, message: hosts.TakePlace) -> str | None:
        info: SliceInfo = pickle.loads(zlib.decompress(message.packed_info))
        Naming.rank = info.rank_noun

        def dial_controller() -> Link:
            link = Link.dial(message.controller, message.identity, is_crowded=True)
            link.send(hosts.VoterHello(self._rank))
            return link

        runtime = Runtime(
            self._backend,
            self._rank,
            tuple(host.host for host in info.hosts),
            VoteChannel(dial_controller),
            self._blobs,
            self._dead_threads,
            self._shell.user_ns,
        )
        runtime.ranks_on_machine = sum(host.hostname == info.hosts[self._rank].hostname for host in info.hosts)
        runtime.device_places = device_places(info)
        devices = {device.id: device for device in info.devices}
        reloader = Reloader(Mirror(Path(self._settings.sync_directory), Path.cwd()), runtime.namespace)
        synced_code.send_with_datasets(reloader.mirror.code)
        parts = WorkerParts(runtime, info, devices, self._shell, reloader, WorkerTopics(self._pipe.send), {})
        parts.states[pipe.PipeWriter] = self._pipe
        widgets = parts.states[HostWidgets] = HostWidgets(self._rank, info.start_id, self._pipe.send)
        widgets.install()
        self._shell.send = widgets.show
        replayed = ReplayedVariables(runtime, lambda latest: parts.topics.publish(LATEST_VALUES, latest))
        parts.states[ReplayedVariables] = replayed
        runtime.watchers.append(replayed)
        self._inbox = Inbox(parts, self._pipe)
        serialization.receive_among(runtime.namespace)
        runtime.namespace["tpunb"] = sys.modules["tpunb"]
        runtime.guard.interrupts.listen()
        self._shell.before_statement = runtime.before_statement
        self._reach_the_user(self._inbox)
        self._backend.scripts.answer_about_preemption(SyncPoints(runtime).has_reached)
        if (printing := self._backend.printing) and len(info.hosts) > 1:
            printing.install(Printer(printing, runtime, parts.topics, self._inbox.find).ask)
        return runtime.install()

    def _reach_the_user(self, inbox: Inbox) -> None:
        """Sets up `breakpoint()`, `input()` and `getpass()`."""
        guard = inbox.parts.runtime.guard
        pausing = Pausing(inbox.parts.runtime, inbox.serve_next, self._pipe.send)
        guard.hold, sys.breakpointhook = pausing.hold, pausing.on_breakpoint
        inbox.parts.runtime.serve_next_request = pausing.serve_between_steps
        asking = Asking(lambda: guard.state, self._pipe.send)
        builtins.input, getpass.getpass = asking.input, asking.getpass
        inbox.parts.topics.subscribe(
            USER_ANSWERS, lambda answer: asking.deliver(inbox.find(answer.question.request_id), answer)
        )

    @handles(hosts.RunRequest)
    def queue_request(self, message: hosts.RunRequest) -> None:
        self._started.put(message.request)

    @handles(hosts.InterruptRequest)
    def interrupt(self, message: hosts.InterruptRequest) -> None:
        self._started.interrupt(message.request_id, message.urgency)

    @handles(WantBoundary)
    def want_boundary(self, message: WantBoundary) -> None:
        if state := self._started.find(message.request_id):
            self._started.parts.runtime.guard.interrupts.ask_for_boundary(state, message.is_pause)

    @handles(Unattended)
    def note_unattended(self, message: Unattended) -> None:
        if state := self._started.find(message.request_id):
            state.is_attended = False

    @handles(InBackground)
    def note_background(self, message: InBackground) -> None:
        if state := self._started.find(message.request_id):
            state.is_background = True

    @handles(pipe.Echo)
    def hear_echo(self, message: pipe.Echo) -> None:
        self._pipe.hear(message)

    @handles(hosts.NodeIsLeaving)
    def give_notice(self, _: hosts.NodeIsLeaving) -> None:
        if callable(signal.getsignal(signal.SIGTERM)):  # or else it would only end the worker early
            os.kill(os.getpid(), signal.SIGTERM)

    @handles(hosts.ReadVariables)
    def read_variables(self, message: hosts.ReadVariables) -> list[Variable]:
        return variables.describe_variables(self._started.parts.runtime, self._shell, message.request_id, message.code)

    @handles(hosts.FindAssignments)
    def find_assignments(self, message: hosts.FindAssignments) -> list[Assignment]:
        return variables.find_assignments(self._shell.user_ns, message.names, message.cells)

    @handles(hosts.Deliver)
    def deliver(self, message: hosts.Deliver) -> None:
        self._started.parts.topics.deliver(message.publication)

    @handles(hosts.RunSideOp)
    def run_side_op(self, message: hosts.RunSideOp) -> Parcel:
        op: SideOp[object] = unwrap(message.body)
        return wrap(op.run(self._started.parts)).copy()

    @handles(hosts.ReadStack)
    def read_stack(self, _: hosts.ReadStack) -> Stack:
        if self._inbox is None:
            return frames.current_stack()
        runtime, stack = self._inbox.parts.runtime, frames.current_stack()
        if (state := runtime.guard.interrupts.state) is None:
            return Stack(threads=stack.threads)
        return dataclasses.replace(stack, statement=state.statement, backlog=runtime.backlog(stack))

    @handles(hosts.ReadFailedHooks)
    def read_failed_hooks(self, _: hosts.ReadFailedHooks) -> tuple[HookFailure, ...]:
        return failed_hooks()

    @handles(hosts.ReadDeviceUsage)
    def read_device_usage(self, _: hosts.ReadDeviceUsage) -> DeviceUsage:
        if self._inbox is None:  # asking now would start the runtime
            return DeviceUsage()
        recorder = self._inbox.parts.runtime.recorder
        usage = (recorder and recorder.usage_between_steps) or self._backend.usage()
        return dataclasses.replace(usage, duty_cycle=self._backend.duty_cycle())


def main() -> None:
    settings = hosts.WorkerSettings(**json.loads(sys.argv[1]))
    sys.argv = [""]
    sys.path.insert(1, PACKAGE_ROOT)  # for the children of `multiprocessing`, as tpunb needn't be installed here
    if sys.platform == "linux":  # works even while native code holds the GIL
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    faulthandler.enable(settings.dump_file, all_threads=False)  # the report of a crash has it, not the cell's output
    faulthandler.register(hosts.DUMP_SIGNAL, settings.dump_file)
    signal.signal(signal.SIGINT, lambda *_: None)  # interrupts come as messages, to all hosts at once
    Worker(settings).run()
