"""What the notebook says of a script that the hosts are to run."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Script:
    target: str  # the path or the module's name, as the user gave it
    args: tuple[str, ...]
    is_module: bool
    synced_name: str | None  # its file's name among the synced ones; None if the hosts must have it themselves
    connect_line: str  # what would start this connection again, for advice on its settings
