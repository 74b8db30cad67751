"""What tpunb adds to the shell: automatic mode, completion and help for remote names, and news of failures."""

from __future__ import annotations

import re
import sys
import traceback
from typing import Any

import IPython
from IPython.utils.tokenutil import token_at_cursor

import tpunb
from tpunb.magics.parsing import MAGICS
from tpunb.process.hooks import DEBUG_MAGIC, KERNEL_HELP
from tpunb.process.patches import Patches

_STAYS_LOCAL = re.compile(
    r"^\s*(?:[\w.,\[\] ]+=\s*)?%%?tpu(?:_\w+)?\b|^%(?:re|un)?load_ext\s+tpunb|^\??%%?(?:tpu|local)",
    re.MULTILINE,
)


class Hooks:
    """Creating it installs the hooks in `shell`."""

    def __init__(self, shell: Any) -> None:
        self.auto = False
        self._shell = shell
        cells = "|".join(magic.name for magic in MAGICS if magic.cell_runs_on_hosts)
        lines = "|".join(magic.name for magic in MAGICS if magic.rest and "SCRIPT" not in magic.rest)
        # What comes before code for the hosts: the first line of a cell, or the start of the line with the cursor.
        self._remote_cell = re.compile(rf"\s*%%(?:{cells})\b.*\n")
        self._remote_line = re.compile(rf"%(?:{lines}) (?=[^\n]*\Z)")
        self._depth = 0  # magics such as %time transform code too, and it must stay where its cell is
        self._events = {"pre_run_cell": self._enter, "post_run_cell": self._leave}
        for event, callback in self._events.items():
            shell.events.register(event, callback)
        shell.input_transformers_cleanup.append(self._route)
        self._matcher = self.complete_remotely if IPython.version_info >= (8, 6) else self.complete_on_old_ipython
        shell.Completer.custom_matchers.append(self._matcher)
        self._patches = Patches()
        DEBUG_MAGIC.install(lambda patches: patches.replace(shell, "debugger", self._debug), within=self._patches)
        if kernel := getattr(shell, "kernel", None):  # IPython itself has no hook for help that sees the whole cell
            KERNEL_HELP.install(lambda patches: patches.wrap(kernel, "do_inspect", self._inspect), within=self._patches)

    def remove(self) -> None:
        for event, callback in self._events.items():
            self._shell.events.unregister(event, callback)
        self._shell.input_transformers_cleanup.remove(self._route)
        self._shell.Completer.custom_matchers.remove(self._matcher)
        self._patches.undo()

    def _debug(self, force: bool = False) -> None:
        """After an error on the hosts, opens their frames in place of tpunb's own."""
        if isinstance(getattr(sys, "last_value", None), tpunb.RemoteError) and (force or self._shell.call_pdb):
            tpunb.current().debug()
        else:
            type(self._shell).debugger(self._shell, force)

    def _enter(self, info: Any) -> None:
        self._depth += 1
        if runs := sys.modules.get("tpunb.client.runs.catalog"):  # without it there is no run, and it is slow to import
            runs.announce_failures()

    def _leave(self, result: Any) -> None:
        self._depth = max(0, self._depth - 1)
        if isinstance(error := getattr(result, "error_in_exec", None), NameError | tpunb.RemoteError):
            self._advise(error)

    def _advise(self, error: Exception) -> None:
        connect = sys.modules.get("tpunb.client.connect")  # without it there is no connection, and it is slow to import
        if connection := connect and connect.current_connection():
            from tpunb.magics import other_side  # here, so that loading the extension is quick

            hidden = self._shell.user_ns_hidden
            variables = {name: value for name, value in self._shell.user_ns.items() if name not in hidden}
            if advice := other_side.advise(error, variables, reversed(connection.tpu._session.sent_code)):
                print(advice, file=sys.stderr, flush=True)

    def _route(self, lines: list[str]) -> list[str]:
        if lines and lines[0].strip() == "%%local":
            return lines[1:] if lines[1:] and lines[1].startswith("%%") else ["\n", *lines[1:]]
        message = getattr(self._shell, "parent_header", None) or {}
        is_users = not self._depth and not message.get("content", {}).get("silent")
        return ["%%tpu\n", *lines] if is_users and self._goes_to_hosts("".join(lines)) else lines

    def _goes_to_hosts(self, cell: str) -> bool:
        return self.auto and bool(cell.strip()) and not _STAYS_LOCAL.search(cell)

    def _remote_code(self, text: str, token: str) -> str | None:
        """The code for the hosts with which the text before the cursor ends, if it ends with any."""
        if match := self._remote_cell.match(text) or self._remote_line.search(text):
            return text[match.end() :]
        return text if self._goes_to_hosts(text) and not token.startswith("%") else None

    def _inspect(self, inspect_locally: Any, code: str, cursor_pos: int, *args: Any, **kwargs: Any) -> Any:
        """Answers a request for help on the name at the cursor."""
        sections = self._remote_help(code, cursor_pos)
        if sections is None:
            return inspect_locally(code, cursor_pos, *args, **kwargs)
        lines = [
            f"\x1b[31m{title}:\x1b[0m" + ("\n" if "\n" in text else " ") + text for title, text in sections.items()
        ]
        data = {"text/plain": "\n".join(lines)} if lines else {}
        return {"status": "ok", "found": bool(lines), "data": data, "metadata": {}}

    def _remote_help(self, code: str, cursor: int) -> dict[str, str] | None:
        before = code[:cursor] + re.split(r"\W", code[cursor:], maxsplit=1)[0]  # the cursor may be inside a word
        if self._remote_code(before, re.split(r"\s", before)[-1]) is None:
            return None
        try:
            return tpunb.current()._describe(token_at_cursor(code, cursor))
        except tpunb.TpunbError:
            return None

    def _remote_names(self, before: str, token: str) -> dict[str, str] | None:
        """Completions for the text before the cursor, with their kinds. None means that it isn't code for the hosts."""
        if (text := self._remote_code(before, token)) is None:
            return None
        try:
            found = tpunb.current()._complete(text)
        except tpunb.TpunbError:
            return None
        # IPython replaces its own idea of the token, which may begin before or after the host's.
        names = ((text[: found.start] + name)[len(text) - len(token) :] for name in found.names)
        return dict(zip(names, found.kinds))

    def complete_on_old_ipython(self, token: str) -> list[str]:
        """Completes names under IPython before 8.6.

        Those versions tell a matcher only the current line. So the whole cell is taken from the kernel's request.
        """
        frames = (frame.f_locals for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "do_complete")
        request = next(frames, {"code": self._shell.Completer.text_until_cursor})
        return list(self._remote_names(request["code"][: request.get("cursor_pos")], token) or ())

    def complete_remotely(self, context: Any) -> dict[str, Any]:
        from IPython.core.completer import SimpleCompletion

        lines = context.full_text.split("\n")[: context.cursor_line]
        names = self._remote_names("\n".join([*lines, context.text_until_cursor]), context.token)
        completions = [SimpleCompletion(name, type=kind) for name, kind in (names or {}).items()]
        return {"completions": completions, "suppress": names is not None}

    complete_remotely.matcher_api_version = 2  # type: ignore[attr-defined]
    complete_remotely.matcher_priority = 1000  # type: ignore[attr-defined]
