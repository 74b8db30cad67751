"""Finds the collectives in a compiled program, and counts the program's FLOPs."""

from __future__ import annotations

import contextlib
import functools
import linecache
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from tpunb.model.generations import SliceType
from tpunb.model.hosts import Device
from tpunb.model.stacks import Place
from tpunb.planning import costs
from tpunb.planning.hlo import flow
from tpunb.planning.hlo.blame import Constraints
from tpunb.planning.hlo.flops import PRODUCTS, declared_cost, flops_of
from tpunb.planning.hlo.groups import Groups, groups_of
from tpunb.planning.hlo.text import Frame, Instruction, Module, arrays, shape_bytes, split_bracketed
from tpunb.planning.records import Collective, Compiled, Traffic

COLLECTIVE_KINDS = "all-reduce|all-gather|reduce-scatter|(?:ragged-)?all-to-all|collective-permute|collective-broadcast"
_COLLECTIVE = re.compile(rf"({COLLECTIVE_KINDS})(?:-start)?")
_SUSPECT = re.compile(rf"\b(?:{COLLECTIVE_KINDS})(?:-start)?\(|replica_groups=|source_target_pairs=")
# Between slices, the TPU's compiler replaces a collective with a `send` to the host's network and a `recv` from it.
_MEETING = "_xla_host_transfer_rendezvous"  # the attribute that the two share
_BETWEEN_SLICES = {
    "ALL_REDUCE": "all-reduce",
    "ALL_GATHER": "all-gather",
    "REDUCE_SCATTER": "reduce-scatter",
    "ALL_TO_ALL": "all-to-all",
    "ONE_TO_ONE": "collective-permute",
    "BROADCAST": "collective-broadcast",
}

# Custom kernels, and routines that only the TPU's compiler turns into products.
_UNCOUNTED = ("tpu_custom_call", "cholesky", "triangular-solve", "fft", "Qr", "Eigh", "LuDecomposition")


def is_collective(instruction: Instruction) -> bool:
    return bool(_COLLECTIVE.fullmatch(instruction.opcode))


def may_be_widened(hlo: str) -> bool:
    """Returns whether a program that was compiled for CPUs may send as float32 what a TPU would send in fewer bits."""
    # A scalar is too small to matter.
    sends_f32 = re.search(rf"= (?:\(.*)?f32\[\d.* (?:{COLLECTIVE_KINDS})(?:-start)?\(", hlo)
    return bool(sends_f32 and re.search(r"\b(?:bf16|f16|f8\w+)\[", hlo))


def _is_between_slices(instruction: Instruction) -> bool:
    return instruction.opcode in ("send", "recv") and "megascale" in instruction.attributes


def _communicates(instruction: Instruction) -> bool:
    """Returns whether an instruction seems to move data between devices, even if this module can't read it."""
    if instruction.opcode.endswith(("-done", "-update")):
        return False
    if _is_between_slices(instruction):
        return instruction.opcode == "recv"  # which stands for its `send` too
    is_message = instruction.opcode in ("send", "recv") and not instruction.attribute("is_host_transfer")
    is_kernel = instruction.opcode == "custom-call" and '"has_communication":true' in instruction.attributes
    return is_message or is_kernel or bool(_SUSPECT.search(f"{instruction.opcode}({instruction.attributes}"))


def result_shape(instruction: Instruction) -> str:
    """Returns the shape of a collective's result.

    The shape of most "-start" instructions is a tuple of the operands, the results and some bookkeeping.
    """
    if instruction.opcode.endswith("-start") and instruction.opcode != "all-reduce-start":
        items, _ = split_bracketed(instruction.shape[1:])
        return items[1]
    return instruction.shape


def name_shape(shape: str) -> str:
    """Writes a shape for people to read, such as `2 × f32[8,4] + s32[]`."""
    counts = Counter(f"{kind}[{','.join(map(str, dims))}]" for kind, dims in arrays(shape))
    return " + ".join(name if count == 1 else f"{count} × {name}" for name, count in counts.items())


class Reader:
    """Turns the collective instructions of one compiled program into Collective records."""

    def __init__(self, compiled: Compiled, kind: SliceType, devices: Iterable[Device], is_user: Callable) -> None:
        self.module, self.mesh, self.kind, self._is_user = Module(compiled.hlo), compiled.mesh, kind, is_user
        by_id = {device.id: device for device in devices}
        self._devices = [by_id[number] for number in compiled.mesh.device_ids]
        self._place = functools.cache(self._place_groups)
        self._constraints = Constraints(compiled.original, self.module)
        if not compiled.is_optimised:
            self._join_reduce_scatters()

    def _join_reduce_scatters(self) -> None:
        """The partitioner sums an array and then keeps each device's part. The TPU's compiler does both in one."""
        for computation in self.module.computations.values():
            for summed in computation.instructions.values():
                if summed.opcode != "all-reduce":
                    continue
                users = computation.users.get(summed.name, [])
                while len(users) == 1 and users[0].opcode in ("reshape", "copy"):
                    users = computation.users.get(users[0].name, [])
                if len(users) != 1 or users[0].opcode != "dynamic-slice" or summed is computation.root:
                    continue
                with contextlib.suppress(ValueError):  # it is then listed as unread
                    if shape_bytes(users[0].shape) * self.group_size(summed) == shape_bytes(summed.shape):
                        summed.opcode, summed.shape, users[0].opcode = "reduce-scatter", users[0].shape, "copy"

    def _place_groups(self, groups: Groups) -> tuple[tuple[str, ...], bool, list[Device]]:
        """Works out where a collective's groups lie on the slice.

        Returns the mesh axes along which the members of a group differ, whether any group crosses hosts, and the
        devices of the group that is spread the widest.
        """
        members = [member for group in groups for member in group]
        firsts = [group[0] for group in groups for _ in group]
        at, first_at = (np.unravel_index(ids, self.mesh.axis_sizes) for ids in (members, firsts))
        axes = tuple(name for name, a, b in zip(self.mesh.axis_names, at, first_at) if (a != b).any())
        placed = [[self._devices[member] for member in group] for group in groups]
        crosses = any(device.host != group[0].host for group in placed for device in group)
        widest = max(placed, key=lambda group: (len({d.slice for d in group}), costs.hops(self.kind, group)))
        return axes, crosses, widest

    def source(self, *instructions: Instruction) -> Place | None:
        """Returns the innermost line of the user's code that the instructions were traced from, if there is one."""
        return self._place_of(frame for instruction in instructions for frame in self.module.frames(instruction))

    def _place_of(self, frames: Iterable[Frame]) -> Place | None:
        frame = next((frame for frame in frames if self._is_user(frame.file)), None)
        if frame is None or not frame.file:
            return None
        return Place(frame.file, frame.line, frame.function, linecache.getline(frame.file, frame.line).strip())

    def group_size(self, collective: Instruction) -> int:
        return len(groups_of(collective, len(self._devices))[0])

    def read(self, scope: flow.Scope, instruction: Instruction) -> Collective:
        """Describes one collective. Raises ValueError or LookupError if the instruction can't be read."""
        if _is_between_slices(instruction):
            return self._read_between_slices(scope, instruction)
        match = _COLLECTIVE.fullmatch(instruction.opcode)
        if not match:
            raise ValueError(instruction.opcode)
        kind, shape = match[1], result_shape(instruction)
        described = [instruction, scope.caller] if scope.caller else [instruction]
        if kind == "all-reduce" and scope.caller and scope.computation.name.startswith("all-reduce-scatter"):
            kind, shape = "reduce-scatter", scope.caller.shape
        if not arrays(shape):
            raise ValueError(shape)
        axes, crosses, group = self._place(groups_of(instruction, len(self._devices)))
        constraint = self._constraints.behind(scope, instruction, axes)
        operands = filter(None, map(scope.computation.instructions.get, instruction.operands))
        # One that `out_shardings` asked for has no line of its own, and neither may one that moves an argument.
        source = self._place_of(constraint) or self.source(*described, *operands)
        if source is None and (reader := self._constraints.reader_of(scope, instruction)):
            source = self.source(reader)
        return Collective(
            kind=kind,
            axes=axes,
            shape=name_shape(shape),
            nbytes=shape_bytes(shape),
            count=scope.count,
            crosses_hosts=crosses,
            seconds=costs.collective_seconds(self.kind, kind, shape_bytes(shape), group),
            source=source,
            origin=_origin(described, "sharding_constraint" if constraint else ""),
            fate=flow.fate(self.module, scope, instruction) if kind == "all-gather" else "",
            conditional=scope.conditional,
            crosses_slices=len({device.slice for device in group}) > 1,
            constraint=tuple((frame.file, frame.line) for frame in constraint),
        )

    def _read_between_slices(self, scope: flow.Scope, received: Instruction) -> Collective:
        """Its time is unknown, as that depends on the data centre's network."""
        meeting = received.attribute(_MEETING)
        others = filter(_is_between_slices, scope.computation.instructions.values())
        pair = [
            received,
            *(one for one in others if meeting and one.attribute(_MEETING) == meeting),
        ]
        types = (one.attribute("_xla_megascale_transfer_type") for one in pair)
        kind = _BETWEEN_SLICES[next(filter(None, types), "").strip('"')]
        shape = split_bracketed(received.shape[1:])[0][0]
        slices = np.reshape([device.slice for device in self._devices], self.mesh.axis_sizes)
        axes = tuple(name for dim, name in enumerate(self.mesh.axis_names) if np.diff(slices, axis=dim).any())
        return Collective(
            kind=kind,
            axes=axes or ("slices",),
            shape=name_shape(shape),
            nbytes=shape_bytes(shape),
            count=scope.count,
            crosses_hosts=True,
            seconds=None,
            source=self.source(*pair, *filter(None, map(scope.computation.instructions.get, received.operands))),
            origin=_origin(pair),
            conditional=scope.conditional,
            crosses_slices=True,
        )


def _origin(described: Iterable[Instruction], instead: str = "") -> str:
    origin = next((part.op_name for part in described if part.op_name), "")
    return (instead or origin.rpartition("/")[2]) + (" (backward)" if "transpose(" in origin else "")


def read_traffic(
    compiled: Compiled, kind: SliceType, devices: Iterable[Device], is_user: Callable[[str], bool]
) -> Traffic:
    """Returns the collectives and the FLOPs of a compiled program.

    `is_user` says whether a file holds the user's code. Equal collectives from one line of code become one record, with
    their total count.
    """
    return traffic_of(Reader(compiled, kind, devices, is_user))


def traffic_of(reader: Reader) -> Traffic:
    unread = [line[:300] for line in reader.module.skipped if _SUSPECT.search(line)]
    # The instructions that communicate, until the walk reaches them. Any that are left are reported as unread.
    unseen: dict[Instruction, None] = {}
    for computation in reader.module.computations.values():
        unseen.update(dict.fromkeys(filter(_communicates, computation.instructions.values())))
    communicating = set(unseen)
    chains: set[tuple[int, str]] = set()
    counts: dict[Collective, int] = {}
    work: list[tuple[flow.Scope, int]] = []
    has_open_loops = False
    unknown_kernels: dict[str, None] = {}
    for scope, instruction in flow.walk(reader.module):
        declared = declared_cost(instruction)
        if (instruction.call_target or instruction.opcode) in _UNCOUNTED and not declared:
            unknown_kernels[_name_kernel(reader, scope, instruction)] = None
        try:
            if declared or instruction.opcode in PRODUCTS:
                once = declared.flops if declared else flops_of(scope.computation, instruction)
                work.append((scope, once * (1 if scope.count is None else scope.count)))
                has_open_loops |= scope.count is None
            if instruction in communicating:
                unseen.pop(instruction, None)
                # A collective that is overlapped with computing is repeated in each fusion that carries it forward.
                if scope.outer and (chain := instruction.attribute("chain_id")):
                    link = (id(scope.outer.caller), chain)
                    if link in chains:
                        continue
                    chains.add(link)
                op = reader.read(scope, instruction)
                if not op.axes:  # as over an axis of size 1, where nothing is sent
                    continue
                key = replace(op, count=None if op.count is None else 1, constraint=())
                counts[key] = counts.get(key, 0) + (op.count or 0)
                has_open_loops |= scope.count is None
        except (ValueError, LookupError):
            unread.append(str(instruction))
    ops = (op if op.count is None else replace(op, count=count) for op, count in counts.items())
    ranked = tuple(sorted(ops, key=_by_cost))
    unread += map(str, unseen)
    flops = flow.heaviest_path(work)
    conditional_flops = flops - sum(amount for scope, amount in work if not scope.conditional)
    return Traffic(reader.mesh, ranked, tuple(unread), flops, tuple(unknown_kernels), has_open_loops, conditional_flops)


def _by_cost(op: Collective) -> tuple[bool, float, int]:
    """The costliest come first. Those of unknown time lead, as the network between slices is the slowest."""
    return op.seconds is not None, -(op.total_seconds or 0), -op.total_bytes


def _name_kernel(reader: Reader, scope: flow.Scope, kernel: Instruction) -> str:
    path = kernel.op_name.removesuffix("/pallas_call")
    name, place = path.rpartition("/")[2] or kernel.name, reader.source(kernel, *scope.callers())
    return f"{name} ({place.file.strip('<>').rpartition('/')[2]}, line {place.line})" if place else name


def collectives_by_name(compiled: Compiled, kind: SliceType, devices: Iterable[Device]) -> dict[str, Collective]:
    """Returns each collective under the name of its instruction, and under that of a fusion or a call around it.

    With `compiled.original`, those that serve a sharding constraint have its stack in `.constraint`.
    """
    reader, found = Reader(compiled, kind, devices, lambda file: False), {}
    for scope, instruction in flow.walk(reader.module):
        if is_collective(instruction):
            with contextlib.suppress(ValueError, LookupError):  # one that can't be read has no estimate
                found[instruction.name] = reader.read(scope, instruction)
                if scope.caller:
                    found.setdefault(scope.caller.name, found[instruction.name])
    return found
