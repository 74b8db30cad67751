"""The notebook's end of sockets that are carried over Ray calls, for a notebook behind `ray://`.

TLS runs from the notebook to the far end, so the gateway and Ray see only encrypted bytes. `controller/tunnel.py` has
the cluster's end.
"""

from __future__ import annotations

import contextlib

from tpunb.cluster.shipping import Actor
from tpunb.process.background import start_thread
from tpunb.process.log import logger
from tpunb.protocol.gateway import CloseTunnel, OpenTunnel, ReadTunnel, WriteTunnel
from tpunb.transport.door import Door
from tpunb.transport.link import Link


def serve_tunnels(door: Door, controller: Actor) -> None:
    """Joins each socket that comes through the door to the address that its first message names."""
    while sock := door.accept():
        start_thread("tunnel", _carry, Link(sock), controller)


def _carry(link: Link, controller: Actor) -> None:
    try:
        with contextlib.closing(link):
            key = controller.ask(OpenTunnel(link.receive()))
            start_thread("tunnel", _carry_back, link, controller, key)
            try:
                while data := link.read_some():
                    controller.ask(WriteTunnel(key, data))
            finally:
                controller.ask(CloseTunnel(key))
    except Exception as error:  # the notebook sees its socket close, and opens another
        logger.warning("A tunnel broke: %r", error)


def _carry_back(link: Link, controller: Actor, key: str) -> None:
    try:
        while (data := controller.ask(ReadTunnel(key))) != b"":
            link.sock.sendall(data or b"")
    except Exception as error:
        logger.warning("A tunnel broke: %r", error)
    finally:
        link.hang_up()
