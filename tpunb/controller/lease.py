"""Which notebook may use the connection."""

from __future__ import annotations

from tpunb.model.errors import ConnectError, LeaseLostError
from tpunb.transport.peer import Peer


class Lease:
    """One session at a time holds the lease, for as long as one of its sockets is open. So a dead kernel frees it."""

    def __init__(self) -> None:
        self.session: str | None = None  # the latest, which may come back until another has taken its place
        self._holder = ""
        self._peers: set[Peer] = set()
        self._former_sessions: set[str] = set()

    @property
    def is_held(self) -> bool:
        return bool(self._peers)

    def take(self, peer: Peer, session: str, holder: str, takeover: bool) -> None:
        if session in self._former_sessions:
            raise self._taken_over()
        if session != self.session:
            if self._peers and not takeover:
                raise ConnectError(
                    f"This connection is in use by another notebook ({self._holder}). Run %tpu_disconnect "
                    "there, or take it over with --takeover."
                )
            self.leave()
            self.session, self._holder = session, holder
        self._peers.add(peer)
        peer.on_close = lambda: self._peers.discard(peer)

    def leave(self) -> None:
        """Ends the present session for good."""
        if self.session:
            self._former_sessions.add(self.session)
        self.session, self._peers = None, set()

    def check(self, peer: Peer) -> str:
        """The session that `peer` belongs to. Raises if that no longer holds the lease."""
        if peer not in self._peers or self.session is None:
            raise self._taken_over()
        return self.session

    def _taken_over(self) -> LeaseLostError:
        return LeaseLostError(
            f"Another notebook ({self._holder}) has taken this connection over. "
            "Take it back with %tpu_connect --name NAME --takeover."
        )
