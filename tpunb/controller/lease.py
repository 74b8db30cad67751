"""Which notebook may use the connection."""

from __future__ import annotations

import time

from tpunb.model.errors import ConnectError
from tpunb.transport.peer import Peer


class Lease:
    """Held while one of the holder's sockets is open, so a dead kernel gives it up at once."""

    def __init__(self) -> None:
        self.session: str | None = None
        self.held_at = time.monotonic()
        self._holder = ""
        self._peers: set[Peer] = set()
        self._ousted: set[str] = set()

    @property
    def is_held(self) -> bool:
        return bool(self._peers)

    def take(self, peer: Peer, session: str, holder: str, takeover: bool) -> None:
        if session in self._ousted:
            raise self._taken_over()
        if session != self.session:
            if self._peers and not takeover:
                raise ConnectError(
                    f"This connection is in use by another notebook ({self._holder}). Run %tpu_disconnect "
                    "there, or take it over with --takeover."
                )
            self._ousted |= {self.session} if self.session else set()
            self.session, self._holder, self._peers = session, holder, set()
        self._peers.add(peer)
        peer.on_close = lambda: self.let_go(peer)

    def let_go(self, peer: Peer | None = None) -> None:
        self._peers = self._peers - {peer} if peer else set()
        self.held_at = time.monotonic()

    def check(self, peer: Peer) -> str:
        if peer not in self._peers or self.session is None:
            raise self._taken_over()
        return self.session

    def _taken_over(self) -> ConnectError:
        return ConnectError(
            f"Another notebook ({self._holder}) has taken this connection over. "
            "Take it back with %tpu_connect --name NAME --takeover."
        )
