"""Turns an exception into a record, and keeps what the user may need from its frames."""

from __future__ import annotations

import dataclasses
import dis
import gc
import re
import symtable
import traceback
from collections.abc import Collection, Iterator
from types import CodeType, FrameType, TracebackType
from typing import Any

from tpunb.backends.base import Backend
from tpunb.guard.reports import Clues
from tpunb.guard.request_state import RequestState
from tpunb.model.errors import DivergenceError, TpunbError
from tpunb.process import frames
from tpunb.process.background import log_errors
from tpunb.process.log import logger
from tpunb.protocol.requests import Failure, FailureKind
from tpunb.runtime.clues import find_clues
from tpunb.runtime.frame_variables import locals_of, name_scopes
from tpunb.runtime.remains import Remains, Returns

_TRACEBACK_CHARS = 20_000


class MissingName(TpunbError):
    """An expression given to a view or a pull names a variable that this host lacks."""


def headline(error: BaseException) -> str:
    """The error's type and the first line of its message."""
    try:
        return f"{type(error).__name__}: {error}".partition("\n")[0][:300]
    except Exception:  # its __str__ is the user's code
        return type(error).__name__


class Failures:
    """Keeps the last exception for `%tpu_debug`, and local variables for `tpunb.kept()`."""

    def __init__(self, backend: Backend, namespace: dict[str, Any]) -> None:
        self.remains, self.returns = Remains(), Returns(backend.parking, namespace)
        self._backend, self._namespace = backend, namespace
        self._is_kept_for_run = False  # and not as the only place that has a donated variable's value
        if backend.parking:
            backend.parking.offer([self.remains])

    def bring_back(self, part: Any) -> None:
        """Returns the arrays in a part of the remains to the devices, as far as they fit, for the user to take."""
        if (parking := self._backend.parking) and parking.bring_back([part], is_pressing=False):
            self.returns.expect()
        self._note_new_idle()

    def _note_new_idle(self) -> None:
        if self._backend.parking:
            self._backend.parking.note_new_idle()

    def lend(self, scopes: dict[str, dict[str, Any]], variables: dict[str, Any]) -> None:
        """Keeps the scopes of a stopped run, and makes these variables the cells' until they are taken back."""
        self.remains.kept, self._is_kept_for_run = scopes, True
        self.remains.hidden = {name: self._namespace[name] for name in variables if name in self._namespace}
        self.remains.lent = variables
        self._namespace.update(variables)

    def keep(self, scopes: dict[str, dict[str, Any]]) -> None:
        """Adds to the scopes that are kept, which may have the only weights of an earlier cell or run."""
        self.remains.kept, self._is_kept_for_run = self.remains.kept | scopes, False

    def note_statement(self, code: CodeType) -> None:
        """A variable that a cell assigns is its own from then on, even if it gets the value that it had."""
        self.returns.before_statement()
        for instruction in dis.get_instructions(code) if self.remains.lent else ():
            if instruction.opname in ("STORE_NAME", "STORE_GLOBAL"):
                self.remains.lent.pop(instruction.argval, None)

    def take_back_lent(self, spared: Collection[str] = ()) -> None:
        for name, value in self.remains.lent.items():
            if name not in spared and name in self._namespace and self._namespace[name] is value:
                del self._namespace[name]
                if name in self.remains.hidden:
                    self._namespace[name] = self.remains.hidden[name]
                    self.returns.expect()
        self.remains.lent, self.remains.hidden = {}, {}

    def make_room_for_run(self, source: str) -> None:
        """Frees the last run's local variables, which may be a whole set of weights, unless `source` names them."""
        words = set(re.findall(r"\w+", source))
        self.take_back_lent(spared=words - _only_local_names(source))
        if self._is_kept_for_run and "kept" not in words:
            self.remains.kept, self._is_kept_for_run = {}, False
            gc.collect()

    def forget(self) -> None:
        self.take_back_lent()
        self.remains.error, self.remains.debugger, self.remains.kept = None, None, {}
        gc.collect()  # frames and their exception refer to each other

    def describe(self, error: BaseException, state: RequestState) -> Failure:
        self._note_new_idle()
        try:
            return dataclasses.replace(self._describe(error, state), weights=state.weights_note)
        except Exception:  # the user's objects can raise when they are merely looked at
            logger.exception("Can't describe an error in full.")
            return Failure(FailureKind.ERROR, type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))

    def _describe(self, error: BaseException, state: RequestState) -> Failure:
        from IPython.core.error import UsageError  # late, as the notebook and the controller import this module too

        stack = list(traceback.walk_tb(error.__traceback__))
        donated = self._rescue([frame for frame, _ in stack], state.names)
        places = tuple(
            frames.place(frame.f_code.co_filename, line, frame.f_code.co_name)
            for frame, line in stack
            if frames.is_user_file(frame.f_code.co_filename) and line
        )
        # Lightning answers an interrupt with sys.exit.
        if (
            isinstance(error.__context__ if isinstance(error, SystemExit) else error, KeyboardInterrupt)
            and state.was_asked
        ):
            return Failure(FailureKind.INTERRUPTED, "KeyboardInterrupt", "", places, donated, self._earlier(error))
        if isinstance(error, DivergenceError) and state.refused:
            clues = self._clues(error, state)
            return Failure(FailureKind.REFUSED, str(error), "", places, donated, self._earlier(error), clues=clues)
        if isinstance(error, TpunbError | UsageError) and not places:
            return Failure(FailureKind.MISSING if isinstance(error, MissingName) else FailureKind.USAGE, str(error))
        return Failure(FailureKind.ERROR, headline(error), self._keep_and_format(error), places, donated)

    def _clues(self, refusal: BaseException, state: RequestState) -> Clues:
        while isinstance(refusal.__context__, DivergenceError):  # a `finally` block was refused too
            refusal = refusal.__context__
        if launches := self._backend.launches:
            with log_errors("looking for the user's names"):  # the report is right without them
                return find_clues(refusal, state.refused_origins, launches)
        return Clues()

    def _earlier(self, stop: BaseException) -> Failure | None:
        """The error that the user's code was handling when tpunb stopped it, as in a `finally` block that saves."""
        error = stop.__context__
        while isinstance(error, DivergenceError | KeyboardInterrupt):
            error = error.__context__
        if not isinstance(error, Exception):
            return None
        handler = error.__traceback__ and error.__traceback__.tb_frame
        if not (handler and frames.is_user_file(handler.f_code.co_filename)):
            return None  # a library's own business
        return Failure(FailureKind.ERROR, headline(error), self._keep_and_format(error))

    def _keep_and_format(self, error: BaseException) -> str:
        hint = self._backend.advice_on(error)  # which reads frames that are not shown
        for link in _chain(error):
            BaseException.with_traceback(link, _without_plumbing(link.__traceback__))  # also if it is frozen
        self.remains.error = error
        text = "".join(traceback.format_exception(error)).rstrip()
        if isinstance(error, SystemExit):
            text += "\n(The host keeps running. %tpu_disconnect ends the connection.)"
        parking = self._backend.parking
        if parking and (advice := parking.advice_on("".join(traceback.format_exception_only(error)))):
            text += f"\n{advice}"
        if hint:
            text += f"\n{hint}"
        if len(text) > _TRACEBACK_CHARS:
            text = f"{text[: _TRACEBACK_CHARS // 2]}\n…\n{text[-_TRACEBACK_CHARS // 2 :]}"
        return text.replace("tpunb.model.errors.", "").replace(f'File "{frames.path_prefix()}', 'File "')

    def _rescue(self, stack: list[FrameType], names: tuple[str, ...]) -> tuple[tuple[str, str | None], ...]:
        """Names the variables that were caught between a donation and its assignment."""
        users = [frame for frame in stack if frames.is_user_file(frame.f_code.co_filename)]
        used = dict.fromkeys((*names, *(name for frame in users for name in frame.f_code.co_names)))
        variables = {name: self._namespace[name] for name in used if name in self._namespace}
        donated = [name for name, value in variables.items() if self._backend.holds_donated(value)]
        donation = self._backend.donation
        if not donated or donation is None:
            return ()
        own = [frame for frame in stack if not (frames.is_plumbing(frame) or self._backend.is_framework(frame))]
        scopes = {name: found for frame, name in name_scopes(own).items() if (found := locals_of(frame))}
        candidates = [
            (name, f"tpunb.kept()[{function!r}][{name!r}]", value)
            for function, scope in scopes.items()
            for name, value in scope.items()
        ] + [(name, name, value) for name, value in variables.items()]
        intact = [(n, code, donation.signature(v)) for n, code, v in candidates if self._is_intact(v)]
        rescued = []
        for name in donated:
            signature = donation.signature(variables[name])
            alike = sorted((other != name, i) for i, (other, _, s) in enumerate(intact) if s == signature)
            rescued.append((name, intact[alike[0][1]][1] if alike else None))
        # A slip in the cell that takes the value back must not replace the frames that hold it.
        if not self.remains.kept or any(code and code.startswith("tpunb.") for _, code in rescued):
            self.keep(scopes)
        return tuple(rescued)

    def _is_intact(self, value: Any) -> bool:
        return not self._backend.holds_donated(value)


def _only_local_names(source: str) -> set[str]:
    """The names that are only ever those of functions' own variables, such as those of the run that is being mended."""
    try:
        tables = [symtable.symtable(source, "<cell>", "exec")]
    except (SyntaxError, ValueError):  # it has magics, so nothing is known of its names
        return set()
    for table in tables:  # which grows
        tables += table.get_children()
    symbols = [(symbol, table.get_type() == "function") for table in tables for symbol in table.get_symbols()]
    shared = {symbol.get_name() for symbol, is_in_function in symbols if symbol.is_global() or not is_in_function}
    return {symbol.get_name() for symbol, _ in symbols} - shared


def _chain(error: BaseException) -> Iterator[BaseException]:
    pending, seen = [error], set()
    while pending:
        if id(link := pending.pop()) not in seen:
            seen.add(id(link))
            yield link
            pending += filter(None, (link.__cause__, link.__context__))
            pending += link.exceptions if isinstance(link, BaseExceptionGroup) else ()


def _without_plumbing(entry: TracebackType | None) -> TracebackType | None:
    shown: list[TracebackType] = []
    while entry:
        frame = entry.tb_frame
        before_user = not shown and "/asyncio/" in frame.f_code.co_filename
        if not (before_user or frames.is_plumbing(frame) or frame.f_locals.get("__tracebackhide__")):
            shown.append(entry)
        entry = entry.tb_next
    for kept in reversed(shown):
        entry = TracebackType(entry, kept.tb_frame, kept.tb_lasti, kept.tb_lineno)
    return entry
