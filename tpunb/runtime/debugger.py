"""Post-mortem pdb, driven one command at a time so that it never holds a host."""

from __future__ import annotations

import io
import pdb
import re
from typing import Any

from tpunb.model.errors import TpunbError
from tpunb.model.hosts import Naming

_DOLLAR_VARIABLES = "__pdb_convenience_variables"


class PostMortem(pdb.Pdb):
    """A pdb session on the traceback of an error. It returns its output as text, and never reads any input."""

    def __init__(self, error: BaseException | None, host: int) -> None:
        if error is None or error.__traceback__ is None:
            raise TpunbError(
                f"{Naming.rank.title()} {host} has no exception to debug. Choose one that raised, with --{Naming.rank}."
            )
        self._output = io.StringIO()
        super().__init__(stdin=io.StringIO(), stdout=self._output, nosigint=True, readrc=False)
        self.reset()
        self.setup(None, error.__traceback__)
        self.message(f"{type(error).__name__}: {error}")
        self.print_stack_entry(self.stack[self.curindex])
        self._take_dollar_variables()

    def _take_dollar_variables(self) -> None:
        """From Python 3.12, pdb puts `$_frame` among the globals. There it would hold the frames' arrays for ever."""
        self._dollar_variables = [
            (frame.f_globals, frame.f_globals.pop(_DOLLAR_VARIABLES))
            for frame, _ in self.stack
            if _DOLLAR_VARIABLES in frame.f_globals
        ]

    def variables_in(self, command: str) -> list[Any]:
        """The values of the local variables that a command names."""
        return [self.curframe_locals[word] for word in re.findall(r"\w+", command) if word in self.curframe_locals]

    def obey(self, command: str) -> tuple[str, bool]:
        """Runs one pdb command. Returns what it printed, and whether it ends the session."""
        # There is nothing left to step through, and these would start tracing the worker.
        resumes = {"c", "cont", "continue", "n", "next", "s", "step", "r", "return", "unt", "until"}
        finished = command.strip() in {*resumes, "q", "quit", "exit"}
        if command.strip() and not finished:
            for scope, variables in self._dollar_variables:
                scope[_DOLLAR_VARIABLES] = variables
            try:
                self.onecmd(self.precmd(command))
            finally:
                self._take_dollar_variables()
        text = self._output.getvalue()
        self._output.seek(0)
        self._output.truncate()
        return text, finished
