"""Works out how often each instruction runs, and how its result is used."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from tpunb.planning.hlo.text import Computation, Instruction, Module, arrays, shape_bytes

# Opcodes whose result stands for the same value as their operand.
_UNCHANGING = {"copy", "bitcast", "convert", "copy-start", "copy-done", "opt-barrier"}
# Opcodes that may move values around, but compute nothing from them.
_REARRANGING = _UNCHANGING | {
    "reshape",
    "transpose",
    "get-tuple-element",
    "all-gather",
    "all-gather-start",
    "all-gather-done",
}
_MAX_DEPTH = 100


@dataclass(frozen=True)
class Scope:
    """A computation, together with the chain of calls that reached it."""

    computation: Computation
    caller: Instruction | None = None  # the instruction that calls the computation
    outer: Scope | None = None  # the scope that `caller` is in
    count: int | None = 1  # how many times the computation runs; None in a loop of unknown length
    conditional: bool = False  # whether it is inside a branch, and so may not run
    depth: int = 0

    def callers(self) -> list[Instruction]:
        """The instructions through which the computation is reached, innermost first."""
        return [self.caller, *self.outer.callers()] if self.caller and self.outer else []

    def branches(self) -> tuple[tuple[Instruction, Computation], ...]:
        """The conditionals that the computation is in, outermost first, each with the branch that leads to it."""
        if not (self.conditional and self.caller and self.outer):
            return ()
        own = ((self.caller, self.computation),) if self.caller.opcode == "conditional" else ()
        return self.outer.branches() + own


def walk(module: Module, scope: Scope | None = None) -> Iterator[tuple[Scope, Instruction]]:
    """Yields every instruction that the program reaches, with its scope. It follows loops, branches and calls."""
    scope = scope or Scope(module.entry)
    for instruction in scope.computation.instructions.values():
        yield scope, instruction
        count, opcode, callees = scope.count, instruction.opcode, []
        if opcode == "while":
            trips = trip_count(module, scope.computation, instruction)
            count = None if trips is None or count is None else count * trips
            callees = instruction.callees("body", "condition")
        elif opcode == "conditional":
            callees = instruction.callees("branch_computations", "true_computation", "false_computation")
        elif opcode in ("fusion", "call", "async-start", "fusion-start", "call-start"):
            callees = instruction.callees("calls", "to_apply")
        elif opcode == "custom-call-start":  # as for a collective that a SparseCore carries out
            callees = instruction.callees("called_computations")
        conditional = scope.conditional or opcode == "conditional"
        if scope.depth < _MAX_DEPTH:
            for name in callees:
                if callee := module.computations.get(name):
                    yield from walk(module, Scope(callee, instruction, scope, count, conditional, scope.depth + 1))


def heaviest_path(amounts: Iterable[tuple[Scope, int]]) -> int:
    """Adds up what is done in these scopes. Of each conditional, only the branch that does the most counts."""
    totals: Counter[tuple[tuple[Instruction, Computation], ...]] = Counter()
    for scope, amount in amounts:
        totals[scope.branches()] += amount
    for depth in range(max(map(len, totals), default=0), 0, -1):
        most: Counter[tuple] = Counter()  # by the branches around a conditional, and that conditional
        for path in [path for path in totals if len(path) == depth]:
            conditional = path[:-1], path[-1][0]
            most[conditional] = max(most[conditional], totals[path])
        for (around, _), amount in most.items():
            totals[around] += amount
    return totals[()]


def _source(computation: Computation, name: str) -> Instruction | None:
    """Returns the instruction that produced the value `name`, looking back through copies and conversions."""
    found = computation.instructions.get(name)
    for _ in range(_MAX_DEPTH):
        if not (found and found.opcode in _UNCHANGING and found.operands):
            break
        found = computation.instructions.get(found.operands[0])
    return found


def unchanged_slots(body: Computation) -> set[int]:
    """Returns the positions in a loop's state that its body passes on as they are."""
    if body.root is None or body.root.opcode != "tuple":
        return set()
    slots = set()
    for number, name in enumerate(body.root.operands):
        value = _source(body, name)
        is_same_slot = value and value.opcode == "get-tuple-element" and value.attribute("index") == str(number)
        if value and is_same_slot and body.instructions[value.operands[0]].opcode == "parameter":
            slots.add(number)
    return slots


def trip_count(module: Module, outer: Computation, loop: Instruction) -> int | None:
    """Returns how many times a `while` loop runs, or None if that can't be read.

    The CPU's compiler states the count. The TPU's compiler doesn't, so this function looks for a counter that behaves
    like `range(start, stop, step)`.
    """
    if known := re.search(r'"known_trip_count":\{"n":"([0-9]+)"', loop.attributes):
        return int(known[1])
    try:
        body, condition = (module.computations[name] for name in loop.callees("body", "condition"))
        start, test = _source(outer, loop.operands[0]), condition.root
        assert start and start.opcode == "tuple" and body.root and test and test.attribute("direction") == "LT"

        def slot(value: Instruction | None) -> int:
            """Returns the position in the loop's state that `value` is read from."""
            assert value and value.opcode == "get-tuple-element"
            return int(value.attribute("index") or "")

        def constant(computation: Computation, name: str) -> int:
            """Returns the value of `name`, which must be the same integer in every iteration."""
            value = _source(computation, name)
            if value and value.opcode == "get-tuple-element" and computation is not outer:
                assert body.root and slot(_source(body, body.root.operands[slot(value)])) == slot(value)
                return constant(outer, start.operands[slot(value)])  # the loop passes it on unchanged
            assert value and value.opcode == "constant"
            return int(value.arguments[0])

        counter = slot(_source(condition, test.operands[0]))
        update = _source(body, body.root.operands[counter])
        assert update and update.opcode == "add" and slot(_source(body, update.operands[0])) == counter
        first, stop = constant(outer, start.operands[counter]), constant(condition, test.operands[1])
        return len(range(first, stop, constant(body, update.operands[1])))
    except (AssertionError, LookupError, ValueError):
        return None


def fate(module: Module, scope: Scope, instruction: Instruction) -> str:
    """Says how the result of an instruction is used.

    Returns "sliced" if only a device's own part of the result is ever used, "returned" if the result is only an output
    of the program, and "" otherwise.
    """
    ends = set(_ends(module, scope, instruction, shape_bytes(instruction.shape), 0))
    return ends.pop() if len(ends) == 1 else ""


def _dims(value: Instruction) -> list[tuple[int, ...]]:
    return [dims for _, dims in arrays(value.shape)]


def _fused_computation(module: Module, fusion: Instruction) -> Computation | None:
    name = "".join(fusion.callees("calls"))  # a fusion calls at most one computation
    return module.computations.get(name)


def _ends(module: Module, scope: Scope, value: Instruction, size: int, depth: int) -> Iterator[str]:
    """Follows `value` to each of its final uses, and yields "sliced", "returned" or "" for each use.

    `size` is the size in bytes of the result that the search started from.
    """
    computation = scope.computation
    if depth > 12:
        yield ""
        return
    if value is computation.root:
        if scope.outer and scope.caller and scope.caller.opcode == "fusion":
            yield from _ends(module, scope.outer, scope.caller, size, depth + 1)
        else:
            yield "" if scope.outer else "returned"
    for user in computation.users.get(value.name, ()):
        is_elementwise = (
            len(user.operands) == 1 and user.opcode not in ("fusion", "while", "tuple") and _dims(user) == _dims(value)
        )
        if is_elementwise or user.opcode in _REARRANGING or (user.opcode == "tuple" and user is computation.root):
            yield from _ends(module, scope, user, size, depth + 1)
        elif user.opcode == "fusion" and (fused := _fused_computation(module, user)):
            inner = replace(scope, computation=fused, caller=user, outer=scope)
            parameter = fused.parameter(user.operands.index(value.name))
            if parameter:
                yield from _ends(module, inner, parameter, size, depth + 1)
            else:
                yield ""
        else:
            yield "sliced" if user.opcode == "dynamic-slice" and shape_bytes(user.shape) < size else ""
