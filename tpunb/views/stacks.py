"""Where the hosts are."""

from __future__ import annotations

from collections.abc import Sequence

from tpunb.model.grouping import group_by_value
from tpunb.model.hosts import SliceInfo, name_ranks
from tpunb.model.stacks import Place, Stack
from tpunb.views.view import MONO, View, element, line


def _frames(places: tuple[Place, ...]) -> list[str]:
    """The user's frames, and of the libraries' only the innermost."""
    shown = [str(place) for place in places if place.is_user]
    if places and not (last := places[-1]).is_user:
        shown.append(f"inside {last.function} ({'/'.join(last.file.split('/')[-2:])}, line {last.line})")
    return shown


def _describe(stack: Stack) -> str:
    lines = [*_frames(stack.main), *filter(None, [stack.state])] or ["idle"]
    for name, places in stack.threads:
        if any(place.is_user for place in places):
            lines += [f"thread {name}:", *(f"  {frame}" for frame in _frames(places))]
    return "\n".join(lines)


class StacksView(View):
    """`.groups` maps a description of each place to the hosts that are there."""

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
