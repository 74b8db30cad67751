"""The stages by which fresh workers become one slice."""

from __future__ import annotations

import dataclasses
import pickle
import platform
import re
import secrets
import zlib

from tpunb.backends.base import Joined
from tpunb.cluster.doctor.diagnostics import findings, to_reach
from tpunb.cluster.doctor.examiner import ListenOnPorts, StopListening, TryPorts
from tpunb.cluster.slices import FoundSlice
from tpunb.controller.fleet.rank_handle import RankHandle
from tpunb.controller.fleet.stages import Stages
from tpunb.model.errors import ConnectError
from tpunb.model.hosts import Address, Host, ProcessConfig, SliceInfo
from tpunb.model.options import ConnectOptions
from tpunb.process.environment import SAME_HASHES
from tpunb.protocol.hosts import Greeting, InstallPackages, JoinSlice, SpawnWorker, TakePlace
from tpunb.transport.identity import Identity

OUTPUT_LINES = 4000  # shown from the start of a cell's output, over all hosts
_MEGASCALE_PORT = "8081"


class Startup:
    """One start of all workers. It sorts `ranks` in place, once the framework has numbered them."""

    def __init__(
        self, ranks: list[RankHandle], slices: list[FoundSlice], options: ConnectOptions, stages: Stages
    ) -> None:
        self._ranks, self._slices, self._options, self._stages = ranks, slices, options, stages
        self._type = slices[0].type
        # The first process of each node stands for that node.
        self._nodes = sorted((handle for handle in ranks if handle.local == 0), key=lambda handle: handle.position)
        self._start_id = secrets.token_hex(16)
        self._warnings: list[str] = []  # of the checks so far. One of them may explain why a later stage fails

    async def start_workers(self, controller: Address, identity: Identity) -> SliceInfo:
        try:
            return await self._start_workers(controller, identity)
        except ConnectError as error:
            causes = (f"This may be the cause: {warning}" for warning in self._warnings)
            raise ConnectError("\n".join([str(error), *causes])) from None

    async def _start_workers(self, controller: Address, identity: Identity) -> SliceInfo:
        if self._options.hbm and not self._slices[0].simulated:
            raise ConnectError(
                f"--hbm is for a simulation, and {self._slices[0].name} is a real {self._type.name}, whose chips have "
                "the memory that they have. Leave --hbm out, or use --simulate TYPE."
            )
        for handle in self._ranks:
            handle.forget_worker()
        greetings = await self._spawn(await self._install())
        self._warnings = await self._check(greetings)
        info = self._describe(greetings, await self._join(greetings))
        # The description lists every device and goes to every host, so it is packed only once.
        message = TakePlace(zlib.compress(pickle.dumps(info)), controller, identity)

        async def take_place(handle: RankHandle) -> str | None:
            warning = await handle.ask(message)
            await handle.has_voter.wait()
            return warning

        guard_warnings = await self._stages.on_all("Setting up the guard", take_place)
        self._warnings += {warning for warning in guard_warnings.values() if warning}
        return dataclasses.replace(info, warnings=tuple(self._warnings))

    async def _install(self) -> dict[RankHandle, str | None]:
        """Returns the interpreter of each worker. None stands for its agent's own."""
        options = self._options
        if not options.pip:
            return dict.fromkeys(self._ranks, options.python)
        without_passwords = (re.sub(r"://[^/@]*@", "://…@", package) for package in options.pip)
        message = InstallPackages(options.python, options.pip, options.env)
        return {**await self._stages.on_all(f"Installing {', '.join(without_passwords)}", lambda h: h.ask(message))}

    async def _spawn(self, pythons: dict[RankHandle, str | None]) -> dict[RankHandle, Greeting]:
        peers = tuple(node.ip for node in self._nodes)
        head_lines = max(20, min(1000, OUTPUT_LINES // len(self._ranks)))

        async def spawn(handle: RankHandle) -> Greeting:
            env = self._environment(handle)
            return await handle.ask(SpawnWorker(self._options.backend, pythons[handle], env, peers, head_lines))

        return await self._stages.on_all("Starting workers", spawn)

    def _environment(self, handle: RankHandle) -> dict[str, str | None]:
        multislice: dict[str, str | None] = {
            "MEGASCALE_COORDINATOR_ADDRESS": self._nodes[0].ip,
            "MEGASCALE_PORT": _MEGASCALE_PORT,
            "MEGASCALE_NUM_SLICES": str(len(self._slices)),
            "MEGASCALE_SLICE_ID": str(handle.slice),
        }
        # Values from the node's own environment would hang the start. Those in its metadata can only be overridden.
        if len(self._slices) == 1 and not self._slices[0].is_part_of_multislice:
            multislice = dict.fromkeys(multislice)
        return {**multislice, **SAME_HASHES, **self._options.env}

    async def _check(self, greetings: dict[RankHandle, Greeting]) -> list[str]:
        """Returns warnings, and raises what would make the start hang or fail."""
        stage = "Checking the hosts"

        async def listen(handle: RankHandle) -> list[Address]:
            return [] if handle.local else await handle.ask(ListenOnPorts())

        ports = await self._stages.on_all(stage, listen)
        listening = [ports[node] for node in self._nodes]

        async def try_ports(handle: RankHandle) -> tuple[str, ...]:
            return () if handle.local else await handle.ask(TryPorts(to_reach(listening, handle.position)))

        unreachable = await self._stages.on_all(stage, try_ports)
        await self._stages.on_all(stage, lambda handle: handle.ask(StopListening()))
        facts = {
            node.position: dataclasses.replace(greetings[node].facts, unreachable=unreachable[node])
            for node in self._nodes
        }
        # The notebook has the controller's Python and Ray, or Ray would have refused it.
        found = findings(facts, {"Python": platform.python_version()})
        if fatal := [finding.text for finding in found if finding.is_fatal]:
            raise ConnectError("\n".join(fatal[:10]))
        return [finding.text for finding in found]

    async def _join(self, greetings: dict[RankHandle, Greeting]) -> dict[RankHandle, Joined]:
        """Starts the framework everywhere, and gives each handle the rank that the framework has chosen."""
        count, per_node = len(self._ranks), len(self._ranks) // len(self._nodes)

        def number(handle: RankHandle, host: int | None = None) -> int:
            node = handle.slice * self._type.hosts + (handle.worker_id if host is None else host)
            return node * per_node + handle.local

        first = min(self._ranks, key=number)
        coordinator = first.ip, greetings[first].free_port

        async def join(handle: RankHandle) -> Joined:
            cpu_rank = number(handle, greetings[handle].simulated_host)
            place = handle.ip, coordinator, number(handle), cpu_rank, count, handle.local
            config = ProcessConfig(*place, self._options.per_chip, self._type, self._start_id, self._options.hbm)
            return await handle.ask(JoinSlice(config))

        joined = await self._stages.on_all(f"Starting {self._options.backend} on all hosts", join)
        numbers = [answer.rank for answer in joined.values()]
        if sorted(numbers) != list(range(count)):
            raise ConnectError(
                f"The {len(self._nodes)} hosts did not form one slice: their process indices are {numbers}. "
                "Check their TPU_* environment variables."
            )
        for handle, answer in joined.items():
            handle.rank = answer.rank
        self._ranks.sort(key=lambda handle: handle.rank)
        return joined

    def _describe(self, greetings: dict[RankHandle, Greeting], joined: dict[RankHandle, Joined]) -> SliceInfo:
        positions = dict.fromkeys(handle.position for handle in self._ranks)
        host_numbers = {position: number for number, position in enumerate(positions)}
        hosts, devices = [], []
        for handle in self._ranks:
            greeting, host, (ip, blob_port) = greetings[handle], host_numbers[handle.position], handle.blob_store
            hosts.append(
                Host(host, handle.rank, handle.worker_id, greeting.facts.hostname, ip, greeting.pid, blob_port)
            )
            for position, device in enumerate(joined[handle].devices, handle.local):
                coords, core = device.coords, device.core
                if not coords:  # torch_xla's CPU devices have none
                    coords, core = self._type.locate(host % self._type.hosts, position)
                devices.append(dataclasses.replace(device, host=host, coords=coords, core=core, slice=handle.slice))
        first = joined[self._ranks[0]]
        return SliceInfo(
            ",".join(found.name for found in self._slices),
            self._type,
            self._slices[0].simulated,
            first.framework,
            tuple(hosts),
            tuple(devices),
            self._options.name,
            slice_count=len(self._slices),
            backend=self._options.backend,
            stand_in=first.stand_in,
            start_id=self._start_id,
        )
