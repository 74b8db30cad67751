"""Calls to the controller, and the gateway process that found it."""

from __future__ import annotations

import contextlib
import getpass
import os
import select
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Callable
from typing import Any

from tpunb.model.errors import ConnectError
from tpunb.model.hosts import Address
from tpunb.model.options import START_SECONDS
from tpunb.process.starting import module_command
from tpunb.protocol.requests import GatewayStep
from tpunb.transport.link import Link

RECONNECT_SECONDS = 40.0


def _explain_lateness(step: GatewayStep, address: str, seconds: float) -> str:
    if step is GatewayStep.JOINING:
        return (
            f"Something answers at {address}, but Ray did not attach to it within {seconds:g} s. Check that "
            "it is Ray's port (6379, or 10001 with ray://), or allow longer with --timeout SECONDS."
        )
    return (
        f"Can't attach to {address}: {step.value} did not finish within {seconds:g} s. Check that this machine and "
        "the head node are not out of memory, or allow longer with --timeout SECONDS."
    )


class Gateway:
    def __init__(self, env: dict[str, str]) -> None:
        # Under `uv run`, or with a hook, Ray would send this directory and this interpreter to the cluster.
        env = {name: value for name, value in env.items() if name != "RAY_RUNTIME_ENV_HOOK"}
        env["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                module_command("tpunb.gateway.main", str(theirs.fileno())),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=env,
                pass_fds=(theirs.fileno(),),
                start_new_session=True,  # out of reach of the kernel's Ctrl-C
            )
        self._link = Link(ours)
        self._joined = False

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def join(
        self, address: str, name: str | None, only_with_tpus: bool, seconds: float, tell: Callable[[str], None]
    ) -> Any:
        """Ray gets `seconds` to accept the gateway. `tell` is called often, with what is being waited for."""
        answer: Any = GatewayStep.LOADING
        try:
            self._link.send((address, name, only_with_tpus))
            while isinstance(step := answer, GatewayStep):
                limit = seconds if step is GatewayStep.JOINING else max(seconds, START_SECONDS)
                deadline = time.monotonic() + limit
                tell(step.value)
                while not select.select([self._link.sock], [], [], 0.1)[0]:
                    tell(step.value)
                    if time.monotonic() > deadline:
                        raise ConnectError(_explain_lateness(step, address, limit))
                answer = self._link.receive()
                if isinstance(answer, GatewayStep):
                    self._link.send(None)  # it waits for this, so that no message hides in the buffer from `select`
        except ConnectionError:
            raise ConnectError(
                f"Ray crashed while attaching to {address}. Check that `ray.init({address!r})` works in this "
                "environment."
            ) from None
        if isinstance(answer, ConnectError):
            raise answer
        self._joined = True
        return answer

    def close(self) -> None:
        self._link.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(4 if self._joined else 0.2)
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0.5)
        self._process.kill()
        self._process.wait()


class Remote:
    """Any thread may call. Every method of the controller can be repeated, so a lost answer is asked for again."""

    def __init__(self, gateway: Gateway, address: Address, secret: bytes, tunnel: str | None, takeover: bool) -> None:
        self.gateway = gateway
        self._address, self._secret, self._tunnel = address, secret, tunnel
        self._session = uuid.uuid4().hex
        self._idle: list[Link] = []
        self._closed = False
        self._anchor = self._attach(takeover)  # holds the lease

    def dial(self, address: Address) -> Link:
        return Link.dial(address, self._secret, self._tunnel)

    def _attach(self, takeover: bool = False) -> Link:
        link = self.dial(self._address)
        holder = f"process {os.getpid()} of {getpass.getuser()} on {socket.gethostname()}"
        try:
            _exchange(link, "attach", (self._session, holder, takeover), RECONNECT_SECONDS)
        except BaseException:
            link.close()
            raise
        return link

    def call(self, method: str, *args: Any, patience: float = RECONNECT_SECONDS, at_once: bool = True) -> Any:
        """`at_once` says that the method answers quickly, so that a long silence means a broken link."""
        failed_at: float | None = None
        while not self._closed:
            try:
                if failed_at is not None:
                    self._drop_links()
                    self._anchor = self._attach()
                return self._call_once(method, args, min(patience, 15) if at_once else patience)
            except OSError as error:
                failed_at = failed_at or time.monotonic()
                gone = isinstance(error, ConnectionRefusedError) or (self._tunnel and not self.gateway.is_alive)
                if gone or time.monotonic() - failed_at >= patience:
                    raise ConnectError(
                        f"The connection to the slice is lost ({error}): its cluster has ended, released it or can't "
                        "be reached. Run %tpu_connect again."
                    ) from None
                if isinstance(error, TimeoutError):
                    print(f"Waiting up to {patience:g} s for the cluster to answer.", file=sys.stderr)
                time.sleep(0.3)
        raise ConnectError("This connection is closed. Run %tpu_connect, or tpunb.connect(), for a new one.")

    def _call_once(self, method: str, args: tuple, seconds: float) -> Any:
        try:
            link = self._idle.pop()
        except IndexError:
            link = self._attach()
        try:
            result = _exchange(link, method, args, seconds)
        except BaseException:
            link.close()  # it may be in the middle of a message
            raise
        self._idle.append(link)
        return result

    def _drop_links(self) -> None:
        links, self._idle = self._idle, []
        for link in (*links, self._anchor):
            link.close()

    def close(self) -> None:
        self._closed = True
        self._drop_links()
        self.gateway.close()


def _exchange(link: Link, method: str, args: tuple, seconds: float) -> Any:
    link.sock.settimeout(seconds)
    link.send((0, method, args))
    _, kind, value = link.receive()
    if kind == "raise":
        raise value
    return value
