"""The Ray driver of one connection, in a process of its own beside the notebook.

Ray's settings and token are global to a process, its start can't be interrupted, and it ends a driver that loses its
cluster. None of that may happen to a kernel. The controller doesn't depend on the gateway, which can be replaced.
"""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import threading
import time
from typing import NoReturn

import ray

from tpunb.cluster.autoscaling import may_autoscale
from tpunb.cluster.shipping import Actor
from tpunb.gateway.tunnel import serve_tunnels
from tpunb.model.errors import ConnectError
from tpunb.process import log
from tpunb.process.background import log_errors, start_thread
from tpunb.process.entry_points import CONTROLLER
from tpunb.process.source import build
from tpunb.protocol.gateway import (
    FoundController,
    GatewayStep,
    GetContact,
    JoinCluster,
    JoinResult,
    KillController,
    NoTpus,
    OtherVersion,
)
from tpunb.transport.door import Door
from tpunb.transport.identity import Identity
from tpunb.transport.link import Link
from tpunb.transport.messages import FrameKind

NAMESPACE = "tpunb"
_SETTLE_SECONDS = 10.0  # for a controller that is starting or ending
_EXIT_SECONDS = 3.0


class Gateway:
    """Joins the cluster for one notebook, and then waits for the notebook's orders and for its end."""

    def __init__(self, notebook: Link, tunnel_door: Door) -> None:
        self._notebook, self._tunnel_door = notebook, tunnel_door
        self._controller: Actor | None = None
        self._ends_with_notebook = False
        self._ending = threading.Lock()

    def run(self) -> NoReturn:
        start_thread("parent", self._end_when_orphaned, os.getppid())
        try:
            self._join_and_tell(self._notebook.receive())
            while isinstance(self._notebook.receive(), KillController):
                assert self._controller
                self._controller.kill()
                self._notebook.send(None)
        except ConnectionError:
            log.logger.info("The notebook has hung up.")
        self._end()

    def _end_when_orphaned(self, parent: int) -> None:
        """A child that the kernel forked would keep the notebook's socket open after the kernel's death."""
        while os.getppid() == parent:
            time.sleep(0.5)
        self._end()

    def _end_when_hung_up_on(self) -> None:
        """Ends a controller that is still starting if the user interrupts. The main thread is waiting for it then."""
        with contextlib.suppress(ConnectionError):  # which is a hang-up too
            if self._notebook.sock.recv(1, socket.MSG_PEEK):
                return
        self._end()

    def _end(self) -> NoReturn:
        self._ending.acquire()  # only one thread goes on from here
        threading.Timer(_EXIT_SECONDS, os._exit, [0]).start()
        with log_errors("leaving the cluster"):
            if self._controller and self._ends_with_notebook:
                self._controller.kill()
            ray.shutdown()
        os._exit(0)

    def _join_and_tell(self, order: JoinCluster) -> None:
        try:
            self._notebook.send(self._join(order))
        except ConnectError as error:
            self._notebook.send(error, FrameKind.ERROR)
        except Exception as error:
            log.logger.exception("Can't start the controller.")
            message = f"Can't start tpunb on the cluster at {order.address}: {error}"
            self._notebook.send(ConnectError(message), FrameKind.ERROR)

    def _join(self, order: JoinCluster) -> JoinResult:
        self._notebook.send(GatewayStep.JOINING)
        _init_ray(order.address)
        if order.only_with_tpus and not ray.cluster_resources().get("TPU") and not may_autoscale():
            return NoTpus()
        self._notebook.send(GatewayStep.STARTING)
        self._ends_with_notebook = not order.is_named
        result = self._find_controller(order) if order.is_named or not order.may_create else None
        if result is None and not order.may_create:
            raise ConnectError("The connection has ended. Run %tpu_connect again.")
        result = result or self._create_controller(order)
        assert self._controller
        start_thread("tunnels", serve_tunnels, self._tunnel_door, self._controller)
        return result

    def _find_controller(self, order: JoinCluster) -> FoundController | OtherVersion | None:
        deadline = time.monotonic() + _SETTLE_SECONDS
        while time.monotonic() < deadline and (actor := Actor.find(f"connection {order.name}")):
            try:
                theirs = actor.build(_SETTLE_SECONDS)
                self._controller = actor
                if theirs != build():
                    return OtherVersion(theirs or "an earlier version of tpunb")
                if contact := actor.ask(GetContact(), _SETTLE_SECONDS):
                    return FoundController(contact, is_new=False)
            except ray.exceptions.RayError as error:
                log.logger.info("The controller is starting or ending: %s", error)
            time.sleep(0.2)
        return None

    def _create_controller(self, order: JoinCluster) -> FoundController:
        start_thread("notebook", self._end_when_hung_up_on)
        self._controller = Actor.create(
            CONTROLLER,
            Identity.create(),
            name=f"connection {order.name}",
            lifetime="detached",
            resources={"node:__internal_head__": 0.001},  # on the head node, whose loss would end the cluster anyway
            max_concurrency=256,
        )
        contact = self._controller.ask(GetContact())
        assert contact
        return FoundController(contact, is_new=True)


def _init_ray(address: str) -> None:
    try:
        ray.init(address, namespace=NAMESPACE, log_to_driver=False, logging_level="ERROR")
    except Exception as error:
        log.logger.exception("Ray could not attach.")
        text = f"{type(error).__name__}: {error}"
        if "authenticat" in text.lower() or "token" in text.lower():
            raise ConnectError(
                f"The Ray cluster at {address} needs a token that this notebook lacks. Put the right one in "
                "RAY_AUTH_TOKEN, in the file that RAY_AUTH_TOKEN_PATH names or in ~/.ray/auth_token (Ray looks "
                "in that order), and set RAY_AUTH_MODE as the cluster has it."
            ) from None
        raise ConnectError(
            f"Ray could not attach to {address}. {text.strip()[-600:]}\nThe notebook needs the cluster's versions "
            "of Ray and Python. From a machine outside the cluster, use ray://HOST:10001."
        ) from None


def main() -> None:
    log.send_to(lambda record: print(record, file=sys.stderr, flush=True))  # the notebook logs all that this prints
    notebook, tunnel_door = map(int, sys.argv[1:])
    Gateway(Link(socket.socket(fileno=notebook)), Door.inherited(tunnel_door)).run()
