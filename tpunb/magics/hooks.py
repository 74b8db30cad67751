"""What tpunb adds to the notebook's shell: automatic mode, and completion of remote names."""

from __future__ import annotations

import re
from typing import Any

import tpunb

_STAYS_LOCAL = re.compile(
    r"^\s*(?:[\w.,\[\] ]+=\s*)?%%?tpu(?:_\w+)?\b|^%(?:re|un)?load_ext\s+tpunb|^\??%%?(?:tpu|local)",
    re.MULTILINE,
)
_REMOTE_CELL = re.compile(r"\s*%%tpu(?:_train|_colocated)?\b.*\n")
_REMOTE_LINE = re.compile(r"%tpu(?:_(?:pull|mesh|sharding|inspect|collective|comms|plan))? (?=[^\n]*\Z)")


class Hooks:
    def __init__(self, shell: Any) -> None:
        self.auto = False
        self._shell = shell
        self._depth = 0  # magics such as %time transform code too, and it must stay where its cell is
        self._events = {"pre_run_cell": self._enter, "post_run_cell": self._leave}
        for event, callback in self._events.items():
            shell.events.register(event, callback)
        shell.input_transformers_cleanup.append(self._route)
        shell.Completer.custom_matchers.append(self.complete_remotely)

    def remove(self) -> None:
        for event, callback in self._events.items():
            self._shell.events.unregister(event, callback)
        self._shell.input_transformers_cleanup.remove(self._route)
        self._shell.Completer.custom_matchers.remove(self.complete_remotely)

    def _enter(self, info: Any) -> None:
        self._depth += 1

    def _leave(self, result: Any) -> None:
        self._depth = max(0, self._depth - 1)

    def _route(self, lines: list[str]) -> list[str]:
        if lines and lines[0].strip() == "%%local":
            return lines[1:] if lines[1:] and lines[1].startswith("%%") else ["\n", *lines[1:]]
        message = getattr(self._shell, "parent_header", None) or {}
        is_users = not self._depth and not message.get("content", {}).get("silent")
        return ["%%tpu\n", *lines] if is_users and self._goes_to_hosts("".join(lines)) else lines

    def _goes_to_hosts(self, cell: str) -> bool:
        return self.auto and bool(cell.strip()) and not _STAYS_LOCAL.search(cell)

    def complete_remotely(self, context: Any) -> dict[str, Any]:
        from IPython.core.completer import SimpleCompletion

        lines = context.full_text.split("\n")
        text = "\n".join([*lines[: context.cursor_line], context.text_until_cursor])
        if match := _REMOTE_CELL.match(text) or _REMOTE_LINE.search(text):
            text = text[match.end() :]
        elif not self._goes_to_hosts(text) or context.token.startswith("%"):
            return {"completions": []}
        try:
            start, names = tpunb.current()._complete(text, len(text))
        except tpunb.TpunbError:
            return {"completions": []}
        # IPython replaces its own idea of the token, which may begin before or after the host's.
        token_start = len(text) - len(context.token)
        completions = [SimpleCompletion((text[:start] + name)[token_start:]) for name in names]
        return {"completions": completions, "suppress": True}

    complete_remotely.matcher_api_version = 2  # type: ignore[attr-defined]
    complete_remotely.matcher_priority = 1000  # type: ignore[attr-defined]
