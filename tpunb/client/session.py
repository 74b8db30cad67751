"""One notebook's use of a connection: it sends requests, shows their output and raises their errors."""

from __future__ import annotations

import contextlib
import os
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

from tpunb.client.follow import Sink, follow
from tpunb.client.live import LiveOutput
from tpunb.client.progress import Progress
from tpunb.client.remote import Remote
from tpunb.cluster.local import LocalCluster
from tpunb.records.errors import Interrupted, RemoteError, TpunbError
from tpunb.records.hosts import SliceInfo, parse_hosts
from tpunb.records.requests import Address, Outcome, Request, Wanted
from tpunb.views.reports import error_for
from tpunb.wire import depot
from tpunb.wire.parcels import INLINE_BYTES, Claim, Parcel

Hosts = str | int | Iterable[int] | None


def new_id() -> str:
    return os.urandom(8).hex()


class Session:
    info: SliceInfo

    def __init__(self, remote: Remote, cluster: LocalCluster | None, controller_pid: int) -> None:
        self.remote, self.cluster, self.controller_pid = remote, cluster, controller_pid
        self.closed = False
        self.last_raised = 0  # the first host of the last error
        self._display_owners: OrderedDict[str, LiveOutput] = OrderedDict()

    def start(self, wanted: Wanted | None, progress: Progress) -> None:
        """Starts the slice, or restarts it if `wanted` is None."""
        request_id = new_id()
        outcome, interrupted = follow(self.remote, request_id, ("start", request_id, wanted), progress)
        if outcome.value is not None:
            self.info = outcome.value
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
            self.info = info

    def check_lease(self) -> None:
        self.remote.call("check", patience=5)

    def close(self, release: bool) -> None:
        if self.closed:
            return
        self.closed = True
        try:
            self.remote.call("leave", release, patience=12)
        except TpunbError:  # it is already gone, or now another notebook's
            release = not (hasattr(self, "info") and self.info.connection)
        finally:
            self.remote.close()
        if release and self.cluster:
            self.cluster.stop()

    def ranks(self, hosts: Hosts) -> tuple[int, ...] | None:
        """None is all."""
        if hosts is None:
            return None
        chosen = parse_hosts(hosts, len({host.host for host in self.info.hosts}))
        return tuple(host.rank for host in self.info.hosts if host.host in chosen)

    def output(self, ranks: tuple[int, ...] | None) -> LiveOutput:
        count = len(self.info.hosts)
        return LiveOutput(ranks or range(count), count > 1, self._display_owners)

    def submit(self, request: Request, sink: Sink | None = None) -> tuple[Outcome, bool]:
        return follow(self.remote, request.id, ("submit", request), sink or self.output(request.ranks))

    def values(self, outcome: Outcome, interrupted: bool) -> dict[int, Any]:
        """Each rank's value. Raises if the request failed anywhere."""
        if error := error_for(outcome, interrupted, len(self.info.hosts)):
            if isinstance(error, RemoteError):
                self.last_raised = error.hosts[0]
            for rank, reply in outcome.replies.items():
                if isinstance(reply.value, Claim):
                    depot.discard(self.remote.dial, self._depot(rank), reply.value)
            raise error
        return {rank: outcome.replies[rank].value for rank in sorted(outcome.replies)}

    def request(
        self, op: str, ranks: tuple[int, ...] | None = None, guard: bool = True, **args: Any
    ) -> dict[int, Any]:
        return self.values(*self.submit(Request(new_id(), op, args, ranks, guard)))

    def _depot(self, rank: int) -> Address:
        return self.info.hosts[rank].address, self.info.hosts[rank].bulk_port

    def upload(self, parcel: Parcel, ranks: tuple[int, ...] | None) -> Parcel | Claim:
        if parcel.nbytes <= INLINE_BYTES:
            return parcel.copy()
        claim = Claim(new_id())
        with self._transferring():
            depots = [self._depot(rank) for rank in ranks or range(len(self.info.hosts))]
            depot.deliver(self.remote.dial, depots, claim, parcel)
        return claim

    def download(self, rank: int, value: Parcel | Claim) -> Parcel:
        if isinstance(value, Parcel):
            return value
        with self._transferring():
            return depot.collect(self.remote.dial, self._depot(rank), value)

    @contextlib.contextmanager
    def _transferring(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.remote.call("check_hosts")  # a lost host is the better explanation
            raise TpunbError(
                f"The transfer broke off ({error}). %tpu_status shows whether every host is well; then try again."
            ) from None
