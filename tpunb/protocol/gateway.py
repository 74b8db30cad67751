"""The messages between a notebook and its gateway, and the calls that a gateway makes to the controller through Ray."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from tpunb.model.hosts import Address
from tpunb.transport.identity import Identity
from tpunb.transport.messages import Call


@dataclass(frozen=True)
class JoinCluster:
    """The notebook's first message. The gateway answers with a `GatewayStep` at each step, and then a `JoinResult`."""

    address: str
    name: str  # the controller's name in Ray
    is_named: bool  # if the user chose the name, the controller may exist already, and outlives the notebook
    only_with_tpus: bool = False
    may_create: bool = True  # False when a gateway replaces one that has died


class GatewayStep(enum.Enum):
    """What a gateway is doing on its way to a controller."""

    LOADING = "loading Ray"
    JOINING = "joining the cluster"
    STARTING = "starting tpunb on the head node"


@dataclass(frozen=True)
class Contact:
    """How to reach a controller."""

    address: Address
    identity: Identity
    pid: int


@dataclass(frozen=True)
class FoundController:
    contact: Contact
    is_new: bool


@dataclass(frozen=True)
class OtherVersion:
    """The controller was started by a tpunb with other code, whose messages this one can't rely on."""

    description: str


@dataclass(frozen=True)
class NoTpus:
    pass


JoinResult = FoundController | OtherVersion | NoTpus


class KillController(Call[None]):
    """Has the gateway end the controller through Ray, which works on every version of tpunb."""


# Through Ray. `controller/actor.py` handles these.


class GetContact(Call[Contact | None]):
    """Gives None if the controller is ending."""


@dataclass(frozen=True)
class OpenTunnel(Call[str]):
    """Has the controller open a socket on the cluster for a notebook behind `ray://`. It gives the tunnel's key."""

    address: Address


@dataclass(frozen=True)
class WriteTunnel(Call[None]):
    key: str
    data: bytes


@dataclass(frozen=True)
class ReadTunnel(Call[bytes | None]):
    """Gives None if nothing came in time, and no bytes once the socket is closed."""

    key: str


@dataclass(frozen=True)
class CloseTunnel(Call[None]):
    key: str
