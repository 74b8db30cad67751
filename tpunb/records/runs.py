"""What a run is started with, and the lines of its log."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from tpunb.records.requests import Wanted

FORMAT, VERSION = "tpunb-run", 1


def encode_entry(entry: dict[str, Any]) -> bytes:
    return json.dumps(entry, separators=(",", ":")).encode() + b"\n"


@dataclass(frozen=True)
class DatasetSource:
    kind: str  # "variable" on host 0, a "function" that makes it, Ray's "lineage", or Arrow "blocks"
    value: Any
    split: bool = True


@dataclass(frozen=True)
class Job:
    function: Any  # a parcel of the function and its config
    sources: dict[str, DatasetSource]
    run_config: Any  # a parcel
    wanted: Wanted
    own_slice: str | None  # that the submitting notebook holds
