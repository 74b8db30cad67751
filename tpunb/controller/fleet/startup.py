"""The stages by which fresh workers become one slice."""

from __future__ import annotations

import asyncio
import dataclasses
import pickle
import secrets
import zlib
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from tpunb.cluster.doctor import checks
from tpunb.cluster.doctor.diagnostics import findings, to_reach
from tpunb.controller.fleet.rank_handle import RankHandle
from tpunb.model.errors import ConnectError
from tpunb.model.hosts import Host, ProcessConfig, SliceInfo
from tpunb.process.starting import SAME_HASHES

if TYPE_CHECKING:
    from tpunb.controller.fleet.fleet import Fleet

OUTPUT_LINES = 4000  # shown from the start of a cell's output, over all hosts
_MEGASCALE_PORT = "8081"
OnAll = Callable[[str, Callable[[RankHandle], Awaitable[Any]]], Awaitable[dict[RankHandle, Any]]]


def _environment(member: RankHandle, nodes: list[RankHandle], fleet: Fleet) -> dict[str, str | None]:
    """None removes a variable. Stale multislice values would hang the start."""
    count = fleet.wanted.num_slices
    values = (nodes[0].ip, _MEGASCALE_PORT, str(count), str(member.slice))
    names = ("COORDINATOR_ADDRESS", "PORT", "NUM_SLICES", "SLICE_ID")
    env = {f"MEGASCALE_{name}": value if count > 1 else None for name, value in zip(names, values)}
    return {**env, **SAME_HASHES, **fleet.wanted.env}


async def _check(nodes: list[RankHandle], greetings: dict[RankHandle, Any], on_all: OnAll) -> list[str]:
    """Returns warnings, and raises what would make the start hang or fail."""
    listening = await asyncio.gather(*(node.agent.call("listen") for node in nodes))

    async def try_ports(member: RankHandle) -> Any:
        return member.local or await member.agent.call("reach", to_reach(listening, member.position))

    unreachable = await on_all("Checking the hosts", try_ports)
    await asyncio.gather(*(node.agent.call("stop_listening") for node in nodes))
    facts = {n.position: dataclasses.replace(greetings[n]["facts"], unreachable=unreachable[n]) for n in nodes}
    # The notebook has the controller's Python and Ray, or Ray would have refused it.
    found = findings(facts, {"Python": checks.facts().versions["Python"]})
    if fatal := [finding.text for finding in found if finding.is_fatal]:
        raise ConnectError("\n".join(fatal[:10]))
    return [finding.text for finding in found]


async def start_workers(fleet: Fleet, on_all: OnAll) -> SliceInfo:
    assert fleet.reservation
    wanted, members, kind = fleet.wanted, fleet.members, fleet.reservation.slices[0].type
    nodes = sorted((member for member in members if member.local == 0), key=lambda member: member.position)
    count, per_node = len(members), len(members) // len(nodes)
    for member in members:
        member.loss, member.voter, member.last_lines = None, None, ()
        member.has_voter.clear()
    pythons = dict.fromkeys(members, wanted.python)
    if wanted.pip:
        stage = f"Installing {', '.join(wanted.pip)}"
        pythons = await on_all(stage, lambda m: m.agent.call("install", wanted.python, wanted.pip, wanted.env))
    settings = {"backend": wanted.backend, "head_lines": max(20, min(1000, OUTPUT_LINES // count))}
    settings["peers"] = ",".join(node.ip for node in nodes)
    greetings = await on_all(
        "Starting workers", lambda m: m.agent.call("spawn", pythons[m], _environment(m, nodes, fleet), settings)
    )
    warnings = await _check(nodes, greetings, on_all)
    ids = {
        m: (m.slice * kind.hosts + int(greetings[m]["process_id"] or m.worker_id)) * per_node + m.local for m in members
    }
    first = min(ids, key=ids.__getitem__)
    coordinator, start_id = (first.ip, greetings[first]["port"]), secrets.token_hex(16)

    def join(member: RankHandle) -> Awaitable[Any]:
        seat = ProcessConfig(member.ip, coordinator, ids[member], count, member.local, wanted.per_chip, kind, start_id)
        return member.agent.call("ask", "join", seat, fleet.secret)

    joined = await on_all(f"Starting {wanted.backend} on all hosts", join)
    if sorted(ranks := [answer.rank for answer, _ in joined.values()]) != list(range(count)):
        raise ConnectError(
            f"The {len(nodes)} hosts did not form one slice: their process indices are {ranks}. "
            "Check their TPU_* environment variables."
        )
    for member in members:
        member.rank = joined[member][0].rank
    members.sort(key=lambda member: member.rank)
    info = _describe(fleet, greetings, joined)
    # It lists every device and goes to every host, so it is packed once.
    packed = zlib.compress(pickle.dumps(info))

    async def adopt(member: RankHandle) -> str | None:
        warning = await member.agent.call("ask", "adopt", packed, fleet.address, fleet.secret)
        await member.has_voter.wait()
        return warning

    warnings += set(filter(None, (await on_all("Setting up the guard", adopt)).values()))
    return dataclasses.replace(info, warnings=tuple(warnings))


def _describe(fleet: Fleet, greetings: dict[RankHandle, Any], joined: dict[RankHandle, Any]) -> SliceInfo:
    assert fleet.reservation
    slices, kind = fleet.reservation.slices, fleet.reservation.slices[0].type
    numbers = {position: number for number, position in enumerate(dict.fromkeys(m.position for m in fleet.members))}
    hosts, devices = [], []
    for member in fleet.members:
        greeting, (answer, bulk_port), host = greetings[member], joined[member], numbers[member.position]
        hosts.append(
            Host(host, member.rank, member.worker_id, greeting["facts"].hostname, member.ip, greeting["pid"], bulk_port)
        )
        for position, device in enumerate(answer.devices, member.local):
            coords, core = (device.coords, device.core) if device.coords else kind.locate(host % kind.hosts, position)
            devices.append(dataclasses.replace(device, host=host, coords=coords, core=core, slice=member.slice))
    return SliceInfo(
        ",".join(found.name for found in slices),
        kind,
        slices[0].simulated,
        answer.framework,
        tuple(hosts),
        tuple(devices),
        fleet.wanted.name,
        slice_count=len(slices),
        backend=fleet.wanted.backend,
        stand_in=answer.stand_in,
    )
