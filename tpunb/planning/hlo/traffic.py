"""The collectives in a compiled program."""

from __future__ import annotations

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
from tpunb.planning.hlo.flops import flops_of
from tpunb.planning.hlo.groups import Groups, groups_of
from tpunb.planning.hlo.text import Instruction, Module, arrays, shape_bytes, split_bracketed
from tpunb.planning.records import Collective, Compiled, Traffic

_KINDS = "all-reduce|all-gather|reduce-scatter|(?:ragged-)?all-to-all|collective-permute|collective-broadcast"
_COLLECTIVE = re.compile(rf"({_KINDS})(?:-start)?")
_SUSPECT = re.compile(rf"\b(?:{_KINDS})(?:-start)?\(|replica_groups=|source_target_pairs=")


def _communicates(instruction: Instruction) -> bool:
    if instruction.opcode.endswith(("-done", "-update")):
        return False
    is_message = instruction.opcode in ("send", "recv") and not instruction.attribute("is_host_transfer")
    is_kernel = instruction.opcode == "custom-call" and '"has_communication":true' in instruction.attributes
    return is_message or is_kernel or bool(_SUSPECT.search(f"{instruction.opcode}({instruction.attributes}"))


def _result_shape(instruction: Instruction) -> str:
    """A start's own shape is (operands, results, bookkeeping)."""
    if instruction.opcode.endswith("-start") and instruction.opcode != "all-reduce-start":
        return split_bracketed(instruction.shape[1:])[0][1]
    return instruction.shape


def _name_shape(shape: str) -> str:
    counts = Counter(f"{kind}[{','.join(map(str, dims))}]" for kind, dims in arrays(shape))
    return " + ".join(name if count == 1 else f"{count} × {name}" for name, count in counts.items())


class _Reader:
    def __init__(self, compiled: Compiled, kind: SliceType, devices: Iterable[Device], is_user: Callable) -> None:
        self.module, self._mesh, self._kind, self._is_user = Module(compiled.hlo), compiled.mesh, kind, is_user
        by_id = {device.id: device for device in devices}
        self._devices = [by_id[number] for number in compiled.mesh.device_ids]
        self._place = functools.cache(self._place_groups)

    def _place_groups(self, groups: Groups) -> tuple[tuple[str, ...], bool, list[Device]]:
        """The mesh axes along which members differ, whether any group crosses hosts, and the widest group."""
        members = [member for group in groups for member in group]
        firsts = [group[0] for group in groups for _ in group]
        at, first_at = (np.unravel_index(ids, self._mesh.axis_sizes) for ids in (members, firsts))
        axes = tuple(name for name, a, b in zip(self._mesh.axis_names, at, first_at) if (a != b).any())
        placed = [[self._devices[member] for member in group] for group in groups]
        crosses = any(device.host != group[0].host for group in placed for device in group)
        return (
            axes,
            crosses,
            max(placed, key=lambda group: (len({d.slice for d in group}), costs.hops(self._kind, group))),
        )

    def _source(self, *instructions: Instruction) -> Place | None:
        frames = [frame for instruction in instructions for frame in self.module.frames(instruction)]
        file, line, function = next((frame for frame in frames if self._is_user(frame[0])), ("", 0, ""))
        return Place(file, line, function, linecache.getline(file, line).strip()) if file else None

    def read(self, scope: flow.Scope, instruction: Instruction) -> Collective:
        if not (match := _COLLECTIVE.fullmatch(instruction.opcode)):
            raise ValueError(instruction.opcode)
        kind, shape = match[1], _result_shape(instruction)
        described = [instruction, *filter(None, [scope.caller])]
        if kind == "all-reduce" and scope.caller and scope.computation.name.startswith("all-reduce-scatter"):
            kind, shape = "reduce-scatter", scope.caller.shape
        if not arrays(shape):
            raise ValueError(shape)
        axes, crosses, group = self._place(groups_of(instruction, len(self._devices)))
        names = (part.attribute("op_name", r'"[^"]*"') for part in described)
        origin = next(filter(None, names), "").strip('"')
        return Collective(
            kind,
            axes,
            _name_shape(shape),
            shape_bytes(shape),
            scope.count,
            crosses,
            costs.collective_seconds(self._kind, kind, shape_bytes(shape), group),
            self._source(*described),
            origin.rpartition("/")[2] + (" (backward)" if "transpose(" in origin else ""),
            flow.fate(self.module, scope, instruction) if kind == "all-gather" else "",
            scope.conditional,
        )


def read_traffic(
    compiled: Compiled, kind: SliceType, devices: Iterable[Device], is_user: Callable[[str], bool]
) -> Traffic:
    """`is_user` says which files hold the user's code. Equal collectives from one line are one, with their count."""
    reader = _Reader(compiled, kind, devices, is_user)
    unread = [line[:300] for line in reader.module.skipped if _SUSPECT.search(line)]
    unseen = {i: None for c in reader.module.computations.values() for i in c.instructions.values() if _communicates(i)}
    communicating, chains = set(unseen), set()
    counts: dict[Collective, int] = {}
    flops, conditional_flops, has_kernels, has_open_loops = 0, 0, False, False
    for scope, instruction in flow.walk(reader.module):
        has_kernels |= instruction.opcode == "custom-call" and '"tpu_custom_call"' in instruction.attributes
        try:
            if instruction.opcode in ("dot", "convolution"):
                own = flops_of(scope.computation, instruction) * (1 if scope.count is None else scope.count)
                flops, conditional_flops = flops + own, conditional_flops + own * scope.conditional
                has_open_loops |= scope.count is None
            elif instruction in communicating:
                unseen.pop(instruction, None)
                # A collective that is overlapped with computing is repeated in each fusion that carries it forward.
                if chain := scope.outer and instruction.attribute("chain_id"):
                    if (link := (id(scope.outer and scope.outer.caller), chain)) in chains:
                        continue
                    chains.add(link)
                op = reader.read(scope, instruction)
                key = replace(op, count=None if op.count is None else 1)
                counts[key] = counts.get(key, 0) + (op.count or 0)
                has_open_loops |= scope.count is None
        except (ValueError, LookupError):
            unread.append(str(instruction))
    ops = (op if op.count is None else replace(op, count=count) for op, count in counts.items())
    ranked = tuple(sorted(ops, key=lambda op: -op.total_bytes))
    unread += map(str, unseen)
    return Traffic(compiled.mesh, ranked, tuple(unread), flops, has_kernels, has_open_loops, conditional_flops)
