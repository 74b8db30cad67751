"""The notebook's hold on its gateway process. `gateway/main.py` is that process."""

from __future__ import annotations

import contextlib
import dataclasses
import select
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from typing import IO

from tpunb.model.errors import ConnectError
from tpunb.model.hosts import Address
from tpunb.model.options import START_SECONDS
from tpunb.process import log
from tpunb.process.background import start_thread
from tpunb.process.entry_points import GATEWAY
from tpunb.protocol.gateway import GatewayStep, JoinCluster, JoinResult, KillController
from tpunb.transport.door import Door
from tpunb.transport.identity import Identity
from tpunb.transport.link import Link

_REJOIN_SECONDS = 30.0


class Gateway:
    """Starts the process at once, so that it can import Ray while the cluster is still starting."""

    def __init__(self, env: dict[str, str]) -> None:
        # Under `uv run`, or with a hook, Ray would send this directory and this interpreter to the cluster.
        self.env = {name: value for name, value in env.items() if name != "RAY_RUNTIME_ENV_HOOK"}
        self.env["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
        self._joined: JoinCluster | None = None
        self._is_closed = False
        self._replacing = threading.Lock()
        self._start()

    def _start(self) -> None:
        (ours, theirs), (our_door, their_door) = socket.socketpair(), socket.socketpair()
        with theirs, their_door:
            descriptors = theirs.fileno(), their_door.fileno()
            self._process = subprocess.Popen(
                GATEWAY.command(*map(str, descriptors)),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=self.env,
                pass_fds=descriptors,
                start_new_session=True,  # out of reach of the kernel's Ctrl-C
            )
        self._link, self._tunnel_door = Link(ours), Door(our_door)
        assert self._process.stdout
        start_thread("gateway", _log_output, self._process.stdout)

    def join(self, order: JoinCluster, seconds: float, tell: Callable[[str], None]) -> JoinResult:
        """Has the gateway join a cluster.

        Ray gets `seconds` to accept it. `tell` often hears what is being waited for.
        """
        answer: GatewayStep | JoinResult = GatewayStep.LOADING
        try:
            self._link.send(order)
            while isinstance(answer, GatewayStep):
                limit = seconds if answer is GatewayStep.JOINING else max(seconds, START_SECONDS)
                self._wait_for_answer(answer, order.address, limit, tell)
                answer = self._link.receive()
        except ConnectionError:
            raise ConnectError(
                f"Ray crashed while attaching to {order.address}. Check that `ray.init({order.address!r})` works in "
                "this environment. %tpu_logs --internal has its last output."
            ) from None
        self._joined = order
        return answer

    def _wait_for_answer(self, step: GatewayStep, address: str, seconds: float, tell: Callable[[str], None]) -> None:
        deadline = time.monotonic() + seconds
        tell(step.value)
        while not select.select([self._link.sock], [], [], 0.1)[0]:
            tell(step.value)
            if time.monotonic() > deadline:
                raise ConnectError(_explain_lateness(step, address, seconds))

    def dial(self, address: Address, identity: Identity) -> Link:
        """Opens a link to a process of the cluster: directly, or behind `ray://` through the gateway."""
        if not (self._joined and self._joined.address.startswith("ray://")):
            return Link.dial(address, identity)
        self._replace_if_dead(self._joined)
        sock = self._tunnel_door.knock()
        Link(sock).send(address)
        return Link.secure(sock, identity)

    def _replace_if_dead(self, order: JoinCluster) -> None:
        with self._replacing:
            if self._process.poll() is None or self._is_closed:
                return
            log.logger.warning("The gateway has ended with status %s. Starting another.", self._process.returncode)
            self._stop()
            self._start()
            try:
                self.join(dataclasses.replace(order, may_create=False), _REJOIN_SECONDS, tell=lambda _: None)
            except BaseException:
                self._process.kill()  # so that the next call tries again
                self._process.wait()
                raise

    def kill_controller(self) -> None:
        self._link.call(KillController())

    def close(self) -> None:
        self._is_closed = True
        self._stop()

    def _stop(self) -> None:
        self._link.close()
        self._tunnel_door.close()
        with contextlib.suppress(subprocess.TimeoutExpired):  # it is ended below
            self._process.wait(4 if self._joined else 0.2)
        self._process.kill()
        self._process.wait()


def _log_output(output: IO[bytes]) -> None:
    with output:
        for line in output:
            log.keep(f"gateway: {line.decode(errors='replace').rstrip()[:2000]}")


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
