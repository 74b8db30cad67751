"""Makes one widget of the copies that the ranks have, and keeps its state for the notebook to read."""

from __future__ import annotations

import json
from collections import Counter, OrderedDict, deque
from dataclasses import dataclass, field
from typing import Any

from tpunb.controller.topics import TopicHub
from tpunb.model.grouping import group_by_value
from tpunb.model.hosts import name_ranks
from tpunb.protocol.widgets import WIDGET_EVENTS, WIDGETS_CHANGED, Kind, State, WidgetEvent, WidgetNews

_MESSAGES_KEPT = 1000
_CLOSED_KEPT = 10_000


@dataclass
class _Widget:
    speaker: int  # the lowest rank that has it; the page shows this rank's copy
    state: State = field(default_factory=dict)
    versions: dict[str, int] = field(default_factory=dict)  # when each key last changed
    version: int = 0  # the latest of those
    messages_by_rank: Counter[int] = field(default_factory=Counter)
    messages_kept: int = 0
    # Only for an Output widget:
    outputs: dict[int, list[State]] = field(default_factory=dict)
    writing: set[int] = field(default_factory=set)  # the ranks whose outputs may be unfinished


class Widgets:
    """Only the latest value of each key is kept, so a slow notebook skips values and never falls behind."""

    def __init__(self, topics: TopicHub) -> None:
        self._topics = topics
        self._widgets: OrderedDict[str, _Widget] = OrderedDict()  # the one that changed last is last
        self._closed: OrderedDict[str, int] = OrderedDict()  # each with its version
        self._messages: deque[tuple[int, str, State]] = deque(maxlen=_MESSAGES_KEPT)
        self._version = self._read_version = self._restarts = 0
        self._is_announced = False
        topics.subscribe(WIDGET_EVENTS, self.take)

    def take(self, event: WidgetEvent) -> None:
        model_id, rank = event.model_id, event.rank
        if event.kind is Kind.OPEN and model_id not in self._closed:  # a faster rank may have closed it already
            self._widgets.setdefault(model_id, _Widget(rank))
        if (widget := self._widgets.get(model_id)) is None:
            return
        if event.kind is Kind.OPEN:
            widget.speaker = min(widget.speaker, rank)
        if event.kind in (Kind.OPEN, Kind.UPDATE):
            self._update(widget, event)
        elif event.kind is Kind.SETTLE:
            widget.writing.discard(rank)
            if widget.outputs and not widget.writing:
                self._change(model_id, {"outputs": _outputs_of_all(widget.outputs)})
        elif event.kind is Kind.CUSTOM:
            self._keep_message(widget, event)
        elif rank == widget.speaker:
            self._close(model_id)

    def _update(self, widget: _Widget, event: WidgetEvent) -> None:
        if event.rank == widget.speaker:
            self._change(event.model_id, event.state)
        if "outputs" in event.state and widget.state.get("_model_name") == "OutputModel":
            widget.outputs[event.rank] = event.state["outputs"]
            widget.writing.add(event.rank)

    def _change(self, model_id: str, state: State) -> None:
        widget = self._widgets[model_id]
        self._widgets.move_to_end(model_id)
        widget.version = self._version = self._version + 1
        widget.state |= state
        widget.versions |= dict.fromkeys(state, self._version)

    def _keep_message(self, widget: _Widget, event: WidgetEvent) -> None:
        widget.messages_by_rank[event.rank] += 1
        # They are counted, as a rank that spoke before a lower one arrived has sent the first ones already.
        if event.rank == widget.speaker and widget.messages_by_rank[event.rank] > widget.messages_kept:
            widget.messages_kept += 1
            self._version += 1
            self._messages.append((self._version, event.model_id, event.state))

    def _close(self, model_id: str) -> None:
        del self._widgets[model_id]
        self._closed[model_id] = self._version = self._version + 1
        if len(self._closed) > _CLOSED_KEPT:
            self._closed.popitem(last=False)

    def note_restart(self) -> None:
        self._restarts += 1
        self._version += bool(self._widgets)
        self._widgets.clear()
        self._messages.clear()

    def announce(self) -> None:
        """Tells the notebook once that there is something to read. Call it regularly."""
        if self._version > self._read_version and not self._is_announced:
            self._is_announced = True
            self._topics.publish(WIDGETS_CHANGED, None)

    def read(self, since: int) -> WidgetNews:
        self._read_version, self._is_announced = self._version, False
        while self._messages and self._messages[0][0] <= since:
            self._messages.popleft()
        changed = {}
        for model_id, widget in reversed(self._widgets.items()):
            if widget.version <= since:
                break
            changed[model_id] = {key: widget.state[key] for key, at in widget.versions.items() if at > since}
        messages = [(model_id, message) for _, model_id, message in self._messages]
        closed = [model_id for model_id, at in self._closed.items() if at > since]
        return WidgetNews(self._version, self._restarts, dict(reversed(changed.items())), messages, closed)


def _outputs_of_all(outputs: dict[int, list[State]]) -> list[Any]:
    """What the ranks have written to one Output widget. Unless all wrote the same, each part is under their names."""
    groups = group_by_value({rank: json.dumps(outputs[rank], default=repr) for rank in sorted(outputs)}).values()
    joined = []
    for ranks in groups:
        if len(groups) > 1 and outputs[ranks[0]]:
            label = {"text/plain": f"[{name_ranks(ranks)}]"}
            joined.append({"output_type": "display_data", "data": label, "metadata": {}})
        joined += outputs[ranks[0]]
    return joined
