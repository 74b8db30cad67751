"""Merges the output of several hosts. Output that they share appears once, and the rest is in host order."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tpunb.model.grouping import group_by_value
from tpunb.output.records import Display

# Up to this many of one host's lines stay together, so that only the last block moves when a log grows.
BLOCK_LINES = 40
_BAR_TIMES = re.compile(r" \[(?:\d+:)?\d\d:\d\d(?:<[\d:?]+)?, +[\d.?]+[^,\]/]*/[^,\]]+(?=[,\]])")
_BAR_COUNT = re.compile(r"(?:\s*\d+%\|[^|]*\| )?([\d.]+)([kMGT]?)\S* \[")
# How absl's and XLA's lines begin: `I0102 10:11:12.1314 4242 train.py:7]`, or `2026-01-02 10:11:12.1314: W a.cc:7]`.
_LOG_STAMP = re.compile(
    r"([IWEF])\d{4} \d\d:\d\d:[\d.]+ +\d+(?= \S+:\d+\])|\d{4}-\d\d-\d\d \d\d:\d\d:[\d.]+:(?= [IWEF] \S+:\d+\])"
)
_DEFAULT_REPR = re.compile(r"<[\w.<>]+( object)? at 0x[0-9a-f]+>")
_STYLED_TABLE = re.compile(r'<table id="(T_[0-9a-f]{5,32})"')  # pandas gives each a random id
_BAR_SCALES = {"": 1, "k": 1e3, "M": 1e6, "G": 1e9, "T": 1e12}


@dataclass
class Item:
    """One piece of output: a line of a stream, or a display. Items with equal keys count as the same output."""

    key: Hashable
    stream: str = ""
    text: str = ""
    display: Display | None = None


class _Track(NamedTuple):
    """Ranks whose whole output is the same, and the keys of that output in order."""

    keys: tuple[Hashable, ...]
    ranks: list[int]


class _Bar(NamedTuple):
    """A progress bar as it stands on one rank."""

    done: float
    rank: int
    item: Item


def line_item(stream: str, text: str) -> Item:
    # Log lines that differ only in their times and in the numbers of their threads get the same key.
    if stamp := _LOG_STAMP.match(text):
        return Item((stream, stamp[1], text[stamp.end() :]), stream, text)
    # Progress bars that differ only in their times and rates get the same key.
    if "]" in text and _BAR_TIMES.search(text):
        text = text.rstrip()
        return Item((stream, _BAR_TIMES.sub("", text)), stream, text)
    return Item((stream, text), stream, text)


def widget_id(display: Display | None) -> str | None:
    """The id of the widget's model, if the display shows a widget."""
    view = display.data.get("application/vnd.jupyter.widget-view+json") if display else None
    return view.get("model_id") if isinstance(view, dict) else None


def display_item(display: Display) -> Item:
    if model_id := widget_id(display):  # its text may differ between the ranks, but the page has only one widget
        return Item(model_id, display=display)
    texts = {kind: str(data) for kind, data in sorted(display.data.items())}
    if len(texts) > 1 and _DEFAULT_REPR.fullmatch(texts.get("text/plain", "")):  # it has only the object's address
        del texts["text/plain"]
    if "text/html" in texts:
        for table in set(_STYLED_TABLE.findall(texts["text/html"])):
            texts["text/html"] = texts["text/html"].replace(table, "T_")
    return Item(tuple(texts.items()), display=display)


def merge(outputs: Mapping[int, Sequence[Item]]) -> list[tuple[list[int], Item]]:
    """Merges the ranks' items into one list of (ranks, item) pairs.

    Each rank's items stay in their own order. An item that several ranks share appears once, where that order allows.
    """
    keys_by_rank = {rank: tuple(item.key for item in items) for rank, items in outputs.items()}
    tracks = [_Track(keys, ranks) for keys, ranks in group_by_value(keys_by_rank).items()]
    ahead = [Counter(track.keys) for track in tracks]  # per track, how many times each key is still to come
    holders = Counter(key for counts in ahead for key in counts)  # per key, how many tracks still have it to come
    cursors = [0] * len(tracks)  # per track, the position of its next item
    fronts: dict[Hashable, list[int]] = {}  # per key, the numbers of the tracks whose next item has that key
    for number, track in enumerate(tracks):
        if track.keys:
            fronts.setdefault(track.keys[0], []).append(number)
    merged: list[tuple[list[int], Item]] = []

    def emit(key: Hashable) -> None:
        """Adds the item with this key to the result, and advances every track that is at that item."""
        sharing = sorted(fronts.pop(key))
        first = sharing[0]
        item = outputs[tracks[first].ranks[0]][cursors[first]]
        ranks = sorted(rank for number in sharing for rank in tracks[number].ranks)
        merged.append((ranks, item))
        for number in sharing:
            cursors[number] += 1
            ahead[number][key] -= 1
            if not ahead[number][key]:
                holders[key] -= 1
            keys = tracks[number].keys
            if cursors[number] < len(keys):
                next_key = keys[cursors[number]]
                fronts.setdefault(next_key, []).append(number)

    while fronts:
        before = len(merged)
        for number, track in enumerate(tracks):
            for _ in range(BLOCK_LINES):
                if cursors[number] == len(track.keys):
                    break
                key = track.keys[cursors[number]]
                # Wait for ranks that print this item later. A shared item is emitted in its lowest rank's turn.
                if len(fronts[key]) < holders[key] or any(other < number for other in fronts[key]):
                    break
                emit(key)
        if len(merged) == before:  # every track is waiting, because the ranks print shared lines in different orders
            emit(min(fronts, key=lambda key: min(fronts[key])))
    return merged


def merge_unfinished(lines: Mapping[int, Iterable[tuple[str, str]]]) -> list[tuple[list[int], Item]]:
    """Merges the lines that each rank has not finished yet, given as (stream, text) pairs.

    This works like `merge`, except that a moving progress bar appears once, as it stands on the slowest rank.
    """
    plain: dict[int, list[Item]] = {rank: [] for rank in lines}
    bars: dict[tuple[str, int], list[_Bar]] = {}  # by title, and by position among the bars with that title
    for rank, rows in lines.items():
        seen: Counter[str] = Counter()
        for stream, text in rows:
            if _BAR_TIMES.search(text) and (count := _BAR_COUNT.search(text)):
                title = text[: count.start()].strip()
                seen[title] += 1
                done = float(count[1]) * _BAR_SCALES[count[2]] if count[1].replace(".", "", 1).isdigit() else 0.0
                bars.setdefault((title, seen[title]), []).append(_Bar(done, rank, line_item(stream, text)))
            else:
                plain[rank].append(line_item(stream, text))
    merged = merge(plain)
    for copies in bars.values():
        slowest = min(copies, key=lambda bar: (bar.done, bar.rank))
        merged.append(([bar.rank for bar in copies], slowest.item))
    return merged
