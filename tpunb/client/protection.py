"""Protecting variables, going back to their copies, and restarting with them."""

from __future__ import annotations

import time
from collections.abc import Sequence

from tpunb.client.display import frontend
from tpunb.client.display.progress import Progress
from tpunb.client.session.session import Session
from tpunb.client.values import check_name
from tpunb.model.errors import DivergenceError, RemoteError, TpunbError
from tpunb.model.units import list_some
from tpunb.ops.cells import ReplayCell
from tpunb.ops.protection import Protect, RestoreVariables, Undo, Unprotect
from tpunb.protection import wording
from tpunb.protection.series import SHARE_VARIABLE
from tpunb.protocol import notebook
from tpunb.protocol.requests import Request
from tpunb.protocol.setup_cells import SetupCell
from tpunb.views.copies import CopiesView
from tpunb.views.status import ConnectionView


def _checked(names: Sequence[str], must_be_among: Sequence[str] | None = None) -> tuple[str, ...]:
    for name in names:
        if (
            isinstance(name, str)
            and (whole := name.replace("[", ".").partition(".")[0]) != name
            and whole.isidentifier()
        ):
            raise TpunbError(f"Only a whole variable can be protected, and {name} is a part of one. Give {whole}.")
        check_name(name)
        if must_be_among is not None and name not in must_be_among:
            others = f"Those that are: {list_some(must_be_among, 8)}." if must_be_among else "None is."
            raise TpunbError(
                f"`{name}` is not protected, so it has no copies. {others} %tpu_protect {name} starts that."
            )
    return tuple(dict.fromkeys(names))


def protect(session: Session, names: Sequence[str], off: bool) -> CopiesView:
    before = session.remote.call(notebook.ReadProtected())
    if off:
        dropped = _checked(names, before) or before
        session.remote.call(notebook.SetProtected(tuple(name for name in before if name not in dropped)))
        session.run(Unprotect(dropped, drops_checkpoints=not names))
    elif names := _checked(names):
        problems = session.run(Protect(names))[0] or {}
        protected = dict.fromkeys([*before, *(name for name in names if name not in problems)])
        session.remote.call(notebook.SetProtected(tuple(protected)))
        if problems:
            raise TpunbError(
                "\n".join(f"Can't protect {who}, as {why}. {_remedy(why)}" for who, why in wording.reasons(problems))
            )
    return CopiesView(session.info, session.remote.call(notebook.ReadCopies()))


def _remedy(problem: str) -> str:
    if "free memory" in problem:
        return (
            f"The copies that exist are kept. Drop some with %tpu_protect --off, or set {SHARE_VARIABLE} on the hosts."
        )
    if "pickled" in problem:
        return "Keep that part in another variable, which a setup cell makes."
    return "Give it a whole value in a %%tpu cell first."


def undo(session: Session, names: Sequence[str]) -> None:
    protected = session.remote.call(notebook.ReadProtected())
    if not (names or protected):
        raise TpunbError("No variable is protected, so there is nothing to undo. %tpu_protect VAR keeps copies of one.")
    found = session.run(Undo(_checked(names, protected) or protected, are_named=bool(names)))[0] or []
    if any(one.problem for one in found):
        raise TpunbError(wording.restored(found))
    frontend.write("stdout", f"{wording.restored(found)}\n")


def restart(session: Session, replay: bool) -> None:
    progress = Progress(f"Restarting {session.info.title}")
    session.start(None, progress)
    progress.finish(ConnectionView(session.info, f"Restarted in {time.monotonic() - progress.started:.1f} s"))
    try:
        for step in session.remote.call(notebook.ReadReplay()) if replay else ():
            if isinstance(step, SetupCell):
                session.run(ReplayCell(step.code, step.number), step.ranks, step.strictness)
            elif isinstance(step, str):
                frontend.write("stderr", f"{step}\n")
            else:
                _push_again(session, step)
    except (RemoteError, DivergenceError):  # a setup cell that fails must not cost the weights too
        _restore(session)
        raise
    _restore(session)


def _push_again(session: Session, push: Request) -> None:
    try:
        session.repeat(push)
    except RemoteError as error:  # as when it refers to a handle, which the restart has lost
        frontend.write("stderr", f"{wording.not_pushed_again(push.assigns, str(error).splitlines()[-1])}\n")


def _restore(session: Session) -> None:
    if protected := session.remote.call(notebook.ReadProtected()):
        found = session.run(RestoreVariables())[0] or []
        frontend.write("stdout", f"{wording.restored(found, protected)}\n")
