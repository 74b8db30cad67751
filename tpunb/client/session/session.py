"""One notebook's use of a connection: it sends operations, shows their output and raises their errors."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from tpunb.client.display import frontend
from tpunb.client.display.live import LiveOutput
from tpunb.client.display.progress import Progress
from tpunb.client.session import transfers
from tpunb.client.session.dropping import DroppedHandles
from tpunb.client.session.follow import Ending, follow
from tpunb.client.session.remote import Remote
from tpunb.client.session.topics import NotebookTopics
from tpunb.client.session.widgets import PageWidgets, has_page
from tpunb.cluster.local.local_cluster import LocalCluster
from tpunb.guard.votes import Strictness
from tpunb.model.errors import DivergenceError, HostLostError, Interrupted, RemoteError, TpunbError
from tpunb.model.hosts import Hosts, Naming, SliceInfo, parse_hosts
from tpunb.model.options import ConnectOptions
from tpunb.ops.base import Op, SideOp
from tpunb.ops.handles import DropHandles
from tpunb.ops.widgets import TellWidget
from tpunb.process.log import logger
from tpunb.protocol import notebook
from tpunb.protocol.hosts import RunSideOp
from tpunb.protocol.outcomes import WHILE_PAUSED, describe_dead_threads, error_for
from tpunb.protocol.requests import Replay, Request, blob_owner, new_id
from tpunb.protocol.widgets import WIDGETS_CHANGED
from tpunb.transport.blobs import INLINE_BYTES, PUSHED, BlobId, Payload
from tpunb.transport.serialization import unwrap, wrap

MAX_POSTED = 256
_CELLS_KEPT = 1000
Ranks = tuple[int, ...] | None  # None means all
Result = TypeVar("Result")


@dataclass(eq=False)
class Posted:
    """A request that nobody has waited for yet."""

    request: Request
    title: str
    inputs: list[Posted]  # the earlier requests whose results it takes as arguments
    has_handles: bool  # if so, using one of its results raises its error
    is_settled: bool = False
    error: BaseException | None = None


class Edits(Protocol):
    def send(self, reloads: bool, is_for_run: bool = False, code: str | None = None) -> object:
        """Sends the edits to synced files, and may have the hosts reload the modules among them."""


class Session:
    """Only the user's thread runs operations, apart from a widget's changes.

    `refresh`, `close` and `dropped` are also for tpunb's own threads.
    """

    def __init__(
        self, remote: Remote, controller_pid: int, cluster: LocalCluster | None, close_gateway: Callable[[], None]
    ) -> None:
        self.remote, self.controller_pid = remote, controller_pid
        self.cluster = cluster  # None unless tpunb started Ray on this machine for this connection
        self.topics = NotebookTopics(remote)
        self.dropped = DroppedHandles(self._send_dropped)
        self.closed = self.released = False
        self.is_renewing = False  # a restart for a script has begun, and has not ended
        self.last_raised = 0  # the first rank of the last error
        self.before_close: list[Callable[[bool], None]] = []  # each is told whether the slice is released
        self.connect_line = "%tpu_connect"  # what would start this connection again
        self.edits: Edits | None = None  # once anything has been synced
        self.sent_code: deque[str] = deque(maxlen=_CELLS_KEPT)  # tells the hosts' variables without asking them
        self._info: SliceInfo | None = None
        self._close_gateway = close_gateway
        self._posted: deque[Posted] = deque()
        self._display_owners: OrderedDict[str, LiveOutput] = OrderedDict()
        self._widgets = PageWidgets(remote, self._tell_widget)
        self.topics.subscribe(WIDGETS_CHANGED, lambda _: self._widgets.update())

    # The slice.

    @property
    def info(self) -> SliceInfo:
        assert self._info, "the slice has not been started"
        return self._info

    def refresh(self) -> bool:
        """Learns of a restart, such as one that a run's retry made. Returns whether there was one."""
        info = self.remote.call(notebook.DescribeSlice(self._info.start_id if self._info else None))
        if info:
            self._info, Naming.rank = info, info.rank_noun
        return info is not None

    def start(self, options: ConnectOptions | None, progress: Progress) -> None:
        """Starts the slice, or restarts it if `options` is None."""
        request_id = new_id()
        self._posted.clear()
        ending = follow(self.remote, request_id, notebook.StartSlice(request_id, options), progress)
        self.refresh()
        self._widgets.update()
        if ending.interrupted:
            raise Interrupted(
                "Stopped connecting. Nothing is left reserved or running."
                if options
                else "Stopped restarting. The slice is still reserved: run %tpu_restart again."
            )
        if ending.outcome.error:
            raise ending.outcome.error

    def resume(self, progress: Progress) -> None:
        """Takes up a slice that an earlier notebook has started. If it has no workers, they are started."""
        if not self.refresh():
            self.start(None, progress)
        self._widgets.update()

    def close(self, release: bool) -> None:
        if self.closed:
            return
        self.closed = True
        for callback in self.before_close:
            callback(release)
        self._widgets.close(release)
        self.dropped.close()
        self.topics.close()
        try:
            self.remote.call(notebook.Leave(release), patience=12)
        except TpunbError as error:  # it is already gone, or now another notebook's
            logger.info("Can't leave the connection: %s", error)
            release = not (self._info and self._info.connection)
        finally:
            self.remote.close()
            self._close_gateway()
        self.released = release
        if release and self.cluster:
            self.cluster.stop()

    def ranks(self, hosts: Hosts, ranks: Hosts = None) -> Ranks:
        """The ranks that are in both of a user's selections."""
        if hosts is None and ranks is None:
            return None
        rank_count, host_count = len(self.info.hosts), self.info.host_count
        chosen = set(range(rank_count) if ranks is None else parse_hosts(ranks, rank_count, "rank"))
        machines = set(range(host_count) if hosts is None else parse_hosts(hosts, host_count))
        if found := tuple(host.rank for host in self.info.hosts if host.host in machines and host.rank in chosen):
            return found
        raise TpunbError(f"None of the ranks {ranks} is on the hosts {hosts}. Give only one of the two.")

    # Operations.

    def run(self, op: Op[Result], ranks: Ranks = None, strictness: Strictness = Strictness.FULL) -> dict[int, Result]:
        """Runs an operation and shows its output. Returns each rank's result, or raises if it failed anywhere."""
        return dict(self.stream(op, ranks, strictness))

    def stream(
        self, op: Op[Result], ranks: Ranks = None, strictness: Strictness = Strictness.FULL, first: int = 0
    ) -> Generator[tuple[int, Result], None, None]:
        """As `run`, but gives the results one at a time, so that large ones are not all in memory at once.

        Rank `first` comes first, and the others in their order. Equal results may be one object.
        """
        self.settle()
        self.prepare_for(op)
        yield from self._submit(op, ranks, strictness, first)

    def _tell_widget(self, op: TellWidget) -> None:
        """A front end may have this called on a thread of its own, which must leave posted requests and edits alone."""
        if threading.current_thread() is threading.main_thread():
            self.prepare_for(op)
        dict(self._submit(op, None, Strictness.FULL, 0))

    def _submit(
        self, op: Op[Result], ranks: Ranks, strictness: Strictness, first: int
    ) -> Generator[tuple[int, Result], None, None]:
        request_id = new_id()
        may_have_blobs = True
        try:
            request = self._envelope(op, request_id, ranks, strictness)
            request.is_attended = op.reaches_the_user and frontend.can_ask()
            ending = follow(self.remote, request_id, notebook.Submit(request), self.output(ranks))
            self._widgets.update()
            replies = ending.outcome.replies
            payloads = [request.body, *(reply.result for reply in replies.values())]
            may_have_blobs = any(isinstance(payload, BlobId) for payload in payloads)
            _tell_of(ending)
            replies = {
                r: reply for r, reply in replies.items() if not (reply.failure and op.tolerates(r, reply.failure))
            }
            self.raise_if_failed(Ending(dataclasses.replace(ending.outcome, replies=replies), ending.interrupted))
            order = sorted(replies, key=lambda rank: (rank != first, rank))
            yield from self._open_results({rank: replies[rank].result for rank in order})
        except BaseException:
            if may_have_blobs:
                self.abandon(request_id)
            raise

    def repeat(self, request: Request) -> None:
        """Runs a request that the controller has kept, and that has no result."""
        self.raise_if_failed(follow(self.remote, request.id, notebook.Submit(request), self.output(request.ranks)))

    def follow_again(self, request_id: str, ranks: Ranks, cursor: int) -> dict[int, Any]:
        """Does the rest of `run` for a request that was paused."""
        ending = follow(self.remote, request_id, notebook.ReadJournal(request_id, cursor), self.output(ranks))
        _tell_of(ending)
        self.raise_if_failed(ending)
        return dict(self._open_results({rank: reply.result for rank, reply in ending.outcome.replies.items()}))

    def run_aside(self, op: SideOp[Result], rank: int = 0, seconds: float = 10.0) -> Result:
        """Has one worker answer a question at once, whatever it is doing."""
        call = notebook.AskAgent(rank, RunSideOp(wrap(op).copy()), seconds)
        return unwrap(self.remote.call(call, patience=seconds + 2, is_slow=True, quiet=True))

    def prepare_for(self, op: Op[object]) -> None:
        """Sends what the hosts must know before they run `op`."""
        self.dropped.flush()
        if op.source:
            self.sent_code.append(op.source)
        if self.edits and op.runs_user_code:
            self.edits.send(reloads=not op.imports_anew, is_for_run=op.is_run, code=op.source)

    def _envelope(
        self, op: Op[object], request_id: str, ranks: Ranks, strictness: Strictness = Strictness.FULL
    ) -> Request:
        parcel, session_id = wrap(op), self.remote.session_id
        body: Payload
        if parcel.nbytes <= INLINE_BYTES or op.replay is not Replay.NEVER:  # a blob doesn't survive a restart
            body = parcel.copy()
        else:
            self.refresh()
            hosts = self.info.hosts if ranks is None else [self.info.hosts[rank] for rank in ranks]
            owner = PUSHED + request_id if op.is_push else blob_owner(session_id, request_id)
            body = transfers.upload(self.remote, self.info, hosts, parcel, owner)
        request = op.in_envelope(request_id, session_id, body, ranks, strictness)
        request.has_page = has_page()
        return request

    def _open_results(self, payloads: dict[int, Payload | None]) -> Iterator[tuple[int, Any]]:
        seen: dict[bytes, Any] = {}
        for rank, parcel in zip(payloads, transfers.download(self.remote, self.info, payloads.values())):
            if parcel is None or parcel.buffers:
                yield rank, parcel and unwrap(parcel)
            else:
                body = bytes(parcel.body)
                if body not in seen:
                    seen[body] = unwrap(parcel)
                yield rank, seen[body]

    def abandon(self, request_id: str) -> None:
        """Drops the blobs that the hosts still hold for a request."""
        with contextlib.suppress(TpunbError):  # the blobs then go when the session ends
            self.remote.call(notebook.Abandon(request_id), patience=2, quiet=True)

    def output(self, ranks: Ranks) -> LiveOutput:
        count = len(self.info.hosts)
        return LiveOutput(ranks or range(count), count > 1, self._display_owners, self._widgets)

    def raise_if_failed(self, ending: Ending) -> None:
        error = error_for(ending.outcome, ending.interrupted, len(self.info.hosts))
        if isinstance(error, RemoteError):
            self.last_raised = error.ranks[0]
        if isinstance(error, RemoteError | DivergenceError | HostLostError):
            error.hosts = tuple(sorted({self.info.hosts[rank].host for rank in error.ranks}))
        if error:
            raise error

    # Operations that nobody waits for.

    def post(self, op: Op[object], ranks: Ranks, title: str, inputs: list[Posted], has_handles: bool) -> Posted:
        """Queues an operation and returns at once. Its output shows, and its error is kept, when it is settled."""
        if len(self._posted) >= MAX_POSTED:
            self.settle(self._posted[MAX_POSTED // 2])
        self.prepare_for(op)
        request_id = new_id()
        try:
            request = self._envelope(op, request_id, ranks)
            self.remote.call(notebook.Post(request, keep_journal=True))
        except BaseException:
            self.abandon(request_id)
            raise
        self._posted.append(Posted(request, title, inputs, has_handles))
        return self._posted[-1]

    def settle(self, last: Posted | None = None) -> None:
        """Waits for posted requests, in order, up to `last`."""
        while self._posted and not (last and last.is_settled):
            posted = self._posted.popleft()
            request, posted.is_settled = posted.request, True
            ending = follow(self.remote, request.id, notebook.ReadJournal(request.id), self.output(request.ranks))
            error = error_for(ending.outcome, ending.interrupted, len(self.info.hosts))
            if error:  # an input's error is the real cause
                posted.error = next((source.error for source in posted.inputs if source.error), error)
            if error and isinstance(request.body, BlobId):
                self.abandon(request.id)
            posted.inputs = []
            if ending.interrupted:
                raise error or Interrupted()
            if error and not posted.has_handles:
                frontend.write("stderr", f"An earlier call of {posted.title} failed: {error}\n")

    def _send_dropped(self, keys: list[str]) -> None:
        op = DropHandles(keys)
        request = op.in_envelope(new_id(), self.remote.session_id, wrap(op))
        self.remote.call(notebook.Post(request, keep_journal=False), quiet=True)


def _tell_of(ending: Ending) -> None:
    if deaths := {rank: reply.dead_threads for rank, reply in ending.outcome.replies.items() if reply.dead_threads}:
        frontend.write("stderr", f"Warning: {describe_dead_threads(deaths, Naming.rank)}\n")
    if ending.outcome.warning:
        frontend.write("stderr", f"Warning: {ending.outcome.warning}\n")
    if ending.outcome.note:
        frontend.write("stdout", f"{ending.outcome.note}\n")
    if ending.paused:
        frontend.write("stdout", f"{ending.paused}\n{WHILE_PAUSED}\n")
