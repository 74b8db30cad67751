"""Notices that a script has refused a flag that was meant for tpunb."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from tpunb.run_log.history import History

# As argparse, absl, click, tyro, Fire and others word it.
_REFUSAL = re.compile(r"unrecogni[sz]ed|unknown|no such option|unexpected|could not consume|not used by", re.IGNORECASE)


def with_hint(error: str, run: History, script: str, args: Sequence[str], own_flags: Collection[str]) -> str:
    """The message for a script's failure. A parser that exits has printed its complaint, and needs no traceback."""
    if run.timings or run.metrics:
        return error
    said = "\n".join([*next(iter(run.last_output().values()), ()), error])
    refusals = " ".join(said[match.start() :][:300] for match in _REFUSAL.finditer(said))
    given = dict.fromkeys(word.partition("=")[0] for word in args)
    refused = [flag for flag in given if flag in own_flags and re.search(rf"(--|flag '){flag[2:]}(?![\w-])", refusals)]
    if not refused:
        return error
    return ("" if error.startswith("SystemExit") else f"{error}\n") + (
        f"{script} doesn't take {' or '.join(refused)}. All that follows a script's name is the script's, so put "
        f"tpunb's flags before it, as in: %tpu_run {refused[0]} … {script}"
    )
