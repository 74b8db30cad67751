"""What a cell or a function takes from earlier cells: their functions, and their plain variables."""

from __future__ import annotations

import inspect
import linecache
import sys
import textwrap
import tokenize
from collections import defaultdict
from collections.abc import Mapping
from types import FunctionType
from typing import Any

from tpunb.protection.pinning.reading import Reads
from tpunb.provenance import flags, sources

EFFORT = 5000  # the objects to look through. Functions and settings are near, and the rest is data


def describe(
    main: Mapping[str, str], reads: Reads, namespace: Mapping[str, Any], synced: sources.SyncedFiles, cuts: list[str]
) -> tuple[dict[str, str], dict[str, Any]]:
    """Gives the variables, and the fields for the source. `main` has the cell's code, if there is one."""
    values = {name: namespace[name] for name in sorted(reads.names - reads.perhaps_assigned) if name in namespace}
    texts = defaultdict(set)
    for function in reads.functions:
        texts[f"def {function.__qualname__}"].add(_source_of(function))
        values |= _captured_by(function)
    for kind in reads.classes:
        values |= {f"{kind.__name__}.{name}": value for name, value in vars(kind).items() if name[0] != "_"}
    code = dict(main) | {name: "\n".join(sorted(found)) for name, found in texts.items() if any(found)}
    files = synced.read(synced.reached_from(code="\n".join(code.values()), modules=sorted(reads.modules)))
    settings = {name: value for name, value in values.items() if name[0] != "_" and flags.is_setting(name, value)}
    return flags.bounded(flags.of_values(settings, cuts), "variable", cuts), sources.stored(code, files, cuts)


def reads_of_loop(loop: Any, synced: sources.SyncedFiles) -> tuple[Reads, Mapping[str, Any]]:
    """What a training function reads, and the variables that those names mean."""
    namespace = getattr(loop, "__globals__", None) or vars(sys.modules["__main__"])
    reads = Reads(effort=EFFORT).follow((), namespace, [loop])
    if type(loop) is FunctionType and loop not in reads.functions and loop.__code__.co_filename not in synced.files:
        reads.functions.insert(0, loop)  # it is from a module that isn't stored
    return reads, namespace


def _source_of(function: FunctionType) -> str:
    """`inspect.getsource` would look through all modules first."""
    code = function.__code__
    try:
        return textwrap.dedent(
            "".join(inspect.getblock(linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]))
        )
    except (tokenize.TokenError, SyntaxError):  # a lambda in the middle of a statement
        return linecache.getline(code.co_filename, code.co_firstlineno).lstrip()


def _captured_by(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        try:
            found[f"{function.__name__}.{name}"] = cell.cell_contents
        except ValueError:  # it has no value yet
            continue
    return found
