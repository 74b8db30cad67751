"""One notebook's use of a connection: it sends requests, shows their output and raises their errors."""

from __future__ import annotations

import contextlib
import os
import queue
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from tpunb.client.display import frontend
from tpunb.client.display.live import LiveOutput
from tpunb.client.display.progress import Progress
from tpunb.client.session.follow import Sink, follow
from tpunb.client.session.remote import Remote
from tpunb.cluster.launch.local import LocalCluster
from tpunb.model.errors import DivergenceError, HostLostError, Interrupted, RemoteError, TpunbError
from tpunb.model.hosts import Address, Naming, SliceInfo, parse_hosts
from tpunb.model.options import ConnectOptions
from tpunb.protocol.outcomes import describe_dead_threads, error_for
from tpunb.protocol.requests import Outcome, Request
from tpunb.transport import blobs
from tpunb.transport.serialization import INLINE_BYTES, Claim, Parcel

MAX_POSTED = 256
_RUN_USER_CODE = {"cell", "call", "push", "pull", "per_shard", "keep", "comms", "portable"}
Hosts = str | int | Iterable[int] | None


def new_id() -> str:
    return os.urandom(8).hex()


@dataclass(eq=False)
class Posted:
    """A request that nobody has waited for yet."""

    request: Request
    inputs: list[Posted]  # that made its arguments
    is_settled: bool = False
    error: BaseException | None = None
    has_handles: bool = True  # through which its error will surface


class Session:
    info: SliceInfo

    def __init__(self, remote: Remote, cluster: LocalCluster | None, controller_pid: int) -> None:
        self.remote, self.cluster, self.controller_pid = remote, cluster, controller_pid
        self.closed = self.released = False
        self.last_raised = 0  # the first rank of the last error
        self.before_close: list[Callable[[bool], None]] = []  # each is told whether the slice is released
        self.before_request: Callable[[], None] | None = None
        self.generation = 0  # handles don't survive a restart
        self._posted: deque[Posted] = deque()
        self._dropped: deque[str] = deque()
        self._drop_signal: queue.SimpleQueue[bool] = queue.SimpleQueue()
        threading.Thread(target=self._free_when_idle, name="tpunb-handles", daemon=True).start()
        self._display_owners: OrderedDict[str, LiveOutput] = OrderedDict()

    def start(self, wanted: ConnectOptions | None, progress: Progress) -> None:
        """Starts the slice, or restarts it if `wanted` is None."""
        request_id = new_id()
        self.generation += 1
        self._posted.clear()
        outcome, interrupted = follow(self.remote, request_id, ("start", request_id, wanted), progress)
        if outcome.value is not None:
            self.info, Naming.rank = outcome.value, outcome.value.rank_noun
        if interrupted:
            raise Interrupted(
                "Stopped connecting. Nothing is left reserved or running."
                if wanted
                else "Stopped restarting. The slice is still reserved: run %tpu_restart again."
            )
        if outcome.value is None:
            raise outcome.error or TpunbError("The start was cancelled by another restart.")

    def resume(self, progress: Progress) -> None:
        if (info := self.remote.call("info")[0]) is None:
            self.start(None, progress)
        else:
            self.info, Naming.rank = info, info.rank_noun

    def refresh(self) -> None:
        """Learns of a restart that a run's retry made."""
        if (info := self.remote.call("info")[0]) and info.hosts != self.info.hosts:
            self.info = info
            self.generation += 1

    def check_lease(self) -> None:
        self.remote.call("check")

    def close(self, release: bool) -> None:
        if self.closed:
            return
        self.closed = True
        for callback in self.before_close:
            callback(release)
        self._drop_signal.put(False)
        try:
            self.remote.call("leave", release, patience=12)
        except TpunbError:  # it is already gone, or now another notebook's
            release = not (hasattr(self, "info") and self.info.connection)
        finally:
            self.remote.close()
        self.released = release
        if release and self.cluster:
            self.cluster.stop()

    def ranks(self, hosts: Hosts, ranks: Hosts = None) -> tuple[int, ...] | None:
        """Those that both selections allow. None is all."""
        if hosts is None and ranks is None:
            return None
        chosen = set(range(len(self.info.hosts)) if ranks is None else parse_hosts(ranks, len(self.info.hosts), "rank"))
        machines = set(range(self.info.host_count) if hosts is None else parse_hosts(hosts, self.info.host_count))
        if found := tuple(host.rank for host in self.info.hosts if host.host in machines and host.rank in chosen):
            return found
        raise TpunbError(f"None of the ranks {ranks} is on the hosts {hosts}. Give only one of the two.")

    def output(self, ranks: tuple[int, ...] | None) -> LiveOutput:
        count = len(self.info.hosts)
        return LiveOutput(ranks or range(count), count > 1, self._display_owners)

    def submit(self, request: Request, sink: Sink | None = None) -> tuple[Outcome, bool]:
        self.settle()
        self._send_drops()
        if self.before_request and request.op in _RUN_USER_CODE:
            self.before_request()
        outcome, interrupted = follow(self.remote, request.id, ("submit", request), sink or self.output(request.ranks))
        if deaths := {rank: reply.dead_threads for rank, reply in outcome.replies.items() if reply.dead_threads}:
            frontend.write("stderr", f"Warning: {describe_dead_threads(deaths, Naming.rank)}\n")
        return outcome, interrupted

    def post(self, request: Request, inputs: list[Posted]) -> Posted:
        """Queues a request and returns at once. Its output shows, and its error is kept, when it is settled."""
        if len(self._posted) >= MAX_POSTED:
            self.settle(self._posted[MAX_POSTED // 2])
        self._send_drops()
        self.remote.call("post", request, True)
        self._posted.append(posted := Posted(request, inputs))
        return posted

    def settle(self, last: Posted | None = None) -> None:
        """Waits for posted requests, in order, up to `last`."""
        while self._posted and not (last and last.is_settled):
            posted = self._posted.popleft()
            request, posted.is_settled = posted.request, True
            outcome, interrupted = follow(self.remote, request.id, ("read", request.id, 0), self.output(request.ranks))
            error = error_for(outcome, interrupted, len(self.info.hosts))
            posted.error = error and next((source.error for source in posted.inputs if source.error), error)
            posted.inputs = []
            if interrupted:
                raise error or Interrupted()
            if error and not posted.has_handles:
                frontend.write("stderr", f"An earlier call of {request.args['name']} failed: {error}\n")

    def drop(self, key: str) -> None:
        """Frees a handle's value. It takes no lock, as the garbage collector calls it."""
        self._dropped.append(key)
        self._drop_signal.put(True)

    def _send_drops(self) -> None:
        keys = []
        with contextlib.suppress(IndexError):
            while True:
                keys.append(self._dropped.popleft())
        if keys:
            self.remote.call("post", Request(new_id(), "drop", {"keys": keys}), False)

    def _free_when_idle(self) -> None:
        while self._drop_signal.get():
            if self._dropped:
                time.sleep(0.5)  # usually another request comes first, and takes them along
                with contextlib.suppress(TpunbError):
                    self._send_drops()

    def values(self, outcome: Outcome, interrupted: bool) -> dict[int, Any]:
        """Each rank's value. Raises if the request failed anywhere."""
        if error := error_for(outcome, interrupted, len(self.info.hosts)):
            if isinstance(error, RemoteError):
                self.last_raised = error.ranks[0]
            if isinstance(error, RemoteError | DivergenceError | HostLostError):
                error.hosts = tuple(sorted({self.info.hosts[rank].host for rank in error.ranks}))
            for rank, reply in outcome.replies.items():
                if isinstance(reply.value, Claim):
                    blobs.discard(self.remote.dial, self._depot(rank), reply.value)
            raise error
        return {rank: outcome.replies[rank].value for rank in sorted(outcome.replies)}

    def request(self, op: str, ranks: tuple[int, ...] | None = None, guard: bool = True, **args: Any) -> dict[int, Any]:
        return self.values(*self.submit(Request(new_id(), op, args, ranks, guard)))

    def _depot(self, rank: int) -> Address:
        return self.info.hosts[rank].address, self.info.hosts[rank].bulk_port

    def upload(self, parcel: Parcel, ranks: tuple[int, ...] | None) -> Parcel | Claim:
        if parcel.nbytes <= INLINE_BYTES:
            return parcel.copy()
        claim = Claim(new_id())
        with self._transferring():
            depots = [self._depot(rank) for rank in ranks or range(len(self.info.hosts))]
            blobs.deliver(self.remote.dial, depots, claim, parcel)
        return claim

    def download(self, rank: int, value: Parcel | Claim) -> Parcel:
        if isinstance(value, Parcel):
            return value
        with self._transferring():
            return blobs.collect(self.remote.dial, self._depot(rank), value)

    @contextlib.contextmanager
    def _transferring(self) -> Iterator[None]:
        self.refresh()
        try:
            yield
        except OSError as error:
            self.remote.call("check_hosts")  # a lost host is the better explanation
            raise TpunbError(
                f"The transfer broke off ({error}). %tpu_status shows whether every host is well; then try again."
            ) from None
