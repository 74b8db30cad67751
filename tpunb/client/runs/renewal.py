"""Gives a script new workers, as `python` would give it a new process."""

from __future__ import annotations

from tpunb.client import protection
from tpunb.client.display import frontend
from tpunb.client.session.session import Session
from tpunb.model.errors import HostLostError
from tpunb.model.units import list_some
from tpunb.ops.renewal import PrepareRenewal
from tpunb.protocol.runs import CheckNewRun
from tpunb.scripts.script import Script


def renew_workers(session: Session, script: Script, is_forced: bool) -> None:
    """Unless it `is_forced`, it does so only if a script has run in the present ones, and the cells lose nothing."""
    if script.asks_for_help and not is_forced:  # which frees nothing
        return
    unkept = session.remote.call(CheckNewRun())
    try:
        answers = list(session.run(PrepareRenewal(script.target, is_forced, unkept)).values())
    except HostLostError:
        if not is_forced:
            raise
        answers = [()]
    if None in answers:
        return
    dropped = list(dict.fromkeys(loss for answer in answers for loss in answer or ()))
    without = f", without {list_some(dropped, 12)}" if dropped else ""
    frontend.write("stdout", f"Starting new workers for {script.target}{without}.\n")
    protection.restart_for_script(session)
