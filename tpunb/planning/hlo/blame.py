"""Finds the sharding constraint that a collective serves.

A constraint's sharding spreads back to the operations that made its value. The compiler labels the collective with one
of those, and then drops the constraint. So it is looked up in the program as it was before the compiler saw it.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from tpunb.planning.hlo import flow
from tpunb.planning.hlo.flops import PRODUCTS
from tpunb.planning.hlo.text import Frame, Instruction, Module

_ELEMENTWISE = re.compile(
    "abs|add|and|atan2|a?(?:cos|sin|tan)h?|cbrt|ceil|clamp|compare|convert|copy|cosine|divide|erf|floor|logistic|log"
    "|log-plus-one|exponential(?:-minus-one)?|maximum|minimum|multiply|negate|not|or|power|reduce-precision|remainder"
    "|round-nearest-.*|rsqrt|select|sign|sine|sqrt|subtract|transpose|xor"
)
_MOVES = ("all-gather", "all-to-all", "collective-permute")
_MOST_STEPS = 24
_Label = tuple[str, bool, tuple[Frame, ...]]  # an operation's name, whether it is in the backward pass, and its stack


class _Constraint(NamedTuple):
    """A constraint, as seen from an operation whose result leads to it."""

    frames: tuple[Frame, ...]
    axes: frozenset[str] | None  # those that still split the value, if it settles all dimensions
    reaches_inputs: bool  # its sharding passes through the operation, as it doesn't through a sort
    is_only_cause: bool  # it is elementwise and has one input, so it needs no collective of its own


class Constraints:
    """The sharding constraints of a program, by the operations whose results they apply to."""

    def __init__(self, original: str, compiled: Module) -> None:
        self._module, self._compiled = Module(original), compiled
        reached: dict[tuple[flow.Scope, Instruction], _Constraint] = {}
        everything = list(flow.walk(self._module))
        for scope, instruction in everything:
            if _is_constraint(instruction) and (frames := self._stacks(scope, instruction)[-1]):
                spec = instruction.attribute(r"xla\.sdy\.sharding", r'"(?:[^"\\]|\\.)*"')
                axes = frozenset(re.findall(r'\\"(.*?)\\"', spec)) if spec and "?" not in spec else None
                for inner, maker in self._makers(scope, instruction):
                    reaches = _is_elementwise(maker) or maker.opcode in (*PRODUCTS, "parameter")
                    reached.setdefault((inner, maker), _Constraint(frames, axes, reaches, _has_one_input(inner, maker)))
        # None stands for an operation that reaches no constraint. A label that stands for several decides nothing.
        self._by_label: dict[tuple[_Label, str], set[_Constraint | None]] = {}
        for scope, instruction in everything:
            # On an explicit mesh each result is pinned under its operation's label, and the pin then stands for both.
            users = scope.computation.users.get(instruction.name, ())
            is_pinned = any(user.call_target == "Sharding" and not _is_constraint(user) for user in users)
            if instruction.op_name and not is_pinned and instruction.opcode not in ("broadcast", "constant"):
                names = "/".join(one.op_name for one in [*reversed(scope.callers()), instruction])
                for frames in self._stacks(scope, instruction):
                    for form in {"", _form(instruction)}:
                        key = _label(names, frames), form
                        self._by_label.setdefault(key, set()).add(reached.get((scope, instruction)))

    def _stacks(self, scope: flow.Scope, instruction: Instruction) -> list[tuple[Frame, ...]]:
        """An operation's own stack, and then that stack as it grows when each call around it is inlined."""
        stacks = [tuple(self._module.frames(instruction))]
        for caller in scope.callers():
            if caller.opcode == "call":
                stacks.append(stacks[-1] + tuple(self._module.frames(caller)))
        return stacks

    def _makers(self, scope: flow.Scope, constraint: Instruction) -> Iterator[tuple[flow.Scope, Instruction]]:
        """Goes back from a constraint through elementwise operations and calls, as far as the first products."""
        waiting, seen = [(scope, name) for name in constraint.operands], set()
        while waiting:
            scope, name = place = waiting.pop()
            if place in seen or not (value := scope.computation.instructions.get(name)):
                continue
            seen.add(place)
            yield scope, value
            if _is_elementwise(value):
                waiting += [(scope, operand) for operand in value.operands]
            elif value.opcode == "parameter" and scope.outer and scope.caller and scope.caller.opcode == "call":
                waiting.append((scope.outer, scope.caller.operands[int(value.arguments[0])]))
            elif result := self._result_of_call(scope, value):
                waiting.append(result)

    def _result_of_call(self, scope: flow.Scope, value: Instruction) -> tuple[flow.Scope, str] | None:
        index = value.attribute("index") if value.opcode == "get-tuple-element" else None
        call = scope.computation.instructions.get(value.operands[0]) if index else value
        if not call or call.opcode != "call":
            return None
        callee = self._module.computations.get("".join(call.callees("to_apply")))
        if not callee or not callee.root or (index and callee.root.opcode != "tuple"):
            return None
        inner = flow.Scope(callee, call, scope, scope.count, scope.conditional, scope.depth + 1)
        return inner, callee.root.operands[int(index)] if index else callee.root.name

    def behind(self, scope: flow.Scope, collective: Instruction, axes: tuple[str, ...]) -> list[Frame]:
        """Returns the stack of the constraint that a collective serves, or nothing if it serves none.

        Sums are their operation's own. So are gathers over an axis that still splits the result, as of sharded weights.
        """
        kind, label = collective.opcode.removesuffix("-start"), self._label_of(collective)
        if kind not in _MOVES:
            return []
        # Older compilers label it with the operation that reads its result, and newer ones with what made its input.
        is_newer = "is_spmd_generated" in collective.attributes
        reader = self.reader_of(scope, collective) if is_newer else collective
        if reader and reader.op_name.endswith("/reshard"):
            return self._compiled.frames(reader)
        suspects = [one for one in self._reached_from(reader) if one.reaches_inputs]
        dots = [user for user in scope.computation.users.get(collective.name, ()) if user.opcode == "dot"]
        if dots and kind == "all-gather":  # a backward pass has two products with one label
            free = [dot for dot in dots if not _sums_over(dot, collective)]
            suspects = [one for dot in free for one in self._reached_from(dot, _form(dot))]
        suspects += [one._replace(is_only_cause=False) for one in self._reached_from(collective) if is_newer]
        for constraint in suspects:
            is_whole = kind == "all-gather" and constraint.axes is not None and not constraint.axes.issuperset(axes)
            is_split_anew = kind == "all-to-all" and constraint.reaches_inputs
            if constraint.is_only_cause or is_split_anew or (is_whole and label not in self._permuted):
                return list(constraint.frames)
        return []

    def reader_of(self, scope: flow.Scope, collective: Instruction) -> Instruction | None:
        """Returns the first operation with another label that uses a collective's result."""
        label, value = self._label_of(collective), collective
        for _ in range(_MOST_STEPS):
            if not (users := scope.computation.users.get(value.name)):
                return None
            if fused := self._compiled.computations.get("".join(users[0].callees("calls"))):
                scope = flow.Scope(fused, users[0], scope)
                value = fused.parameter(users[0].operands.index(value.name)) or users[0]
                continue
            value = users[0]
            if value.op_name and self._label_of(value) != label:
                return value
            if value is scope.computation.root and scope.outer and scope.caller and scope.caller.opcode == "fusion":
                value, scope = scope.caller, scope.outer
        return None

    def _reached_from(self, operation: Instruction | None, form: str = "") -> list[_Constraint]:
        found = self._by_label.get((self._label_of(operation), form), ()) if operation and self._by_label else ()
        return [constraint for constraint in found if constraint and len(found) == 1]

    def _label_of(self, instruction: Instruction) -> _Label:
        return _label(instruction.op_name, tuple(self._compiled.frames(instruction)))

    @functools.cached_property
    def _permuted(self) -> set[_Label]:
        """The operations that move an input to other axes and gather it there, so that those axes say nothing."""
        everything = (instruction for _, instruction in flow.walk(self._compiled))
        return {self._label_of(one) for one in everything if one.opcode.startswith("collective-permute")}


def _is_constraint(instruction: Instruction) -> bool:
    return instruction.call_target == "Sharding" and instruction.op_name.endswith(("sharding_constraint", "reshard"))


def _form(operation: Instruction) -> str:
    """The dimensions that a product sums over, which partitioning leaves as they are."""
    return " ".join(re.findall(r"[lr]hs_contracting_dims=\{[0-9,]*\}", operation.attributes))


def _sums_over(dot: Instruction, gather: Instruction) -> bool:
    """Whether a product sums over the gathered dimension, which then has no part in the sharding of its result."""
    side = "lhs" if dot.operands[0] == gather.name else "rhs"
    return bool(set(gather.numbers("dimensions")) & set(dot.numbers(f"{side}_contracting_dims")))


def _has_one_input(scope: flow.Scope, operation: Instruction) -> bool:
    inputs = filter(None, map(scope.computation.instructions.get, set(operation.operands)))
    return _is_elementwise(operation) and sum(one.opcode not in ("broadcast", "constant") for one in inputs) == 1


def _is_elementwise(instruction: Instruction) -> bool:
    return bool(_ELEMENTWISE.fullmatch(instruction.opcode))


def _label(op_name: str, frames: tuple[Frame, ...]) -> _Label:
    return op_name.rpartition("/")[2], "transpose(" in op_name, frames
