"""A program as a list of passes over memory. `fusion.py` makes one."""

from __future__ import annotations

from dataclasses import dataclass, field

from tpunb.planning.hlo.text import Computation, Instruction, shape_bytes


@dataclass(eq=False)
class Buffer:
    made_by: Instruction
    shape: str
    is_on_host: bool = False
    is_loop_state: bool = False
    is_constant: bool = False  # part of the program, as an array is that a function closes over

    def __post_init__(self) -> None:
        self.nbytes = shape_bytes(self.shape)


@dataclass(eq=False)
class Pass:
    """One pass over memory. `reads` and `writes` give the bytes that it touches in each buffer."""

    instruction: Instruction
    reads: dict[Buffer, int]
    writes: dict[Buffer, int]
    replaces: dict[Buffer, Buffer] = field(default_factory=dict)  # by written buffer, the one that it updates
    bodies: list[Program] = field(default_factory=list)  # of a loop, or of a conditional's branches
    repeats: int = 1  # of the body
    computation: Computation | None = None  # where a product's operands are
    is_elementwise: bool = False
    reordered: frozenset[Buffer] = frozenset()  # those that it reads in another order than it writes


@dataclass
class Program:
    given: list[Buffer]
    passes: list[Pass]
    results: list[Buffer]
