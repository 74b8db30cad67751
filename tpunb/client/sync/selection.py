"""Chooses the files to sync within a limit, and says what was left out."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from tpunb.client.sync.project import Kind, Project, TooMuchToSync
from tpunb.model.units import count_of, format_bytes, list_some

SMALL_FILE_BYTES = 2**20


@dataclass
class Selection:
    chosen: dict[str, tuple[str, os.stat_result]] = field(default_factory=dict)  # each file's path, by its name
    outgrown: dict[str, str] = field(default_factory=dict)  # the paths of those that lack only room, by their names
    unsent: dict[Kind, list[str]] = field(default_factory=dict)  # the paths of those of each kind that is never sent

    def describe_chosen(self) -> str:
        sizes = {path: status.st_size for path, status in self.chosen.values()}
        return f"{count_of(len(sizes), 'file')} ({format_bytes(sum(sizes.values()))})"

    def describe_left_out(self) -> str:
        """A line for each reason for which something is not sent."""
        sent = {path for path, _ in self.chosen.values()}
        groups = {
            "not code, settings or a text dataset": self.unsent.get(Kind.OTHER, []),
            f"over {format_bytes(SMALL_FILE_BYTES)}, or past the limit of all files": list(self.outgrown.values()),
            "listed in .gitignore": self.unsent.get(Kind.IGNORED, []),
            "fetched from the hosts": self.unsent.get(Kind.FETCHED, []),
        }
        lines = [
            f"  {list_some(names)}: {reason}\n"
            for reason, paths in groups.items()
            if (names := sorted({os.path.relpath(path) for path in paths if path not in sent}))
        ]
        return f"Left out:\n{''.join(lines)}To send a file anyway, name it: %tpu_sync PATH\n" if lines else ""


def select(projects: Mapping[int, Project], limit: int) -> Selection:
    """Raises if the code alone is over the limit. Other files get the room that is left, the smallest first."""
    selection, optional = Selection(), []
    for number, project in projects.items():
        for name, path, kind in project.entries():
            if not kind.is_sent:
                selection.unsent.setdefault(kind, []).append(path)
                continue
            try:
                status = os.stat(path)
            except FileNotFoundError:
                continue
            if kind is Kind.NEEDED:
                selection.chosen[f"{number}/{name}"] = path, status
            else:
                optional.append((kind.value, status.st_size, f"{number}/{name}", path, status))
    room = limit - _check_size(selection, limit)
    for _, size, name, path, status in sorted(optional):
        if size <= min(room, SMALL_FILE_BYTES):
            selection.chosen[name], room = (path, status), room - size
        else:
            selection.outgrown[name] = path
    return selection


def _check_size(selection: Selection, limit: int) -> int:
    sizes = {path: status.st_size for path, status in selection.chosen.values()}  # two projects may share a file
    if (total := sum(sizes.values())) > limit:
        largest = sorted(sizes, key=lambda path: -sizes[path])[:3]
        named = ", ".join(f"{path} ({format_bytes(sizes[path])})" for path in largest)
        raise TooMuchToSync(
            f"The files to sync are {format_bytes(total)}, over the limit of {format_bytes(limit)}. "
            f"The largest are {named}. List them in .gitignore, or raise the limit with %tpu_sync --max-bytes."
        )
    return total
