"""Finds leaves in users' values: in pytrees, and in the attributes of plain objects."""

from __future__ import annotations

import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

OPAQUE = (type, types.ModuleType, types.FunctionType, str, int, float, np.ndarray, *weakref.ProxyTypes)
_SKIMMED_LENGTH = 100
Found = list[tuple[str, Any]]  # values, each with its path


def find(value: Any, is_wanted: Callable[[Any], bool], depth: int, skim: bool) -> Found:
    """The wanted leaves of a pytree. It also looks into plain objects, down to `depth` levels.

    `skim` passes over long containers with nothing wanted at either end.
    """
    return _Search(is_wanted, skim).below(value, depth)


class _Search:
    def __init__(self, is_wanted: Callable[[Any], bool], skim: bool) -> None:
        self._is_wanted, self._skim = is_wanted, skim
        self._sparse = getattr(sys.modules.get("jax.experimental.sparse"), "JAXSparse", ())
        self._entered: dict[int, Any] = {}  # the containers that JAX has refused, which may hold themselves

    def below(self, value: Any, depth: int) -> Found:
        try:
            flat = jax.tree_util.tree_flatten_with_path(value, self._stops_at if self._skim or self._sparse else None)
        except RecursionError:  # a cycle
            return self._among(_items(value), depth - 1) if type(value) is dict and depth else []
        except Exception:  # keys that can't be sorted, or a node whose own code raises
            return self._around(value, depth)
        found = []
        for path, leaf in flat[0]:
            try:
                if self._is_wanted(leaf):
                    found.append((jax.tree_util.keystr(path), leaf))
                elif depth and _may_hold_arrays(type(leaf)):
                    found += self._among(_attributes(leaf), depth - 1, jax.tree_util.keystr(path))
            except Exception:  # an object that raises when it is asked for its class, as a lazy proxy may, is no array
                continue
        return found

    def _among(self, children: Found, depth: int, prefix: str = "") -> Found:
        return [(prefix + step + rest, leaf) for step, child in children for rest, leaf in self.below(child, depth)]

    def _around(self, value: Any, depth: int) -> Found:
        """Takes one level apart, so that a node which JAX refuses doesn't hide the others."""
        if id(value) in self._entered:
            return []
        self._entered[id(value)] = value
        try:
            flat, _ = jax.tree_util.tree_flatten_with_path(value, lambda node: node is not value)
            children = [(jax.tree_util.keystr(path), child) for path, child in flat]
        except Exception:
            children = _items(value) if isinstance(value, dict) else _attributes(value)
        return self._among(children, depth)

    def _stops_at(self, value: Any) -> bool:
        if issubclass(type(value), self._sparse):  # its parts have names only as attributes
            return True
        if not self._skim or type(value) not in (list, tuple, dict) or len(value) <= _SKIMMED_LENGTH:
            return False
        items = value.values() if type(value) is dict else value
        return not find([next(iter(items)), next(reversed(items))], self._is_wanted, 1, skim=True)


def _items(mapping: dict[Any, Any]) -> Found:
    return [(f"[{key!r}]", child) for key, child in list(mapping.items())]


def _attributes(value: Any) -> Found:
    return [(f".{name}", child) for name, child in list(getattr(value, "__dict__", {}).items())]


def _may_hold_arrays(kind: type) -> bool:
    # tpunb's own objects, such as `Checkpoints`, lead to all variables. A JAX array may have a copy on the host.
    is_not_the_users = str(kind.__module__).partition(".")[0] in ("tpunb", "jaxlib")
    return bool(kind.__dictoffset__) and not issubclass(kind, OPAQUE) and not is_not_the_users
