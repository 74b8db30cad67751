"""The view of where each host is in its code."""

from __future__ import annotations

from collections.abc import Sequence

from tpunb.model.grouping import group_by_value
from tpunb.model.hosts import SliceInfo, name_ranks
from tpunb.model.stacks import Place, Stack
from tpunb.views.view import MONO, View, element, line


def _frames(places: tuple[Place, ...]) -> list[str]:
    """Describes each of the user's frames. Of the frames in libraries, only the innermost frame is described."""
    shown = [str(place) for place in places if place.is_user]
    if places and not places[-1].is_user:
        last = places[-1]
        short_file = "/".join(last.file.split("/")[-2:])
        shown.append(f"inside {last.function} ({short_file}, line {last.line})")
    return shown


def _describe(stack: Stack) -> str:
    """Describes a worker's main thread, and each other thread that is in the user's code."""
    lines = _frames(stack.main)
    if stack.state:
        lines.append(stack.state)
    if not lines:
        lines.append("idle")
    for name, places in stack.threads:
        if any(place.is_user for place in places):
            lines += [f"thread {name}:", *(f"  {frame}" for frame in _frames(places))]
    return "\n".join(lines)


class StacksView(View):
    """Where each host is in its code. Hosts that are at the same place are shown together.

    Attributes:
        groups: A dict from the description of a stack to the ranks that have that stack.
    """

    def __init__(self, info: SliceInfo, stacks: list[Stack]) -> None:
        self.info = info
        self.groups = group_by_value({rank: _describe(stack) for rank, stack in enumerate(stacks)})

    def title(self) -> str:
        return "Where the hosts are"

    def body_text(self) -> str:
        blocks = (f"{name_ranks(ranks)}:\n{text}".replace("\n", "\n  ") for text, ranks in self.groups.items())
        return "\n".join(blocks)

    def body_html(self) -> Sequence[object]:
        style = f"{MONO};white-space:pre-wrap;margin:0 0 6px 16px"
        return [
            line(element("b", "", name_ranks(ranks)), element("div", style, text))
            for text, ranks in self.groups.items()
        ]
