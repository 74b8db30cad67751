"""Notices when a script sets an environment variable that the framework has read already."""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
from collections.abc import Iterator
from typing import Any

from tpunb.process import hooks
from tpunb.process.frames import is_user_file
from tpunb.process.imports import library_being_imported
from tpunb.process.patches import Patches
from tpunb.process.redaction import hide_value
from tpunb.runtime.recorder import Recorder
from tpunb.scripts.script import Script

# No connection applies these. They count the devices of a CPU, and a simulated host has as many as a real one.
_CPU_COUNT_FLAG, _CPU_COUNT_VARIABLE = "--xla_force_host_platform_device_count", "JAX_NUM_CPU_DEVICES"
_NO_CPUS = "The script asks for a number of CPU devices, which has no effect here. It runs on the slice's devices."


@contextlib.contextmanager
def watched(script: Script, prefixes: tuple[str, ...], recorder: Recorder) -> Iterator[None]:
    """Warns of each variable that begins with one of the prefixes, unless the worker was started with that setting."""
    started_with = dict(os.environ)
    missed: dict[str, str] = {}

    def putenv(original: Any, raw_name: str | bytes, raw_value: str | bytes) -> None:
        original(raw_name, raw_value)
        name, words = os.fsdecode(raw_name), dict.fromkeys(os.fsdecode(raw_value).split())
        asks_for_cpus = [word for word in words if word.startswith(_CPU_COUNT_FLAG) or name == _CPU_COUNT_VARIABLE]
        words = {word: None for word in words if word not in asks_for_cpus}
        # A script often adds flags to those that are there.
        is_new = not words.keys() <= set(started_with.get(name, "").split())
        library = library_being_imported(sys._getframe())
        if not name.startswith(prefixes) or not (library is None or is_user_file(library)):
            return
        if asks_for_cpus:
            recorder.write({"type": "warning", "text": _NO_CPUS, "about": "CPU devices"})
        if is_new:
            missed[name] = hide_value(name, " ".join(words))
            recorder.write({"type": "warning", "text": _advice(script, missed), "about": "settings"})

    with Patches() as patches:
        hooks.SCRIPT_ENVIRONMENT.install(lambda own: own.wrap(os, "putenv", putenv), within=patches)
        yield


def _advice(script: Script, missed: dict[str, str]) -> str:
    flags = " ".join(f"--env {shlex.quote(f'{name}={value}')}" for name, value in missed.items())
    return (
        f"The script sets {', '.join(missed)}, which has no effect once the hosts have started. To apply it, run:\n"
        f"    %tpu_disconnect --release\n    {script.connect_line} {flags}"
    )
