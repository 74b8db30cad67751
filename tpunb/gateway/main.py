"""The Ray driver of one connection, in a process of its own beside the notebook.

Ray's settings and token are global to a process, its start can't be interrupted, and it ends a
driver that loses its cluster. None of that may happen to a kernel.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import socket
import sys
import tempfile
import threading
import time
from typing import Any

import ray

from tpunb.cluster import shipping
from tpunb.cluster.reserve import may_autoscale
from tpunb.model.errors import ConnectError
from tpunb.protocol.requests import GatewayStep
from tpunb.transport.link import Link

NAMESPACE = "tpunb"


def _join(address: str) -> None:
    try:
        ray.init(address, namespace=NAMESPACE, log_to_driver=False, logging_level="ERROR")
    except Exception as error:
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


def _controller(name: str | None) -> tuple[Any, Any, bool]:
    """The actor, how to reach it, and whether it is new."""
    for _ in range(50 if name else 0):
        try:
            actor = ray.get_actor(f"connection {name}")
        except ValueError:
            break
        with contextlib.suppress(ray.exceptions.RayError):
            if contact := ray.get(actor.call.remote("contact"), timeout=10):
                return actor, contact, False
        time.sleep(0.2)  # it is starting or ending
    options = {"name": f"connection {name}", "lifetime": "detached"} if name else {}
    # On the head node, whose loss would end the cluster anyway.
    actor = shipping.create_actor(
        "tpunb.controller.actor",
        "Controller",
        resources={"node:__internal_head__": 0.001},
        max_concurrency=256,
        **options,
    )
    return actor, ray.get(actor.call.remote("contact")), True


def _carry(actor: Any, sock: socket.socket) -> None:
    """Joins a local socket to one that the controller opens on the cluster."""

    def tunnel(*args: Any) -> Any:
        return ray.get(actor.call.remote("tunnel", *args))

    def downstream(key: str) -> None:
        with contextlib.suppress(Exception):
            while (data := tunnel("read", key)) != b"":
                sock.sendall(data or b"")
        with contextlib.suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)

    link = Link(sock)
    with contextlib.suppress(Exception), contextlib.closing(link):
        key = tunnel("open", link.receive())
        threading.Thread(target=downstream, args=(key,), daemon=True).start()
        try:
            while data := link.read_some():
                tunnel("write", key, data)
        finally:
            tunnel("close", key)


def _open_tunnel(actor: Any, directory: str) -> str:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path := os.path.join(directory, "tunnel"))
    listener.listen()

    def accept() -> None:
        while True:
            threading.Thread(target=_carry, args=(actor, listener.accept()[0]), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    return path


def _serve(notebook: Link, directory: str) -> None:
    address, name, only_with_tpus = notebook.receive()

    def announce(step: GatewayStep) -> None:
        notebook.send(step)
        notebook.receive()

    try:
        announce(GatewayStep.JOINING)
        _join(address)
        if only_with_tpus and not ray.cluster_resources().get("TPU") and not may_autoscale():
            notebook.send(None)
            return
        announce(GatewayStep.STARTING)
        actor, contact, is_new = _controller(name)
        tunnel = _open_tunnel(actor, directory) if address.startswith("ray://") else None
        notebook.send((*contact, tunnel, is_new))
    except ConnectError as error:
        notebook.send(error)
    except Exception as error:
        notebook.send(ConnectError(f"Can't start tpunb on the cluster at {address}: {error}"))
    notebook.receive()  # until the notebook hangs up


def main() -> None:
    directory = tempfile.mkdtemp(prefix="tpunb-")
    parent = os.getppid()

    def end() -> None:
        shutil.rmtree(directory, ignore_errors=True)
        os._exit(0)

    def watch_parent() -> None:  # a child that the kernel forked would keep the socket open
        while os.getppid() == parent:
            time.sleep(0.5)
        end()

    threading.Thread(target=watch_parent, daemon=True).start()
    with contextlib.suppress(ConnectionError):
        _serve(Link(socket.socket(fileno=int(sys.argv[1]))), directory)
    threading.Timer(3, end).start()
    ray.shutdown()
    end()


if __name__ == "__main__":
    main()
