"""Where output goes: a notebook, whose displays can be redrawn, or a terminal."""

from __future__ import annotations

import re
import sys
import traceback
import uuid
from typing import Any

from tpunb.process import hooks
from tpunb.process.patches import Patches, require_variables
from tpunb.views.live.page import WIDGET_TYPE

Bundle = dict[str, Any]
BLANK: Bundle = {"text/plain": ""}


def shell() -> Any:
    """Returns the running IPython shell, or None if there is none. It never imports IPython."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def can_redraw() -> bool:
    """Returns whether a display can be updated in place.

    That is false in a terminal, and also under %%capture, which would keep every frame.
    """
    return hasattr(getattr(shell(), "display_pub", None), "session")


def can_ask() -> bool:
    """Returns whether a user could answer a prompt and run further cells. Under nbconvert, for one, nobody can."""
    if hasattr(shell(), "kernel"):
        return bool(shell().parent_header.get("content", {}).get("allow_stdin"))
    return shell() is not None and sys.stdin.isatty()


def write(stream: str, text: str) -> None:
    file = getattr(sys, stream)
    file.write(text)
    file.flush()


def show(data: Bundle, metadata: Bundle | None = None) -> None:
    if ipython := shell():
        ipython.display_pub.publish(data, metadata or {})
    else:
        write("stdout", data.get("text/plain", "<display>") + "\n")


def clear() -> None:
    if can_redraw():
        shell().display_pub.clear_output(wait=True)


def cell_run() -> tuple[str | None, str | None]:
    """Returns the front end's id for the cell that is running, and the id of this run of the cell."""
    parent = getattr(shell(), "parent_header", None) or {}
    return parent.get("metadata", {}).get("cellId"), parent.get("header", {}).get("msg_id")


def place_in_cell(code: str) -> tuple[str, int | None]:
    """Returns `code` with blank lines before it, so that its lines are the editor's, and the cell's prompt number."""
    if not shell() or not hooks.CELL_LINES.install_once(_look_for_result):
        return code, None
    # The shell's own `exec_result` would do, but a magic that runs a cell of its own, as %%capture does, replaces it.
    stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    results = (frame.f_locals.get("result") for frame in stack if frame.f_code.co_name == "run_cell_async")
    result: Any = next((result for result in results if getattr(result, "execution_count", None)), None)
    if result is None:
        return code, None
    return "\n" * lines_before(code, result.info.raw_cell) + code, result.execution_count


def _look_for_result(_: Patches) -> None:
    require_variables(sys.modules["IPython"].InteractiveShell.run_cell_async.__code__, "result")


def lines_before(code: str, cell: str) -> int:
    """Returns how many lines of a cell come before `code`: its body, the rest of a %tpu line, or a string in it."""
    own, whole = ([line.strip() for line in text.rstrip().split("\n")] for text in (code, cell))
    if whole[-len(own) :] == own:
        return len(whole) - len(own)
    literal = re.escape(code)
    found = re.search(rf"""(?m)^[ \t]*%tpu(?: +--.*?)? +{literal}[ \t]*$|(["']){literal}\1""", cell)
    return cell.count("\n", 0, found.start()) if found else 0


class Slot:
    """A display that is redrawn in place, and only when it changes. It needs `can_redraw()`."""

    def __init__(self) -> None:
        self._id = uuid.uuid4().hex
        self._shown: tuple[Bundle, Bundle] | None = None

    def draw(self, data: Bundle, metadata: Bundle | None = None) -> None:
        frame = (data, metadata or {})
        if frame != self._shown:
            old, new = self._shown and self._shown[0].get(WIDGET_TYPE), data.get(WIDGET_TYPE)
            if old and new and old != new:
                self.draw(BLANK)  # or JupyterLab uses the old widget's box again, which it hides if that is closed
            shell().display_pub.publish(*frame, transient={"display_id": self._id}, update=self._shown is not None)
            self._shown = frame
