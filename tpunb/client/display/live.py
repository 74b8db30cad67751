"""Shows a request's merged output as it arrives.

What all hosts have printed is final, and is written as ordinary streams. Whether anything else is
shared depends on output that may still come, so from there on the cell is drawn in displays that
are redrawn in place. Either way it ends as the same text, whatever the hosts' timing.
"""

from __future__ import annotations

import itertools
import time
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, Protocol

from tpunb.client.display import frontend
from tpunb.output.merge import Item, display_item, line_item, merge, merge_unfinished, widget_id
from tpunb.output.records import Clear, Display, Dropped, Notice, Text, Unfinished
from tpunb.views.pages import Merged, pages, pieces

SETTLE_SECONDS = 0.05
TERMINAL_SETTLE_SECONDS = 3.0  # a terminal can't take a line back
REDRAW_SECONDS = 0.2
_UPDATABLE_DISPLAYS = 256


class Widgets(Protocol):
    """The page's copies of the hosts' widgets."""

    def bring(self, model_id: str) -> None: ...

    def is_open(self, model_id: str) -> bool: ...


class LiveOutput:
    """Collects the output of one request from all ranks, and shows it with the shared lines merged."""

    def __init__(
        self, ranks: Iterable[int], labelled: bool, owners: OrderedDict[str, LiveOutput], widgets: Widgets
    ) -> None:
        """`owners` maps display ids to the outputs that show them, so that a later cell can update one."""
        self._items: dict[int, list[Item]] = {rank: [] for rank in ranks}
        self._unfinished: dict[int, tuple[tuple[str, str], ...]] = {}
        self._labelled, self._owners, self._widgets = labelled, owners, widgets
        self._notice = self._printed_notice = ""
        self._slots: list[frontend.Slot] = []
        self._updated: set[LiveOutput] = set()
        self._streamed = self._cleared = False
        self._due: float | None = None
        self._changed = False

    @property
    def wait(self) -> float:
        """The number of seconds until `draw` has something to do, and at most 0.1."""
        if self._due is None or not self._changed:
            return 0.1
        return min(0.1, max(0, self._due - time.monotonic()))

    def add(self, rank: int | None, record: Any) -> None:
        """Takes in one record of output from a rank. Nothing is shown until `draw` is called."""
        self._changed = True
        if isinstance(record, Display) and (model_id := widget_id(record)):
            self._widgets.bring(model_id)
        if isinstance(record, Notice):
            self._notice = record.text
            if record.text.startswith("Stopping"):  # the answer to a Ctrl-C
                self._due = time.monotonic()
        elif isinstance(record, Dropped):
            note = line_item("stdout", f"… {record.count:,} outputs were dropped unread; %tpu_logs has their text …")
            for items in self._items.values():
                items.append(note)
        elif rank is None:
            return
        elif isinstance(record, Text):
            self._items[rank] += [line_item(record.stream, line) for line in record.lines]
        elif isinstance(record, Unfinished):
            self._unfinished[rank] = record.lines
        elif isinstance(record, Clear):
            self._items[rank], self._unfinished[rank], self._cleared = [], (), True
        elif isinstance(record, Display) and record.update:
            if owner := self._owners.get(record.display_id or ""):
                owner._update(rank, record)
                if owner is not self:
                    self._updated.add(owner)
        elif isinstance(record, Display):
            self._items[rank].append(display_item(record))
            if record.display_id:
                self._owners[record.display_id] = self
                if len(self._owners) > _UPDATABLE_DISPLAYS * len(self._items):
                    self._owners.popitem(last=False)

    def _update(self, rank: int, display: Display) -> None:
        """Replaces this rank's displays that have the same display id as `display`."""
        items = self._items.get(rank, [])
        for position, item in enumerate(items):
            if item.display and item.display.display_id == display.display_id:
                items[position] = display_item(display)

    def draw(self, final: bool = False) -> None:
        """Shows what has changed, if a redraw is due. With `final`, it shows everything without waiting."""
        if not (self._changed or (final and self._due)):
            return
        if final:
            self._notice = ""
        can_redraw, now = frontend.can_redraw(), time.monotonic()
        if self._cleared and self._streamed:
            frontend.clear()
            self._slots, self._streamed = [], False
        if not self._slots and not (self._cleared and can_redraw):
            self._write(self._take_shared(can_redraw))
            if not (any(self._items.values()) or any(self._unfinished.values()) or self._notice or self._updated):
                self._due, self._changed = None, False
                return
        if self._due is None:
            self._due = now + (SETTLE_SECONDS if can_redraw else TERMINAL_SETTLE_SECONDS)
        if not final and now < self._due:
            return
        self._changed = False
        updatable = any(_is_updatable(item) for items in self._items.values() for item in items)
        if can_redraw and (self._slots or updatable or self._cleared or not final):
            self._redraw()
            self._due = time.monotonic() + max(REDRAW_SECONDS, 4 * (time.monotonic() - now))
        else:
            self._write_all()
        if final and can_redraw:
            for earlier in self._updated:
                earlier._redraw()

    def _take_shared(self, keep_updatable: bool) -> Merged:
        """Removes and returns the leading items that all ranks have in common.

        With `keep_updatable`, it stops at the first display that may be updated later.
        """
        ranks, shared = list(self._items), []
        for first, *others in zip(*self._items.values()):
            if any(other.key != first.key for other in others) or (keep_updatable and _is_updatable(first)):
                break
            shared.append((ranks, first))
        for items in self._items.values():
            del items[: len(shared)]
        return shared

    def _write_all(self) -> None:
        """Writes all pending items as ordinary output, which can't be changed afterwards."""
        self._write(merge(self._items))
        self._items, self._due = {rank: [] for rank in self._items}, None
        # The notice's first line counts seconds, so a change in that line alone is not printed.
        details = self._notice.partition("\n")[2]
        if self._notice and details != self._printed_notice:
            self._printed_notice = details
            frontend.write("stderr", self._notice + "\n")

    def _without_closed(self, merged: Merged) -> Merged:
        """Leaves out widgets that have been closed meanwhile, for which the page would show an error."""
        for ranks, item in merged:
            if (model_id := widget_id(item.display)) is None or self._widgets.is_open(model_id):
                yield ranks, item

    def _write(self, merged: Merged) -> None:
        for kind, group in itertools.groupby(
            pieces(self._without_closed(merged), self._labelled, len(self._items)), key=lambda piece: piece[0]
        ):
            self._streamed = True
            if kind in ("stdout", "stderr"):
                frontend.write(kind, "".join(text + "\n" for _, text in group))
            elif kind == "value":
                frontend.show({"text/plain": "\n".join(text for _, text in group)})
            else:
                for _, display in group:
                    frontend.show(display.data, display.metadata)

    def _redraw(self) -> None:
        """Draws all pending items in displays that are updated in place, and blanks the displays left over."""
        merged = [*merge(self._items), *merge_unfinished(self._unfinished)]
        frames = pages(self._without_closed(merged), self._labelled, len(self._items))
        if self._notice:
            frames.append(Display({"text/plain": f"\x1b[33m{self._notice}\x1b[0m"}))
        self._slots += [frontend.Slot() for _ in range(len(frames) - len(self._slots))]
        for slot, frame in itertools.zip_longest(self._slots, frames):
            if frame:
                slot.draw(frame.data, frame.metadata)
            else:
                slot.draw(frontend.BLANK)


def _is_updatable(item: Item) -> bool:
    return bool(item.display and item.display.display_id)
