"""Calls to the controller, which are repeated if the network drops."""

from __future__ import annotations

import getpass
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from tpunb.model.errors import ConnectError, TpunbError
from tpunb.model.hosts import Address
from tpunb.process.log import logger
from tpunb.protocol.notebook import Attach
from tpunb.protocol.requests import new_id
from tpunb.transport.link import Link
from tpunb.transport.messages import Call

RECONNECT_SECONDS = 40.0
_QUICK_ANSWER_SECONDS = 15.0
Result = TypeVar("Result")


class Remote:
    """Any thread may call. A call has a link to itself while it lasts, so one thread never waits for another's."""

    def __init__(self, dial: Callable[[Address], Link], controller: Address, takeover: bool = False) -> None:
        self.dial = dial  # also reaches the hosts' blob stores
        self.session_id = new_id()
        self._controller = controller
        self._lock = threading.Lock()  # guards the three fields below
        self._idle: list[Link] = []
        self._busy: set[Link] = set()
        self._is_closed = False
        self._idle.append(self._attach(takeover))

    def call(
        self, call: Call[Result], patience: float = RECONNECT_SECONDS, is_slow: bool = False, quiet: bool = False
    ) -> Result:
        """Makes a call, and returns its result.

        A broken link is replaced for up to `patience` seconds. A long silence counts as a broken link, unless the call
        `is_slow`. With `quiet`, for a thread that the user isn't waiting for, nothing is printed meanwhile.
        """
        failed_at: float | None = None
        while True:
            try:
                return self._call_once(call, patience if is_slow else min(patience, _QUICK_ANSWER_SECONDS))
            except OSError as error:
                self._check_open()
                if failed_at is None:
                    logger.warning("The call %s failed: %r", type(call).__name__, error)
                    failed_at = time.monotonic()
                if isinstance(error, ConnectionRefusedError) or time.monotonic() - failed_at >= patience:
                    raise ConnectError(
                        f"The connection to the slice is lost ({error}): its cluster has ended, released it or can't "
                        "be reached. Run %tpu_connect again."
                    ) from None
                if isinstance(error, TimeoutError) and not quiet:
                    print(f"Waiting up to {patience:g} s for the cluster to answer.", file=sys.stderr)
            self._close_idle_links()  # they are probably broken too
            time.sleep(0.3)

    def _call_once(self, call: Call[Result], seconds: float) -> Result:
        link = self._take_link()
        is_usable = False  # after any error but the controller's own, it may be in the middle of a message
        try:
            link.sock.settimeout(seconds)
            result = link.call(call)
            is_usable = True
            return result
        except TpunbError:
            is_usable = True
            raise
        finally:
            self._give_back(link, is_usable)

    def _take_link(self) -> Link:
        self._check_open()
        with self._lock:
            link = self._idle.pop() if self._idle else None
        link = link or self._attach(takeover=False)
        with self._lock:
            self._busy.add(link)
            if self._is_closed:
                link.hang_up()
        return link

    def _give_back(self, link: Link, is_usable: bool) -> None:
        with self._lock:
            self._busy.discard(link)
            if is_usable and not self._is_closed:
                return self._idle.append(link)
        link.close()

    def _attach(self, takeover: bool) -> Link:
        link = self.dial(self._controller)
        holder = f"process {os.getpid()} of {getpass.getuser()} on {socket.gethostname()}"
        try:
            link.sock.settimeout(_QUICK_ANSWER_SECONDS)
            link.call(Attach(self.session_id, holder, takeover))
        except BaseException:
            link.close()
            raise
        return link

    def _check_open(self) -> None:
        if self._is_closed:
            raise ConnectError(
                "This connection is closed. Run %tpu_connect, or tpunb.connect(), for a new one."
            ) from None

    def _close_idle_links(self) -> None:
        with self._lock:
            links, self._idle = self._idle, []
        for link in links:
            link.close()

    def close(self) -> None:
        """Closes all links. Calls that other threads are making fail."""
        with self._lock:
            self._is_closed = True
            for link in self._busy:
                link.hang_up()
        self._close_idle_links()
