"""Evaluates the expression that a view is about."""

from __future__ import annotations

import ast
import functools
import operator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tpunb.arrays import windows
from tpunb.arrays.layout import Spans
from tpunb.arrays.reader import ArrayReader
from tpunb.arrays.shards import layout_or_problem

if TYPE_CHECKING:
    from tpunb.ops.context import OpContext


@dataclass(frozen=True)
class Subject:
    """How a value relates to the expression that the user wrote."""

    name: str  # the expression, without the index that `spans` stands for
    spans: Spans | None = None  # the part that is meant, if the expression slices an array
    is_new_array: bool = False  # the expression indexes an array in a way that has made another


def evaluate(host: OpContext, expr: str) -> tuple[Any, Subject]:
    """A slice of an array is given as that array and a box, as JAX would move the slice to other devices."""
    tree = host.parse(expr).body
    subscripts: list[ast.Subscript] = []
    while isinstance(tree, ast.Subscript):
        subscripts.insert(0, tree)
        tree = tree.value
    value, keys = host.evaluate(tree), [host.evaluate(subscript.slice) for subscript in subscripts]
    while keys and (array := _array_behind(host.arrays, value)) is None:  # a container, as in `params["w"][0]`
        value = value[keys.pop(0)]
    if not keys:
        return value, Subject(expr)
    shape = layout_or_problem(host.arrays, array).shape
    if (spans := windows.spans_of(keys, shape)) is None:
        return functools.reduce(operator.getitem, keys, value), Subject(expr, is_new_array=True)
    sliced = subscripts[-len(keys)].value
    name = ast.get_source_segment(expr.strip(), sliced)
    is_bare = isinstance(sliced, ast.Name | ast.Attribute | ast.Subscript | ast.Call)
    return array, Subject(f"{name}" if is_bare else f"({name})", None if spans == windows.whole(shape) else spans)


def _array_behind(reader: ArrayReader, value: Any) -> Any:
    """The array that an index of `value` selects from: itself, or the one in a Flax variable.

    Any other wrapper may do more than select, as one that is quantised does.
    """
    leaves = reader.leaves(value) if hasattr(value, "shape") else []
    if len(leaves) != 1 or leaves[0][1].shape != value.shape:
        return None
    indexer = getattr(getattr(type(value), "__getitem__", None), "__module__", None) or ""
    return leaves[0][1] if leaves[0][1] is value or indexer.startswith(("jax.", "flax.nnx.variablelib")) else None
