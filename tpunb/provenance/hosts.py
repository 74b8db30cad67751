"""Host 0's part of the record of what a run is."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tpunb.files.mirror import Mirror
from tpunb.process.background import log_errors
from tpunb.protection.pinning.reading import Reads, reads_of_cell
from tpunb.provenance import definitions, machine, sources
from tpunb.run_log.entries import provenance_entry

Write = Callable[[dict[str, Any]], None]


def record_machine(write: Write) -> None:
    with log_errors("recording the packages"):
        write(provenance_entry(machine.describe()))


def record_cell(
    write: Write, cell: str, to_python: Callable[[str], str], namespace: Mapping[str, Any], mirror: Mirror
) -> None:
    with log_errors("recording a cell"):
        cuts, synced = list[str](), sources.SyncedFiles(mirror.files, mirror.paths)
        reads = reads_of_cell(to_python(cell), namespace, Reads(effort=definitions.EFFORT))
        variables, source = definitions.describe({"cell": cell.strip("\n")}, reads, namespace, synced, cuts)
        write(provenance_entry(source | {"cuts": cuts}))
        write({"type": "command", "variables": variables})


def record_own_script(write: Write, target: str, is_module: bool) -> None:
    """For a script that only the hosts have. An installed module is known by its package's version."""
    cuts, code = list[str](), {}
    with contextlib.suppress(OSError):  # running it reports that
        code = {} if is_module else {target: Path(os.path.expanduser(target)).read_text(errors="replace")}
    cuts.append(f"{target} is not synced, so the modules that it imports are not stored.")
    write(provenance_entry(sources.stored(code, {}, cuts) | {"cuts": cuts}))
