"""Keeps the local variables of a run that has failed or was stopped, as variables of cells."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator

from tpunb.model.units import list_some
from tpunb.process import frames
from tpunb.runtime.context import Runtime
from tpunb.runtime.frame_variables import locals_of


@contextlib.contextmanager
def keeping_locals(runtime: Runtime, may_hide: bool) -> Iterator[None]:
    """Without `may_hide`, a local variable that has the name of one of the cells' is only in `tpunb.kept()`."""
    try:
        yield
    except BaseException as error:
        stack = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        users = [frame for frame in stack if frames.is_user_file(frame.f_code.co_filename)]
        if scopes := [(frame.f_code.co_name, found) for frame in users if (found := locals_of(frame))]:
            failures = runtime.failures
            failures.take_back_lent()
            variables = {name: value for _, scope in scopes for name, value in scope.items()}  # the innermost wins
            clashes = [name for name, value in variables.items() if runtime.namespace.get(name, value) is not value]
            lent = {name: value for name, value in variables.items() if may_hide or name not in runtime.namespace}
            failures.lend(dict(scopes), lent)
            runtime.note(_describe([function for function, _ in scopes], clashes, may_hide))
        raise


def _describe(functions: list[str], clashes: list[str], are_hidden: bool) -> str:
    named = [f"{function}()" for function in reversed(dict.fromkeys(functions)) if function.isidentifier()]
    names = list_some(named) if named else "the stopped code"
    text = f"Cells now see the local variables of {names}, until tpunb.forget() or the next run frees them."
    if clashes and are_hidden:
        text += f" That also brings back the earlier {list_some(clashes)}."
    elif clashes:
        text += f" The cells' own {list_some(clashes)} stayed; the local ones are in tpunb.kept()."
    return text
