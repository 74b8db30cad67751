"""A window is a box within an array, with the grid of cells as which a picture shows it."""

from __future__ import annotations

import ast
import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

from tpunb.arrays.layout import Layout, Spans
from tpunb.model.errors import TpunbError
from tpunb.model.units import count_of

Plane = tuple[int | None, int | None]  # the dimensions that are drawn as rows and as columns
FINEST = 80, 128  # the most rows and columns of cells in a picture


@dataclass(frozen=True)
class Window:
    """Each cell covers `steps` rows and columns of the box, and all of the box's other dimensions."""

    spans: Spans
    plane: Plane
    most_cells: tuple[int, int] = FINEST

    @property
    def lengths(self) -> tuple[int, int]:
        """How many of the array's rows and columns the window has."""
        rows, columns = (1 if dim is None else self.spans[dim][1] - self.spans[dim][0] for dim in self.plane)
        return rows, columns

    @property
    def steps(self) -> tuple[int, int]:
        rows, columns = (max(1, math.ceil(length / most)) for length, most in zip(self.lengths, self.most_cells))
        return rows, columns

    @property
    def grid_shape(self) -> tuple[int, int]:
        rows, columns = (math.ceil(length / step) for length, step in zip(self.lengths, self.steps))
        return rows, columns

    @property
    def values_per_cell(self) -> int:
        return size_of(self.spans) // max(1, math.prod(self.lengths)) * math.prod(self.steps)


def default_plane(layout: Layout, spans: Spans | None = None) -> Plane:
    """Chooses the two dimensions that a picture of an array, or of a box in it, shows.

    It prefers dimensions longer than 1, then split dimensions, and then later dimensions. A vector has None for its
    rows, and a scalar has None for both.
    """
    is_long = [stop - start > 1 for start, stop in spans or whole(layout.shape)]
    ranked = sorted(range(len(layout.shape)), key=lambda dim: (is_long[dim], layout.ways[dim] > 1, dim))
    rows, columns = [None, None, *sorted(ranked[-2:])][-2:]
    return rows, columns


def whole(shape: tuple[int, ...]) -> Spans:
    return tuple((0, size) for size in shape)


def size_of(spans: Spans) -> int:
    return math.prod(stop - start for start, stop in spans)


def overlap(one: Spans, other: Spans) -> Spans | None:
    """The box that two boxes have in common, or None if they share no element."""
    common = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(one, other))
    return common if all(start < stop for start, stop in common) else None


def relative(part: Spans, outer: Spans) -> Spans:
    """Where `part` lies in an array that holds only `outer`."""
    return tuple((start - base, stop - base) for (start, stop), (base, _) in zip(part, outer))


def within(part: Spans, outer: Spans) -> tuple[slice, ...]:
    """`relative`, as an index."""
    return tuple(slice(*span) for span in relative(part, outer))


def format_spans(spans: Spans, shape: tuple[int, ...]) -> str:
    """Writes a box as an index, such as `[3, :, 10:20]`."""

    def word(start: int, stop: int, size: int) -> str:
        if stop == start + 1:
            return str(start)
        return ":" if (start, stop) == (0, size) else f"{start}:{stop}"

    return "[" + ", ".join(word(*span, size) for span, size in zip(spans, shape)) + "]"


def spans_of(keys: Sequence[Any], shape: tuple[int, ...]) -> Spans | None:
    """The box that NumPy indices select, one after the other. It is None if they select anything but a box."""
    spans, dims = list(whole(shape)), list(range(len(shape)))  # `dims` are those that no integer has taken away
    for key in keys:
        if (parts := _parts_of(key, len(dims))) is None:
            return None
        for dim, part in zip(list(dims), parts):
            first, size = spans[dim][0], spans[dim][1] - spans[dim][0]
            if isinstance(part, slice):
                start, stop, _ = part.indices(size)
            elif -size <= part < size:
                start, stop = int(part) % size, int(part) % size + 1
                dims.remove(dim)
            else:
                raise TpunbError(f"The index {part} is outside dim {dim}, whose size is {size}. Use one below that.")
            spans[dim] = first + start, first + max(start, stop)
    return tuple(spans)


def _parts_of(key: Any, rank: int) -> list[Any] | None:
    """An integer or a slice without a step for each dimension, if that is all that an index has."""
    parts = list(key) if isinstance(key, tuple) else [key]
    gaps = [position for position, part in enumerate(parts) if part is Ellipsis]
    if len(gaps) > 1 or not all(part is Ellipsis or _is_integer(part) or _is_plain_slice(part) for part in parts):
        return None
    if (given := len(parts) - len(gaps)) > rank:
        raise TpunbError(f"That index has {given} parts, and the array has {count_of(rank, 'dimension')}. Give fewer.")
    gap = gaps[0] if gaps else given
    return [*parts[:gap], *[slice(None)] * (rank - given), *parts[gap + 1 :]]


def _is_integer(part: Any) -> bool:
    return isinstance(part, numbers.Integral) and not isinstance(part, bool)


def _is_plain_slice(part: Any) -> bool:
    ends = (part.start, part.stop, part.step) if isinstance(part, slice) else ("",)
    return all(end is None or _is_integer(end) for end in ends) and part.step in (None, 1)


def _is_one_index(tree: ast.expr) -> TypeGuard[ast.Subscript]:
    return isinstance(tree, ast.Subscript) and isinstance(tree.value, ast.Name)


def parse_spans(text: str, shape: tuple[int, ...]) -> Spans:
    """Reads an index as a user types it, with or without its brackets. No code is run."""

    def literal(node: ast.expr | None) -> Any:
        if isinstance(node, ast.Tuple):
            return tuple(map(literal, node.elts))
        if isinstance(node, ast.Slice):
            return slice(literal(node.lower), literal(node.upper), literal(node.step))
        return node and ast.literal_eval(node)

    try:
        tree = ast.parse(f"_[{text.strip().removeprefix('[').removesuffix(']') or '...'}]", mode="eval").body
        spans = spans_of([literal(tree.slice)], shape) if _is_one_index(tree) else None
    except (SyntaxError, ValueError, TypeError):
        spans = None
    if spans is None:
        raise TpunbError(f"Can't read {text!r} as an index. Write whole numbers and ranges, such as 3, 10:20.")
    if not size_of(spans):
        raise TpunbError(f"{text} selects nothing from the shape {list(shape)}. Widen it.")
    return spans
