"""The lines of a run's log. Each is a JSON object: first the header, and then entries, each with a `type`."""

from __future__ import annotations

import json
from typing import Any

from tpunb.model.stacks import DeadThread

FORMAT, VERSION = "tpunb-run", 1
MAX_STEP = 2**63 - 1
DELAY = "delay"  # what the warning is about that says why a pause or a stop takes a while
Header = dict[str, Any]

_NUMBER, _MAYBE = (int, float), (int, float, type(None))
# The fields that readers rely on. A list stands for a list of its one type.
HEADER: dict[str, Any] = {"id": str, "name": str, "time": _NUMBER, "slice": str, "simulated": bool, "ranks": int}
HEADER |= {"peak_flops": _NUMBER, "tokens_per_step": _MAYBE, "flops_per_step": _MAYBE}
_ENTRIES: dict[str, dict[str, Any]] = {
    "metrics": {"step": [int], "time": [_NUMBER], "values": dict, "host": int, "rank": int},
    "steps": {"step": [int], "seconds": [_NUMBER], "waiting": [_NUMBER], "compiling": [_NUMBER]},
    "loop": {"start": int, "stop": _MAYBE},
    "attempt": {"number": int, "cause": str},
    "memory": {"bytes": _MAYBE, "capacity": _MAYBE},
    "counters": {"counts": dict},
    "output": {"lines": [str]},
    "note": {"text": str},
    "step program": {},  # another of a script's programs counts as its step, and the rank's steps begin again
    "forget": {"names": [str]},  # these metrics were tracked while something else was taken for the step
    "trackable": {"names": [str], "stops_on_nan": bool},  # the run has gone without metrics for some steps
    "warning": {"text": str},
    "pause": {"places": (str, type(None))},  # None when the run goes on
    "dead thread": {"name": str, "error": str},
    "command": {},  # the part of what the run is that a list of runs needs
    "provenance": {"parts": dict},  # the bulk of it
    "end": {"state": str, "time": _NUMBER},
}


def has_fields(entry: dict[str, Any], fields: dict[str, Any]) -> bool:
    def fits(value: Any, kind: Any) -> bool:
        if isinstance(kind, list):
            return isinstance(value, list) and all(issubclass(found, kind[0]) for found in set(map(type, value)))
        return isinstance(value, kind)

    return all(name in entry and fits(entry[name], kind) for name, kind in fields.items())


def is_well_formed(entry: dict[str, Any]) -> bool:
    fields = _ENTRIES.get(str(entry.get("type")), {})
    if not has_fields(entry, fields) or not isinstance(entry.get("rank", 0), int):
        return False
    steps = (
        [min(entry["step"], default=0), max(entry["step"], default=0)]
        if "step" in fields
        else [entry[name] for name in ("start", "stop") if name in fields]
    )
    if any(step is not None and not abs(step) <= MAX_STEP for step in steps):
        return False
    columns = [entry[name] for name, kind in fields.items() if isinstance(kind, list)]
    columns += entry["values"].values() if "values" in fields else ()
    return all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns)


def dead_thread_entry(rank: int, death: DeadThread) -> dict[str, Any]:
    return {"type": "dead thread", "rank": rank, "name": death.name, "error": death.error}


def provenance_entry(parts: dict[str, Any]) -> dict[str, Any]:
    """The size on both sides of the parts lets a reader jump over them, and check where it has landed."""
    size = len(encode_entry(parts)) - 1
    return {"type": "provenance", "size": size, "parts": parts, "after": size}


def encode_entry(entry: dict[str, Any]) -> bytes:
    return json.dumps(entry, separators=(",", ":")).encode() + b"\n"
