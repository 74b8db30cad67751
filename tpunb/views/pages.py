"""Merged output as labelled text and displays."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from tpunb.model.hosts import name_ranks
from tpunb.output.merge import Item
from tpunb.output.records import Display

PAGE_LINES = 100
Merged = Iterable[tuple[list[int], Item]]


def label(ranks: list[int], text: str, labelled: bool) -> str:
    if not labelled:
        return text
    prefix = f"[{name_ranks(ranks)}] "
    return (prefix + text.replace("\n", "\n" + " " * len(prefix))).rstrip(" ")


def pieces(merged: Merged, labelled: bool) -> Iterator[tuple[str, Any]]:
    """("stdout", "stderr" or "value", text), or ("display", a Display)."""
    for ranks, item in merged:
        if item.display is None:
            yield item.stream, label(ranks, item.text, labelled)
        elif set(item.display.data) == {"text/plain"}:
            yield "value", label(ranks, item.display.data["text/plain"], labelled)
        else:
            if labelled:
                yield "stdout", label(ranks, "", labelled)
            yield "display", item.display


def pages(merged: Merged, labelled: bool) -> list[Display]:
    """Displays of a bounded size, so that redrawing one costs the same however long the output is."""
    result: list[Display | list[str]] = []
    for kind, piece in pieces(merged, labelled):
        if kind == "display":
            result.append(piece)
        elif result and isinstance(result[-1], list) and len(result[-1]) < PAGE_LINES:
            result[-1].append(piece)
        else:
            result.append([piece])
    return [Display({"text/plain": "\n".join(page)}) if isinstance(page, list) else page for page in result]
