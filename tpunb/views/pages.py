"""Turns the ranks' merged output into labelled text and displays."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from tpunb.model.hosts import name_ranks
from tpunb.output.merge import Item, widget_id
from tpunb.output.records import Display

PAGE_LINES = 100
Merged = Iterable[tuple[list[int], Item]]  # each item of output, after the ranks that produced it


def label(ranks: list[int], text: str, labelled: bool) -> str:
    """Puts the names of `ranks` before `text`, and indents later lines to match. Does nothing unless `labelled`."""
    if not labelled:
        return text
    prefix = f"[{name_ranks(ranks)}] "
    return (prefix + text.replace("\n", "\n" + " " * len(prefix))).rstrip(" ")


def pieces(merged: Merged, labelled: bool, everyone: int = 0) -> Iterator[tuple[str, Any]]:
    """Yields the output in order, as (kind, content) pairs.

    The content is text if the kind is "stdout", "stderr" or "value". It is a Display if the kind is "display".
    A display's label takes a line of its own, so there is none if it comes from all of the `everyone` ranks.
    """
    for ranks, item in merged:
        if item.display is None:
            yield item.stream, label(ranks, item.text, labelled)
        elif set(item.display.data) == {"text/plain"}:
            yield "value", label(ranks, item.display.data["text/plain"], labelled)
        else:
            # A widget belongs to all hosts that made it.
            if labelled and len(ranks) != everyone and not widget_id(item.display):
                yield "stdout", label(ranks, "", labelled)
            yield "display", item.display


def pages(merged: Merged, labelled: bool, everyone: int = 0) -> list[Display]:
    """Splits the output into displays of a limited size, so that the cost of a redraw doesn't grow with the output."""
    result: list[Display | list[str]] = []
    for kind, piece in pieces(merged, labelled, everyone):
        if kind == "display":
            result.append(piece)
        elif result and isinstance(result[-1], list) and len(result[-1]) < PAGE_LINES:
            result[-1].append(piece)
        else:
            result.append([piece])
    return [Display({"text/plain": "\n".join(page)}) if isinstance(page, list) else page for page in result]
