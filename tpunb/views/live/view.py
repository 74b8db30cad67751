"""The base classes of views that come alive on a page."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tpunb.views.live import page
from tpunb.views.live.page import Content, Record
from tpunb.views.view import Part, View, escape


def part_record(part: object) -> Record:
    return part.record() if isinstance(part, Part) else {"kind": "html", "html": escape(part)}


class LiveView(View):
    """A view whose body has `Part`s, which a page shows in their live form."""

    def record(self) -> Record:
        """Returns the whole view, as `js/view.js` takes it."""
        return {"heading": self.heading(), "parts": [part_record(part) for part in self.body_html()]}

    def answer(self, question: str, arguments: Record) -> Record:
        """Answers a question of the page's. A subclass whose parts ask their own questions adds those."""
        assert question == "open", question
        return self.record()

    def news(self) -> Record | None:
        return None

    def content(self) -> Content:
        """Returns what answers the page about one display of this view."""
        return self

    def _repr_html_(self) -> str:
        return page.with_key(self.html(), page.current().offer(self.content())) if page.is_watching() else self.html()


class TreeView(LiveView):
    """A view of many arrays, in which a click on one opens that array's own view."""

    leaves: Mapping[str, LiveView]

    def answer(self, question: str, arguments: Record) -> Record:
        if (path := arguments.pop("leaf", None)) is None:
            return super().answer(question, arguments)
        return self.leaves[path].answer(question, arguments)


def menu(name: str, label: str, options: Iterable[tuple[str, Any]], value: Any) -> Record:
    """A control that offers `options`, as pairs of a label and a value."""
    return {"name": name, "label": label, "options": list(options), "value": value}


def text_box(name: str, label: str, hint: str, value: str) -> Record:
    return {"name": name, "label": label, "hint": hint, "value": value}


def worth_showing(controls: Sequence[Record]) -> list[Record]:
    """Leaves out the menus that offer no choice."""
    return [control for control in controls if "options" not in control or len(control["options"]) > 1]
