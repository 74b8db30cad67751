"""The notebook's part of the record of what a run is. Host 0 adds what only it knows."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tpunb.model.units import list_some
from tpunb.process.log import logger
from tpunb.provenance import definitions, flags, git, sources
from tpunb.run_log.entries import encode_entry, provenance_entry
from tpunb.scripts.script import Script

_LONGEST_COMMAND = 4000
_SAME_RESULTS = ("--name", "--background")  # no run is told from another by these
_OUTPUT = re.compile(r"(?i)(?<![a-z])(?:o|out(?:put|file)?s?|save|dump|write|export|results?)(?![a-z])")
_SETTINGS = re.compile(r"(?i)conf(?:ig|s?(?![a-z]))|cfg|setting|param|args|recipe|deepspeed")
Program = Script | str | tuple[Callable[..., Any], Any]  # a script, a cell, or a function with its config


def first_lines(
    program: Program,
    options: Mapping[str, Any],
    synced: sources.SyncedFiles,
    call: str = "tpu.train",
) -> bytes:
    """`options` has the keywords of tpunb's flags."""
    try:
        return _describe(program, {name: value for name, value in options.items() if value}, synced, call)
    except Exception:  # the run matters more than its record, which then reads as unknown
        logger.exception("Failed while describing a run.")
        return b""


def _describe(program: Program, options: dict[str, Any], synced: sources.SyncedFiles, call: str) -> bytes:
    own, cuts = flags.hide_in_words(_as_words(options)), list[str]()
    brief: dict[str, Any] = {"flags": {}}
    bulk: dict[str, Any] = {}
    place = Path.cwd()
    if isinstance(program, Script):
        words = flags.hide_in_words(program.args)
        target = ["-m"] * program.is_module + [program.target]
        command = "%tpu_run " + shlex.join([*own, *target, *words])
        brief = {"program": program.target if program.is_module else os.path.normpath(program.target)}
        brief["flags"] = flags.of_command_line(words)
        if program.synced_name:
            path = synced.original(program.synced_name)
            files = synced.read(_files_of(path, program, synced, cuts))
            bulk, place = sources.stored({synced.name_of(path): ""}, files, cuts), Path(path).parent
    elif isinstance(program, str):
        command, brief["program"] = f"%%tpu_train {shlex.join(own)}".strip(), "cell"
    else:
        function, config = program
        name = brief["program"] = getattr(function, "__name__", type(function).__name__)
        brief["variables"], bulk = definitions.describe({}, *definitions.reads_of_loop(function, synced), synced, cuts)
        brief["flags"] = {} if config is None else flags.of_values({"config": config}, cuts)
        keywords = (f"{key}={text}" for key, text in flags.of_values(options).items())
        command = f"{call}({', '.join([name, *['config'] * (config is not None), *keywords])})"
    brief["flags"] = flags.bounded(brief["flags"], "flag", cuts)
    brief["options"] = {flag: value for flag, value in flags.of_command_line(own).items() if flag not in _SAME_RESULTS}
    bulk["git"] = git.describe(place, cuts, synced.base)
    brief |= {"command": flags.shortened(command, _LONGEST_COMMAND)}
    return encode_entry(provenance_entry(bulk | {"cuts": cuts})) + encode_entry({"type": "command"} | brief)


def as_flag(keyword: str) -> str:
    return f"--{keyword.replace('_', '-')}"


def _as_words(options: Mapping[str, Any]) -> list[str]:
    words = []
    for name, given in options.items():
        for value in given if isinstance(given, list | tuple) else [given]:
            words += [as_flag(name), *[str(value)] * (value is not True)]
    return words


def _files_of(path: str, script: Script, synced: sources.SyncedFiles, cuts: list[str]) -> list[str]:
    """JSON is more often data or output than settings, so it needs a flag or a name that says otherwise."""
    named, others = list[str](), list[str]()
    flag = ""
    for word in script.args:
        flag = word.partition("=")[0] if word.startswith("-") or "=" in word else flag
        parts = (os.path.abspath(os.path.expanduser(part)) for part in re.split(r"[=:,]", word))
        files = [part for part in parts if sources.is_source(part) and os.path.isfile(part)]
        for file in files:
            is_data = file.lower().endswith(".json") and not _SETTINGS.search(f"{flag} {synced.name_of(file)}")
            (others if is_data or _OUTPUT.search(flag) else named).append(file)
        flag = flag if word == flag or (files and "=" not in word) else ""  # a flag may take several files
    if others:
        cuts.append(f"What seems to be data or output is not stored: {list_some(list(map(synced.name_of, others)))}.")
    for file in set(named) - synced.files.keys():  # such as one on a disk that the hosts share
        if os.path.getsize(file) <= sources.MOST_BYTES and os.access(file, os.R_OK):
            synced.files[file] = Path(file).read_bytes()
    return synced.reached_from([path, *named], modules=[script.target] * script.is_module)
