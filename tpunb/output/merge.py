"""Several hosts' output as one: what they share appears once, and the rest in host order."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from tpunb.model.grouping import group_by_value
from tpunb.output.records import Display

# One host's lines stay together up to this many, so that a growing log moves only its last block.
BLOCK_LINES = 40
_BAR_TIMES = re.compile(r" \[(?:\d+:)?\d\d:\d\d(?:<[\d:?]+)?, +[\d.?]+[^,\]/]*/[^,\]]+(?=[,\]])")
_BAR_COUNT = re.compile(r"(?:\s*\d+%\|[^|]*\| )?([\d.]+)\S* \[")


@dataclass
class Item:
    """A line of a stream, or a display. Items with one key are the same output."""

    key: Hashable
    stream: str = ""
    text: str = ""
    display: Display | None = None


def line_item(stream: str, text: str) -> Item:
    # Progress bars that differ only in their clocks are one bar.
    if "]" in text and _BAR_TIMES.search(text):
        text = text.rstrip()
        return Item((stream, _BAR_TIMES.sub("", text)), stream, text)
    return Item((stream, text), stream, text)


def display_item(display: Display) -> Item:
    return Item(tuple((kind, str(data)) for kind, data in sorted(display.data.items())), display=display)


def merge(outputs: Mapping[int, Sequence[Item]]) -> list[tuple[list[int], Item]]:
    """Every rank's items, each rank's in its own order, with the ranks that share each."""
    tracks = list(group_by_value({r: tuple(i.key for i in items) for r, items in outputs.items()}).items())
    ahead = [Counter(keys) for keys, _ in tracks]
    holders = Counter(key for counts in ahead for key in counts)
    cursors = [0] * len(tracks)
    fronts: dict[Hashable, list[int]] = {}
    for track, (keys, _) in enumerate(tracks):
        if keys:
            fronts.setdefault(keys[0], []).append(track)
    merged: list[tuple[list[int], Item]] = []

    def emit(key: Hashable) -> None:
        sharing = sorted(fronts.pop(key))
        item = outputs[tracks[sharing[0]][1][0]][cursors[sharing[0]]]
        merged.append((sorted(rank for track in sharing for rank in tracks[track][1]), item))
        for track in sharing:
            cursors[track] += 1
            ahead[track][key] -= 1
            holders[key] -= not ahead[track][key]
            if cursors[track] < len(tracks[track][0]):
                fronts.setdefault(tracks[track][0][cursors[track]], []).append(track)

    while fronts:
        before = len(merged)
        for track, (keys, _) in enumerate(tracks):
            for _ in range(BLOCK_LINES):
                if cursors[track] == len(keys):
                    break
                key = keys[cursors[track]]
                # Wait for ranks that print this later; and leave a shared item to its lowest rank.
                if len(fronts[key]) < holders[key] or any(other < track for other in fronts[key]):
                    break
                emit(key)
        if len(merged) == before:  # the ranks print shared lines in different orders
            emit(min(fronts, key=lambda key: min(fronts[key])))
    return merged


def merge_unfinished(lines: Mapping[int, Iterable[tuple[str, str]]]) -> list[tuple[list[int], Item]]:
    """As `merge`, but a moving progress bar shows once, as it stands on the slowest rank."""
    plain: dict[int, list[Item]] = {rank: [] for rank in lines}
    bars: dict[tuple[str, int], list[tuple[float, int, Item]]] = {}
    for rank, rows in lines.items():
        seen: Counter[str] = Counter()
        for stream, text in rows:
            if _BAR_TIMES.search(text) and (count := _BAR_COUNT.search(text)):
                title = text[: count.start()].strip()
                seen[title] += 1
                done = float(count[1]) if count[1].replace(".", "", 1).isdigit() else 0.0
                bars.setdefault((title, seen[title]), []).append((done, rank, line_item(stream, text)))
            else:
                plain[rank].append(line_item(stream, text))
    slowest = [([rank for _, rank, _ in bar], min(bar, key=lambda b: b[:2])[2]) for bar in bars.values()]
    return merge(plain) + slowest
