"""Parses HLO text into computations, instructions, shapes and source locations."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

_HEADING = re.compile(r"(ENTRY )?%?([\w.\-]+) .*\{\s*$")
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?%?([\w.\-]+) = (.*?) ([a-z][\w\-]*)\(")
_ARRAY = re.compile(r"\b([a-z]+[0-9]*[a-z0-9]*)\[((?:<=)?[0-9]+(?:,(?:<=)?[0-9]+)*|)\]")
_BRACKET = re.compile(r"[()\[\]{},]")
_JSON_LINES = re.compile(r'\{\n(?:".*\n)+(?=\})')  # a kernel's cost and metadata break its instruction's line
_TABLES = ("FileNames", "FunctionNames", "FileLocations", "StackFrames")


class Frame(NamedTuple):
    """A place in the Python code that an instruction was traced from."""

    file: str
    line: int
    function: str


def arrays(shape: str) -> list[tuple[str, tuple[int, ...]]]:
    """Returns the element type and the dimensions of each array in a shape. The shape may be a tuple of arrays."""
    return [(kind, tuple(map(int, re.findall(r"[0-9]+", dims)))) for kind, dims in _ARRAY.findall(shape)]


def shape_bytes(shape: str) -> int:
    """Returns the total size of the arrays in a shape. Each array is rounded up to whole bytes."""

    def bits(kind: str) -> int:
        if width := re.match(r"[a-z]+([0-9]+)", kind):
            return int(width[1])
        return 8 if kind == "pred" else 0

    return sum(-(-math.prod(dims) * bits(kind) // 8) for kind, dims in arrays(shape))


def split_bracketed(text: str) -> tuple[list[str], str]:
    """Splits a list at its commas, and returns the items and the text after the closing bracket.

    `text` starts just after the list's opening bracket.
    """
    items, depth, start = [], 0, 0
    for mark in _BRACKET.finditer(text):
        if mark[0] in "([{":
            depth += 1
        elif mark[0] in ")]}":
            depth -= 1
        if depth < 0 or (depth == 0 and mark[0] == ","):
            items.append(text[start : mark.start()].strip())
            start = mark.end()
        if depth < 0:
            return list(filter(None, items)), text[start:]
    raise ValueError("a bracket is never closed")


@lru_cache(maxsize=64)
def tuple_shapes(shape: str) -> list[str]:
    """Returns the shapes of a tuple's elements."""
    return split_bracketed(re.sub(r"/\*.*?\*/", "", shape)[1:])[0]


@dataclass(eq=False)
class Instruction:
    """One line of a computation, of the form `name = shape opcode(arguments), attributes`."""

    name: str
    shape: str
    opcode: str
    arguments: list[str]
    attributes: str

    @cached_property
    def operands(self) -> list[str]:
        """The names of the arguments, without their shapes."""
        return [re.split(r"[ %/]", argument)[-1] for argument in self.arguments]

    @cached_property
    def call_target(self) -> str | None:
        """The name of what a custom call calls."""
        target = self.attribute("custom_call_target", r'"[^"]*"') if self.opcode == "custom-call" else None
        return target and target.strip('"')

    @cached_property
    def op_name(self) -> str:
        """The framework's name for the operation, with its scopes. It is empty if there is none."""
        return (self.attribute("op_name", r'"[^"]*"') or "").strip('"')

    def attribute(self, name: str, value: str = r"[^\s,}]+") -> str | None:
        """Returns the text of an attribute, or None if it is absent. `value` is a pattern that the text must match."""
        match = re.search(rf"(?<![\w\"]){name}=({value})", self.attributes)
        return match[1] if match else None

    def numbers(self, name: str) -> list[int]:
        """Returns the integers in an attribute such as `dimensions={0,1}`."""
        return [int(n) for n in re.findall(r"[0-9]+", self.attribute(name, r"\{[0-9,]*\}") or "")]

    def callees(self, *names: str) -> list[str]:
        """Returns the names of the computations that the attributes in `names` refer to."""
        lists = (self.attribute(name, r"\{[^}]*\}|%?[\w.\-]+") or "" for name in names)
        return [callee for text in lists for callee in re.findall(r"[\w.\-]+", text)]

    def __str__(self) -> str:
        return f"{self.name} = {self.shape} {self.opcode}(…){self.attributes.partition(', backend_config')[0]}"[:300]


@dataclass(eq=False)
class Computation:
    """A function in an HLO module. `root` is the instruction whose result the function returns."""

    name: str
    instructions: dict[str, Instruction] = field(default_factory=dict)
    root: Instruction | None = None

    @cached_property
    def users(self) -> dict[str, list[Instruction]]:
        """The instructions that use each value, by the name of the value."""
        users: dict[str, list[Instruction]] = {}
        for instruction in self.instructions.values():
            if instruction.opcode == "constant":  # its argument is a literal, not a name
                continue
            for operand in dict.fromkeys(instruction.operands):
                users.setdefault(operand, []).append(instruction)
        return users

    def parameter(self, number: int) -> Instruction | None:
        found = (i for i in self.instructions.values() if i.opcode == "parameter" and i.arguments == [str(number)])
        return next(found, None)


class Module:
    """A parsed HLO program. `entry` is the computation where the program starts."""

    def __init__(self, text: str) -> None:
        self.computations: dict[str, Computation] = {}
        self.entry = Computation("")
        self.header = text.lstrip().partition("\n")[0]
        self.skipped: list[str] = []  # the lines that could not be parsed
        self._tables: dict[str, dict[int, str]] = {name: {} for name in _TABLES}
        self._stack = cache(self._read_stack)
        current: Computation | None = None
        table: dict[int, str] = {}
        for line in _JSON_LINES.sub(lambda lines: lines[0].replace("\n", ""), text).splitlines():
            if not line.strip() or line.startswith("HloModule"):
                continue
            if current is None and line in _TABLES:
                table = self._tables[line]
            elif current is None and (row := re.fullmatch(r"([0-9]{1,9}) (.*)", line)):
                table[int(row[1])] = row[2]
            elif current is None and (heading := _HEADING.match(line)):
                current = self.computations[heading[2]] = Computation(heading[2])
                if heading[1]:
                    self.entry = current
            elif line.startswith("}") and current is not None:
                current = None
            elif current is None or not _add_instruction(current, line):
                self.skipped.append(line.strip())

    def frames(self, instruction: Instruction) -> list[Frame]:
        """Returns the Python stack that an instruction was traced from, with the innermost frame first."""
        if file := instruction.attribute("source_file", r'"[^"]*"'):
            line = int(instruction.attribute("source_line", "[0-9]+") or 0)
            return [Frame(file.strip('"'), line, "")]
        return list(self._stack(int(instruction.attribute("stack_frame_id", "[0-9]{1,9}") or 0)))

    def _read_stack(self, number: int) -> list[Frame]:
        frames: list[Frame] = []
        while frame := self._row("StackFrames", number):
            place = self._row("FileLocations", frame.get("file_location_id", 0))
            file = self._tables["FileNames"].get(place.get("file_name_id", 0), "").strip('"')
            function = self._tables["FunctionNames"].get(place.get("function_name_id", 0), "").strip('"')
            frames.append(Frame(file, place.get("line", 0), function.rpartition(".")[2]))
            number = min(number, frame.get("parent_frame_id", 0)) - 1  # a parent's id is printed one too high
        return frames

    def _row(self, table: str, number: int) -> dict[str, int]:
        """Returns the `key=number` fields in a row of a source table. The result is empty if there is no such row."""
        return {key: int(value) for key, value in re.findall(r"(\w+)=([0-9]+)", self._tables[table].get(number, ""))}


def parse_instruction(line: str) -> Instruction | None:
    match = _INSTRUCTION.match(line)
    if not match:
        return None
    try:
        arguments, attributes = split_bracketed(line[match.end() :])
    except ValueError:
        return None
    return Instruction(match[1], match[2], match[3], arguments, attributes)


def _add_instruction(computation: Computation, line: str) -> bool:
    """Parses `line` and adds it to the computation. Returns False if the line is not an instruction."""
    if (instruction := parse_instruction(line)) is None:
        return False
    if "#" in line:
        for operand in instruction.operands:
            _spell_out_element(computation, operand)
    computation.instructions[instruction.name] = instruction
    if line.lstrip().startswith("ROOT "):
        computation.root = instruction
    return True


def _spell_out_element(computation: Computation, name: str) -> None:
    """Newer versions of XLA write a tuple's element as `tuple#2`, and leave out the instruction that takes it."""
    whole, _, index = name.rpartition("#")
    if not index.isdecimal() or not whole or name in computation.instructions:
        return
    _spell_out_element(computation, whole)
    if source := computation.instructions.get(whole):
        shape = tuple_shapes(source.shape)[int(index)]
        computation.instructions[name] = Instruction(name, shape, "get-tuple-element", [whole], f", index={index}")
