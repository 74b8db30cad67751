"""Keeps the newest weights of code that has failed or was stopped, and the other local variables of a run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from tpunb.model.units import format_bytes, list_some
from tpunb.process import frames
from tpunb.process.background import log_errors
from tpunb.process.references.statements import stack_in
from tpunb.runtime.context import Runtime
from tpunb.runtime.frame_variables import locals_of, name_scopes, without_plumbing
from tpunb.runtime.weights import naming
from tpunb.runtime.weights.finding import Holder, find_weights
from tpunb.training.step_finder import finding_steps

_STEP = "<step>"  # its scope in `tpunb.kept()`


class _Stopped:
    """The frames that an error has ended."""

    def __init__(self, runtime: Runtime, error: BaseException) -> None:
        self._runtime = runtime
        self._result = runtime.backend.scripts.take_result()
        stack = stack_in(error.__traceback__)
        if cause := error.__cause__ or error.__context__:  # a library may have answered it with an error of its own
            known = {level.frame for level in stack}
            if (earlier := stack_in(cause.__traceback__)) and earlier[0].frame in known:
                stack += [level for level in earlier if level.frame not in known]
        self.stack = without_plumbing(stack, runtime.backend)
        self.names = name_scopes([level.frame for level in self.stack])
        self.holders: list[Holder] = []
        with log_errors("looking for the newest weights"):
            self.holders = find_weights(runtime.backend, runtime.latest_step, self.stack)
        arrays = {id(leaf): leaf for _, leaf in runtime.backend.arrays.leaves(self._result)}
        is_held = any(key in arrays for holder in self.holders for key in holder.sizes)
        self._loose_bytes = 0 if is_held else sum(runtime.backend.arrays.layout(a).nbytes for a in arrays.values())

    @property
    def has_loose_result(self) -> bool:
        """Whether the error came after a step had donated the weights, and before its result was in a variable."""
        return self._loose_bytes > 0

    def scopes(self) -> dict[str, dict[str, Any]]:
        scopes = {name: found for frame, name in self.names.items() if (found := locals_of(frame))}
        return scopes | ({_STEP: {"result": self._result}} if self.has_loose_result else {})

    def describe_weights(self) -> str:
        if self.has_loose_result:
            where = f"`tpunb.kept()[{_STEP!r}]['result']` ({format_bytes(self._loose_bytes)})"
            return f"The newest weights are in {where}, which the last step returned and no variable got."
        return naming.describe(self.holders, self._runtime.namespace, self.names)


@contextlib.contextmanager
def keeping_locals(runtime: Runtime, may_hide: bool) -> Iterator[None]:
    """Surrounds a run.

    Without `may_hide`, a local variable that has the name of one of the cells' is only in `tpunb.kept()`. Of a
    library's variables, cells get only the weights, and those hide nothing.
    """
    with finding_steps(runtime):
        try:
            yield
        except BaseException as error:
            _lend(runtime, _Stopped(runtime, error), may_hide)
            raise


def _lend(runtime: Runtime, stopped: _Stopped, may_hide: bool) -> None:
    users = [level.frame for level in stopped.stack if frames.is_user_file(level.frame.f_code.co_filename)]
    scopes = [(frame.f_code.co_name, found) for frame in users if (found := locals_of(frame))]
    text = ""
    if kept := stopped.scopes():
        runtime.failures.take_back_lent()
        variables = {name: value for _, scope in scopes for name, value in scope.items()}  # the innermost wins
        variables.pop("_", None)  # a value that the code has thrown away
        clashes = [name for name, value in variables.items() if runtime.namespace.get(name, value) is not value]
        lent = {name: value for name, value in variables.items() if may_hide or name not in runtime.namespace}
        for holder in stopped.holders:
            if not holder.is_users and holder.name not in runtime.namespace:
                lent.setdefault(holder.name, holder.value)
        runtime.failures.lend(kept, lent)
        if scopes:
            text = _describe([function for function, _ in scopes], clashes, may_hide)
        elif stopped.has_loose_result or not all(holder.is_global for holder in stopped.holders):
            text = "Cells can use them until tpunb.forget() or the next run frees them."
    if text := f"{stopped.describe_weights()} {text}".strip():
        runtime.note(text, is_about_variables=True)


def _describe(functions: list[str], clashes: list[str], are_hidden: bool) -> str:
    named = [f"{function}()" for function in reversed(dict.fromkeys(functions)) if function.isidentifier()]
    names = list_some(named) if named else "the stopped code"
    text = f"Cells now see the local variables of {names}, until tpunb.forget() or the next run frees them."
    if clashes and are_hidden:
        text += f" That also brings back the earlier {list_some(clashes)}."
    elif clashes:
        text += f" The cells' own {list_some(clashes)} stayed; the local ones are in tpunb.kept()."
    return text


@contextlib.contextmanager
def keeping_weights(runtime: Runtime) -> Iterator[None]:
    """Surrounds code that is no run. If that ends in the middle of a loop, the weights go to `tpunb.kept()`."""
    with finding_steps(runtime):
        try:
            yield
        except BaseException as error:
            if runtime.latest_step.count > 1:
                _keep(runtime, _Stopped(runtime, error))
            raise


def _keep(runtime: Runtime, stopped: _Stopped) -> None:
    seen = runtime.namespace
    if stopped.has_loose_result or any(
        naming.expression_for(h, seen, stopped.names) != h.name for h in stopped.holders
    ):
        runtime.failures.keep(stopped.scopes())
        runtime.own_thread("kept").weights_note = f"{stopped.describe_weights()} tpunb.forget() frees them."
