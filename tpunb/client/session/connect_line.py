"""Writes the `%tpu_connect` line that would start a connection again."""

from __future__ import annotations

import re
import shlex

from tpunb.model.hosts import SliceInfo
from tpunb.model.options import ConnectOptions
from tpunb.process.redaction import hide
from tpunb.provenance.machine import startup_flags

_SMALL_NUMBER = re.compile(r"[\d.]{,3}")


def connect_line(info: SliceInfo, address: str | None, options: ConnectOptions, has_own_cluster: bool) -> str:
    """The line is shown and stored, so a variable has its value only if that is a start-up flag or a small number."""
    defaults, is_simulation = ConnectOptions(), info.simulated and has_own_cluster
    wanted = options.type.name if options.type else options.generation
    flags = {
        "--simulate": is_simulation and info.type.name,
        "--hbm": options.hbm,
        "--accelerator": not is_simulation and wanted,
        "--topology": options.topology,
        "--slice": options.slice,
        "--num-slices": options.num_slices > 1 and options.num_slices,
        "--backend": options.backend != defaults.backend and options.backend,
        "--name": options.name,
        "--idle": options.idle != defaults.idle and f"{options.idle:g}",
        "--python": options.python,
    }
    words = [address] if address and not is_simulation else []
    words += [word for flag, value in flags.items() if value for word in (flag, str(value))]
    words += ["--per-chip"] * options.per_chip + ["--separate-disks"] * options.separate_disks
    words += [word for package in options.pip for word in ("--pip", hide(package))]
    harmless = startup_flags(options.env)
    for name, value in options.env.items():
        words += ["--env", f"{name}={value if _SMALL_NUMBER.fullmatch(value) else harmless.get(name, '...')}"]
    return f"%tpu_connect {shlex.join(words)}".strip()
