"""Groups a partitioned program's instructions into passes over memory, roughly as the TPU's compiler fuses them.

An elementwise result is not stored if whatever uses it can compute it on the way. What is left is a list of passes,
each with the buffers that it reads and writes. `liveness.py` turns that into memory, and `work.py` into time.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from tpunb.planning.hlo import flow
from tpunb.planning.hlo.flops import PRODUCTS
from tpunb.planning.hlo.passes import Buffer, Pass, Program
from tpunb.planning.hlo.text import Computation, Instruction, Module, shape_bytes, tuple_shapes

_REDUCTIONS = ("reduce", "reduce-window")
_UPDATES = ("dynamic-update-slice", "scatter")
_SLICES = ("slice", "dynamic-slice")
_VIEWS = ("reshape", "transpose", "bitcast", "copy", "Sharding", "LayoutConstraint", "xla.sdy.FuncResultSharding")
_REORDERING = ("transpose", "reverse")
_FROM_NOTHING = ("constant", "iota", "partition-id", "replica-id", "after-all", "AllocateBuffer")
_NEEDS_STORED_OPERANDS = re.compile(
    "custom-call|gather|sort|topk|fft|cholesky|triangular-solve|select-and-scatter|(?:ragged-)?all-.*|reduce-scatter"
    "|collective-.*|rng.*|async-.*|send.*|recv.*|infeed|outfeed"
)
_WORTH_STORING = 1.5  # a result is stored if computing it again would read this many times its size
_MOST_TERMS = 3  # a sum so far is stored once it has this many terms, so that they can be freed
_SMALL_CONSTANT = 4096


@dataclass(eq=False)
class _Value:
    """An array that is stored in `buffer`, or else is computed from `reads` wherever it is used."""

    instruction: Instruction
    shape: str
    reads: dict[Buffer, int]
    buffer: Buffer | None = None
    reordered: frozenset[Buffer] = frozenset()

    @classmethod
    def held_in(cls, buffer: Buffer) -> _Value:
        return cls(buffer.made_by, buffer.shape, {buffer: buffer.nbytes}, buffer)


_Tree: TypeAlias = "_Value | list[_Tree]"


def _leaves(tree: _Tree) -> Iterator[_Value]:
    if isinstance(tree, _Value):
        yield tree
    else:
        for part in tree:
            yield from _leaves(part)


def _build_tree(shape: str, make: Callable[[str], _Value]) -> _Tree:
    return [_build_tree(part, make) for part in tuple_shapes(shape)] if shape.startswith("(") else make(shape)


def _tree_of(shape: str, leaves: Iterable[_Value]) -> _Tree:
    rest = iter(leaves)
    return _build_tree(shape, lambda _: next(rest))


def _joined_reads(values: list[_Value]) -> dict[Buffer, int]:
    reads: dict[Buffer, int] = {}
    for value in values:
        for buffer, nbytes in value.reads.items():
            reads[buffer] = max(nbytes, reads.get(buffer, 0))
    return reads


def _parameters(computation: Computation) -> list[Instruction]:
    found = (one for one in computation.instructions.values() if one.opcode == "parameter")
    return sorted(found, key=lambda one: int(one.arguments[0]))


def _aliases(kernel: Instruction) -> list[tuple[int, int]]:
    """The numbers of each output and the operand that it overwrites, as with `input_output_aliases` of Pallas."""
    listed = kernel.attribute("output_to_operand_aliasing", r"\{.*?\)\}") or ""
    return [(int(output or 0), int(operand)) for output, operand in re.findall(r"\{([0-9]*)\}: \(([0-9]+)", listed)]


def fuse(module: Module, on_host: frozenset[int] = frozenset()) -> Program:
    """`on_host` has the numbers of the parameters that lie in the host's memory."""
    given = [Buffer(one, one.shape, number in on_host) for number, one in enumerate(_parameters(module.entry))]
    builder = _Builder(module, given)
    return builder.finish(list(_leaves(builder.follow(module.entry, [*map(_Value.held_in, given)]))))


class _Builder:
    """Builds the passes of the whole program, or of one loop's body or one branch."""

    def __init__(self, module: Module, given: list[Buffer]) -> None:
        self._module, self._given, self._is_given = module, given, set(given).__contains__
        self._passes: list[Pass] = []

    def finish(self, results: list[_Value]) -> Program:
        for value in results:
            if value.reordered:  # a result can't be a mere view of an argument
                value.buffer = None
        stored = [self._store(value) for value in results]
        return Program(self._given, _fuse_outputs(self._passes, set(stored)), stored)

    def follow(self, computation: Computation, arguments: list[_Tree]) -> _Tree:
        values = dict(zip((one.name for one in _parameters(computation)), arguments))
        for name, instruction in computation.instructions.items():
            if instruction.opcode != "parameter":
                operands = [] if instruction.opcode == "constant" else [values[one] for one in instruction.operands]
                values[name] = value = self._result(computation, instruction, operands)
                if isinstance(value, _Value) and len(computation.users.get(name, ())) > 1:
                    self._store_if_cheaper(value)
                elif isinstance(value, _Value) and instruction.opcode == "add" and self._terms(value) >= _MOST_TERMS:
                    self._store(value)
        assert computation.root
        return values[computation.root.name]

    def _result(self, computation: Computation, instruction: Instruction, operands: list[_Tree]) -> _Tree:
        opcode, shape = instruction.opcode, instruction.shape
        name = instruction.call_target or opcode
        if opcode == "constant" and shape_bytes(shape) > _SMALL_CONSTANT:
            constant = Buffer(instruction, shape, is_constant=True)
            self._passes.append(Pass(instruction, {}, {constant: 0}))
            return _Value.held_in(constant)
        if name in _FROM_NOTHING:
            return _build_tree(shape, lambda part: _Value(instruction, part, {}))
        if opcode in _REORDERING and (reordered := self._given_in(operands[0])):
            (operand,) = _leaves(operands)
            return _Value(instruction, shape, operand.reads, operand.buffer if name in _VIEWS else None, reordered)
        if name in _VIEWS:
            return operands[0]
        if opcode == "tuple":
            return operands
        if opcode == "get-tuple-element":
            assert isinstance(operands[0], list)
            return operands[0][int(instruction.attribute("index") or 0)]
        if opcode == "call":
            return self.follow(self._module.computations[instruction.callees("to_apply")[0]], operands)
        inputs = list(_leaves(operands))
        if opcode == "while":
            return self._loop(computation, instruction, inputs)
        if opcode == "conditional":
            return self._branches(instruction, operands)
        if opcode == "opt-barrier":
            for value in inputs:
                if not any(map(self._is_given, value.reads)):  # a slice of a loop's state needs no copy
                    self._store(value)
            return operands[0]
        if opcode in (*PRODUCTS, *_REDUCTIONS, *_UPDATES) or _NEEDS_STORED_OPERANDS.fullmatch(opcode):
            return self._own_pass(computation, instruction, inputs)
        reads = _joined_reads(inputs)
        if opcode in _SLICES:
            share = shape_bytes(shape) / max(1, shape_bytes(computation.instructions[instruction.operands[0]].shape))
            reads = {buffer: int(nbytes * share) for buffer, nbytes in reads.items()}
        reordered = frozenset().union(*(value.reordered for value in inputs))
        return _build_tree(shape, lambda part: _Value(instruction, part, reads, reordered=reordered))

    def _given_in(self, tree: _Tree) -> frozenset[Buffer]:
        """Their layout is fixed, while the compiler may lay out a temporary so that transposing it is free."""
        return frozenset(filter(self._is_given, _joined_reads(list(_leaves(tree)))))

    def _store(self, value: _Value) -> Buffer:
        if value.buffer is None:
            buffer = Buffer(value.instruction, value.shape)
            writes = {buffer: buffer.nbytes}
            self._passes.append(
                Pass(value.instruction, value.reads, writes, is_elementwise=True, reordered=value.reordered)
            )
            value.reads, value.buffer, value.reordered = {buffer: buffer.nbytes}, buffer, frozenset()
        return value.buffer

    def _terms(self, value: _Value) -> int:
        """Counts the temporaries that a value keeps alive, and that are at least as large as it is."""
        size = shape_bytes(value.shape)
        return sum(nbytes >= size and not self._is_given(buffer) for buffer, nbytes in value.reads.items())

    def _store_if_cheaper(self, value: _Value) -> None:
        if self._terms(value) and sum(value.reads.values()) >= _WORTH_STORING * shape_bytes(value.shape):
            self._store(value)

    def _to_update(self, value: _Value) -> Buffer:
        """A buffer for what is changed in place. One constant, such as zeros, may be the start of many."""
        return self._store(value if value.reads else _Value(value.instruction, value.shape, {}))

    def _add(self, step: Pass) -> _Tree:
        """Adds a pass that writes the whole result of its instruction, and returns that result."""
        result = _build_tree(step.instruction.shape, lambda part: _Value.held_in(Buffer(step.instruction, part)))
        step.writes = _joined_reads(list(_leaves(result)))
        self._passes.append(step)
        return result

    def _own_pass(self, computation: Computation, instruction: Instruction, inputs: list[_Value]) -> _Tree:
        opcode = instruction.opcode
        target = self._to_update(inputs.pop(0)) if opcode in _UPDATES else None
        for value in inputs:
            if opcode in PRODUCTS:
                self._store_if_cheaper(value)
            elif opcode not in (*_REDUCTIONS, *_UPDATES) and instruction.call_target != "MoveToDevice":
                self._store(value)
        step = Pass(instruction, _joined_reads(inputs), {}, computation=computation)
        result = self._add(step)
        written = next(iter(step.writes), None)
        if written and target:
            written.is_on_host = any(buffer.is_on_host for buffer in (target, *step.reads))
            target.is_on_host = written.is_on_host
            step.writes[written] = min(written.nbytes, sum(shape_bytes(value.shape) for value in inputs))
            step.reads[target], step.replaces[written] = 0, target
        elif written and opcode == "gather":
            step.reads = {buffer: min(nbytes, written.nbytes) for buffer, nbytes in step.reads.items()}
        elif written and instruction.call_target == "MoveToHost":
            written.is_on_host = True
        outputs = list(step.writes)
        for output, operand in _aliases(instruction):
            step.replaces[outputs[output]] = self._store(inputs[operand])
        return result

    def _loop(self, computation: Computation, loop: Instruction, starts: list[_Value]) -> _Tree:
        body = self._module.computations[loop.callees("body")[0]]
        # A constant that the loop only reads is computed inside it. A buffer stands for any other part of its state.
        unchanged = flow.unchanged_slots(body)
        inside = [
            _Value(start.instruction, start.shape, {})
            if number in unchanged and not start.reads
            else _Value.held_in(Buffer(start.instruction, start.shape, any(one.is_on_host for one in start.reads)))
            for number, start in enumerate(starts)
        ]
        builder = _Builder(self._module, list(_joined_reads(inside)))
        ends = list(_leaves(builder.follow(body, [_tree_of(loop.shape, inside)])))
        changed = [number for number in range(len(starts)) if number not in unchanged]
        program = builder.finish([ends[number] for number in changed])

        step = Pass(loop, {}, {}, bodies=[program], repeats=flow.trip_count(self._module, computation, loop) or 1)
        results = list(starts)
        for number, end in zip(changed, program.results):
            before = self._to_update(starts[number])
            after = Buffer(end.made_by, end.shape, end.is_on_host, is_loop_state=True)
            before.is_on_host = after.is_on_host
            step.reads[before], step.writes[after], step.replaces[after] = 0, 0, before
            results[number] = _Value.held_in(after)
        step.reads |= {self._store(starts[number]): 0 for number in unchanged if starts[number].reads}
        self._passes.append(step)
        return _tree_of(loop.shape, results)

    def _branches(self, conditional: Instruction, operands: list[_Tree]) -> _Tree:
        step = Pass(conditional, {self._store(value): 0 for value in _leaves(operands)}, {})
        names = conditional.callees("branch_computations", "true_computation", "false_computation")
        for name, operand in zip(names, operands[1:]):
            branch, given = self._module.computations[name], [self._store(value) for value in _leaves(operand)]
            builder = _Builder(self._module, list(dict.fromkeys(given)))
            argument = _tree_of(_parameters(branch)[0].shape, map(_Value.held_in, given))
            step.bodies.append(builder.finish(list(_leaves(builder.follow(branch, [argument])))))
        result = self._add(step)
        step.writes = dict.fromkeys(step.writes, 0)
        return result


def _fuse_outputs(passes: list[Pass], results: set[Buffer]) -> list[Pass]:
    """Where a single light pass reads a product, the product does that pass's work too, and is never stored."""
    readers = Counter(buffer for step in passes for buffer in step.reads)
    products = {
        buffer: step
        for step in passes
        if step.instruction.opcode in PRODUCTS
        for buffer in step.writes
        if readers[buffer] == 1 and buffer not in results
    }
    absorbed = set()
    for step in passes:
        is_light = step.is_elementwise or step.instruction.opcode in ("reduce", "dynamic-update-slice")
        whole = (buffer for buffer, nbytes in step.reads.items() if buffer in products and nbytes == buffer.nbytes)
        if is_light and (buffer := next(whole, None)):
            product = products[buffer]
            absorbed.add(product)
            step.reads = {one: nbytes for one, nbytes in step.reads.items() if one is not buffer} | product.reads
            step.instruction, step.computation, step.is_elementwise = product.instruction, product.computation, False
    return [step for step in passes if step not in absorbed]
