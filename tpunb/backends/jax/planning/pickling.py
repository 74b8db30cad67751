"""Values for another process, with the jitted functions and pytree classes that plain pickling would break."""

from __future__ import annotations

import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import jax

from tpunb.backends.jax import private
from tpunb.transport.serialization import Parcel, pack, reduce_function, unpack


@dataclass(frozen=True)
class Carried:
    value: Parcel
    nodes: Parcel  # the classes from cells that are pytrees, each with its two functions
    what: str

    def open(self) -> Any:
        # Flax registers a subclass as it is created, which is before unpickling has given it its fields.
        with mock.patch.object(jax.tree_util, "register_dataclass"):
            nodes = unpack(self.nodes, self.what)
        for kind, functions in nodes.items():
            if private.pytree_functions(kind) is None:
                jax.tree_util.register_pytree_node(kind, *functions)
        return unpack(self.value, self.what)


def _reduce_closure(function: Any) -> Any:
    """Pickles a wrapper that a library has made, as `jax.checkpoint` does, without copying the library's globals."""
    if not isinstance(function, types.FunctionType) or "-packages" not in function.__code__.co_filename:
        return None
    if function.__module__ != "__main__" and "<locals>" not in function.__qualname__:
        return None
    return reduce_function(function)


def carry(value: Any, what: str, reduce: Callable[[Any], Any] = lambda _: None) -> Carried:
    nodes = {}

    def reduce_part(part: Any) -> Any:
        if isinstance(part, type) and part.__module__ == "__main__" and (functions := private.pytree_functions(part)):
            nodes[part] = functions
        return reduce(part) or private.reduce_jitted(part) or _reduce_closure(part)

    packed = pack(value, what, reduce_part).copy()
    return Carried(packed, pack(dict(nodes), what, reduce_part).copy(), what)
