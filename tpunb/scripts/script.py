"""What the notebook says of a script that the hosts are to run."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import PurePath


@dataclass(frozen=True)
class Script:
    target: str  # the path or the module's name, as the user gave it
    args: tuple[str, ...]
    is_module: bool
    synced_name: str | None  # its file's name among the synced ones; None if the hosts must have it themselves
    connect_line: str  # what would start this connection again, for advice on its settings

    @property
    def run_name(self) -> str:
        """What its run is called by default."""
        return self.target.rpartition(".")[2] if self.is_module else PurePath(self.target).stem or "run"

    @property
    def asks_for_help(self) -> bool:
        return self.args[-1:] == ("-h",) or any(re.fullmatch(r"--help(full|short)?", word) for word in self.args)
