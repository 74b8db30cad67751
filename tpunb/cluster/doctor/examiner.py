"""The calls with which hosts check each other, and the actor that answers them for `tpunb doctor`.

An agent answers the calls about ports too, before each start.
"""

from __future__ import annotations

import dataclasses
import os
from dataclasses import dataclass

from tpunb.cluster.doctor import checks, probing
from tpunb.cluster.doctor.facts import HostFacts
from tpunb.model.hosts import Address
from tpunb.process.machine.oom import RAY_MONITOR_VARIABLE
from tpunb.transport.messages import Call, handles


class ListenOnPorts(Call[list[Address]]):
    """Has a host listen where its runtime will. It gives those addresses."""


@dataclass(frozen=True)
class TryPorts(Call[tuple[str, ...]]):
    """Gives a description of each target that the host can't reach."""

    targets: list[Address]


class StopListening(Call[None]):
    pass


@dataclass(frozen=True)
class Examine(Call[HostFacts]):
    targets: list[Address]
    python: str | None


class Examiner:
    def __init__(self, ip: str) -> None:
        self._ports = checks.Ports(ip)

    @handles(ListenOnPorts)
    def listen_on_ports(self, _: ListenOnPorts) -> list[Address]:
        return self._ports.listen()

    @handles(Examine)
    def examine(self, message: Examine) -> HostFacts:
        unreachable = checks.unreachable(message.targets)
        facts, is_monitored = examine_this_host(message.python), os.environ.get(RAY_MONITOR_VARIABLE) != "0"
        return dataclasses.replace(facts, unreachable=unreachable, has_memory_monitor=is_monitored)


def examine_this_host(python: str | None) -> HostFacts:
    facts = checks.facts(python=python)
    failed_hooks = probing.probe(probing.of_host(facts.framework), python)
    return dataclasses.replace(facts, holders=checks.holders(), failed_hooks=failed_hooks)
