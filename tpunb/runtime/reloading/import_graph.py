"""Finds which modules must be reloaded after an edit, and in which order."""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib.util
import string
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

_ONLY_WORDS = bytes(32 if chr(byte) in string.punctuation.replace("_", "") else byte for byte in range(256))


class Source(NamedTuple):
    code: bytes
    package: str | None  # to which its relative imports refer


def reload_order(changed: Collection[str], sources: Mapping[str, Source]) -> list[str]:
    """Returns the changed modules and all that depend on them.

    A module comes after the modules that it imports, because it may have copied their values. The modules of an import
    cycle are listed twice.
    """
    stale = _with_dependants(changed, sources)
    imports = {module: (_imports(sources[module]) & stale) - {module} for module in stale}
    order = _imported_first(imports)
    position = {module: number for number, module in enumerate(order)}
    # A module that imports a later one is in a cycle. From the first such module on, all are reloaded again.
    too_early = (n for n, module in enumerate(order) if any(position[other] > n for other in imports[module]))
    return order + order[next(too_early, len(order)) :]


def _with_dependants(changed: Collection[str], sources: Mapping[str, Source]) -> set[str]:
    """Parsing is slow, so it parses only the modules that mention a stale one, or that lie inside it."""
    last_names = {_last_name(module) for module in sources}
    mentioning = defaultdict(list)
    for module, source in sources.items() if changed else ():
        for word in last_names.intersection(
            [*source.code.translate(_ONLY_WORDS).split(), *module.encode().split(b".")]
        ):
            mentioning[word].append(module)
    stale, pending = set(changed), list(changed)
    while pending:
        module = pending.pop()
        for other in mentioning[_last_name(module)]:
            if other not in stale and module in _imports(sources[other]):
                stale.add(other)
                pending.append(other)
    return stale


def _last_name(module: str) -> bytes:
    return module.rpartition(".")[2].encode()


def _imported_first(imports: Mapping[str, frozenset[str]]) -> list[str]:
    """A depth-first order. It keeps its own stack, as a chain of imports may be deeper than Python's."""
    order, seen = [], set()
    pending = [(module, False) for module in sorted(imports, reverse=True)]
    while pending:
        module, are_imports_done = pending.pop()
        if are_imports_done:
            order.append(module)
        elif module not in seen:
            seen.add(module)
            pending += [(module, True), *((other, False) for other in sorted(imports[module], reverse=True))]
    return order


@functools.lru_cache(maxsize=4096)
def _imports(source: Source) -> frozenset[str]:
    """Returns the absolute names of everything that the source imports, whether or not each is a module."""
    names: set[str] = set()
    with contextlib.suppress(SyntaxError, ImportError):  # broken code is reported when it is reloaded or run
        for node in ast.walk(ast.parse(source.code)):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), source.package)
                names |= {base, *(f"{base}.{alias.name}" for alias in node.names)}
    return frozenset(names)
