"""HLO text as computations, instructions, shapes and source locations."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from functools import cached_property

_HEADING = re.compile(r"(ENTRY )?%?([\w.\-]+) .*\{\s*$")
_INSTRUCTION = re.compile(r"\s*(ROOT )?%?([\w.\-]+) = (.*?) ([a-z][\w\-]*)\(")
_ARRAY = re.compile(r"\b([a-z]+[0-9]*[a-z0-9]*)\[((?:<=)?[0-9]+(?:,(?:<=)?[0-9]+)*|)\]")
_BRACKET = re.compile(r"[()\[\]{},]")
_TABLES = ("FileNames", "FunctionNames", "FileLocations", "StackFrames")
Frame = tuple[str, int, str]  # file, line and function


def arrays(shape: str) -> list[tuple[str, tuple[int, ...]]]:
    """The type and the dimensions of each array in a shape, which may be a tuple."""
    return [(kind, tuple(map(int, re.findall(r"[0-9]+", dims)))) for kind, dims in _ARRAY.findall(shape)]


def shape_bytes(shape: str) -> int:
    def bits(kind: str) -> int:
        width = re.match(r"[a-z]+([0-9]+)", kind)
        return int(width[1]) if width else 8 * (kind == "pred")

    return sum(-(-math.prod(dims) * bits(kind) // 8) for kind, dims in arrays(shape))


def split_bracketed(text: str) -> tuple[list[str], str]:
    """The items of a list whose opening bracket came just before `text`, and what follows its end."""
    items, depth, start = [], 0, 0
    for mark in _BRACKET.finditer(text):
        depth += (mark[0] in "([{") - (mark[0] in ")]}")
        if depth < 0 or (depth == 0 and mark[0] == ","):
            items.append(text[start : mark.start()].strip())
            start = mark.end()
        if depth < 0:
            return list(filter(None, items)), text[start:]
    raise ValueError("a bracket is never closed")


@dataclass(eq=False)
class Instruction:
    name: str
    shape: str
    opcode: str
    arguments: list[str]
    attributes: str

    @cached_property
    def operands(self) -> list[str]:
        return [re.split(r"[ %/]", argument)[-1] for argument in self.arguments]

    def attribute(self, name: str, value: str = r"[^\s,}]+") -> str | None:
        match = re.search(rf"(?<![\w\"]){name}=({value})", self.attributes)
        return match[1] if match else None

    def numbers(self, name: str) -> list[int]:
        return [int(n) for n in re.findall(r"[0-9]+", self.attribute(name, r"\{[0-9,]*\}") or "")]

    def callees(self, *names: str) -> list[str]:
        lists = (self.attribute(name, r"\{[^}]*\}|%?[\w.\-]+") or "" for name in names)
        return [callee for text in lists for callee in re.findall(r"[\w.\-]+", text)]

    def __str__(self) -> str:
        return f"{self.name} = {self.shape} {self.opcode}(…){self.attributes.partition(', backend_config')[0]}"[:300]


@dataclass(eq=False)
class Computation:
    name: str
    instructions: dict[str, Instruction] = field(default_factory=dict)
    root: Instruction | None = None

    @cached_property
    def users(self) -> dict[str, list[Instruction]]:
        users: dict[str, list[Instruction]] = {}
        for instruction in self.instructions.values():
            for operand in dict.fromkeys(instruction.operands if instruction.opcode != "constant" else ()):
                users.setdefault(operand, []).append(instruction)
        return users

    def parameter(self, number: int) -> Instruction | None:
        found = (i for i in self.instructions.values() if i.opcode == "parameter" and i.arguments == [str(number)])
        return next(found, None)


class Module:
    def __init__(self, text: str) -> None:
        self.computations: dict[str, Computation] = {}
        self.entry = Computation("")
        self.skipped: list[str] = []  # lines that are neither instructions nor anything else known
        self._tables: dict[str, dict[int, str]] = {name: {} for name in _TABLES}
        current: Computation | None = None
        table: dict[int, str] = {}
        for line in text.splitlines():
            if not line.strip() or line.startswith("HloModule"):
                continue
            if current is None and line in _TABLES:
                table = self._tables[line]
            elif current is None and (row := re.fullmatch(r"([0-9]{1,9}) (.*)", line)):
                table[int(row[1])] = row[2]
            elif current is None and (heading := _HEADING.match(line)):
                current = self.computations[heading[2]] = Computation(heading[2])
                self.entry = current if heading[1] else self.entry
            elif line.startswith("}") and current is not None:
                current = None
            elif current is None or not _add_instruction(current, line):
                self.skipped.append(line.strip())

    def frames(self, instruction: Instruction) -> list[Frame]:
        """Where it was written, innermost first."""
        if file := instruction.attribute("source_file", r'"[^"]*"'):
            return [(file.strip('"'), int(instruction.attribute("source_line", "[0-9]+") or 0), "")]
        frames: list[Frame] = []
        number = int(instruction.attribute("stack_frame_id", "[0-9]{1,9}") or 0)
        while frame := self._row("StackFrames", number):
            place = self._row("FileLocations", frame.get("file_location_id", 0))
            file, function = (
                self._tables[table].get(place.get(key, 0), "").strip('"')
                for table, key in (("FileNames", "file_name_id"), ("FunctionNames", "function_name_id"))
            )
            frames.append((file, place.get("line", 0), function.rpartition(".")[2]))
            number = min(number, frame.get("parent_frame_id", 0)) - 1  # a parent's id is printed one too high
        return frames

    def _row(self, table: str, number: int) -> dict[str, int]:
        return {key: int(value) for key, value in re.findall(r"(\w+)=([0-9]+)", self._tables[table].get(number, ""))}


def _add_instruction(computation: Computation, line: str) -> bool:
    if not (match := _INSTRUCTION.match(line)):
        return False
    try:
        arguments, attributes = split_bracketed(line[match.end() :])
    except ValueError:
        return False
    instruction = computation.instructions[match[2]] = Instruction(match[2], match[3], match[4], arguments, attributes)
    if match[1]:
        computation.root = instruction
    return True
