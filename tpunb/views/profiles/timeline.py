"""One step of all hosts, on one clock. On a page it zooms, and says what is under the pointer."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from tpunb.profiling.analysis.profile import Profile
from tpunb.profiling.analysis.records import Block, Tag
from tpunb.views.drawing.canvas import PAGE_WIDTH, Canvas, pictures, shortened, text_width
from tpunb.views.drawing.colours import GREY, TEXT
from tpunb.views.drawing.ticks import linear_ticks
from tpunb.views.live.page import Record
from tpunb.views.profiles.tables import COLOURS
from tpunb.views.view import INK, Markup, Part

_MOST_HOSTS = 16
_LANE, _GAP = 17, 7  # pixels
_COLOURS = COLOURS | {"host": COLOURS["idle"]}
_UNITS = ((1, "s"), (1e-3, "ms"), (1e-6, "µs"))


class Lane(NamedTuple):
    host: str
    name: str
    blocks: list[Block]  # timed from the start of the picture


class Timeline(Part):
    def __init__(self, profile: Profile) -> None:
        timed = [(host, offset) for host, offset in zip(profile.hosts, profile.alignment.offsets) if host.timelines]
        # Of the steps that most hosts have sent, the one whose length is nearest to the usual.
        counts = Counter(number for host, _ in timed for number in host.timelines)
        common = sorted(number for number, count in counts.items() if count == max(counts.values()))
        distance = {step.number: round(abs(step.seconds - profile.usual_seconds), 9) for step in profile.steps}
        self.number = min(common, key=distance.__getitem__)
        timed = [(host, offset) for host, offset in timed if self.number in host.timelines]
        late = [pair for pair in timed[_MOST_HOSTS:] if profile.late and pair[0] is profile.late.host]
        shown = [*timed[: _MOST_HOSTS - len(late)], *late]
        self.hosts_left_out = len(profile.working) - len(shown)
        start = min(host.timelines[self.number].start + offset for host, offset in shown)
        end = max(host.timelines[self.number].end + offset for host, offset in shown)
        self.seconds = max(end - start, 1e-9)
        self.lanes = [
            Lane(
                host.name,
                name,
                [Block(one.start + offset - start, one.end + offset - start, one.tag) for one in blocks],
            )
            for host, offset in shown
            for name, blocks in host.timelines[self.number].lanes.items()
        ]

    def _tops(self) -> list[int]:
        """Where each lane begins, with a gap between hosts."""
        hosts = list(dict.fromkeys(lane.host for lane in self.lanes))
        return [position * _LANE + hosts.index(lane.host) * _GAP for position, lane in enumerate(self.lanes)]

    def html(self) -> Markup:
        canvas, tops = Canvas("A timeline of one step on each host"), self._tops()
        left = max(text_width(lane.host, 11, is_bold=True) for lane in self.lanes) + 68
        scale, bottom = (PAGE_WIDTH - 36 - left) / self.seconds, tops[-1] + _LANE + 2
        unit, symbol = next((pair for pair in _UNITS if self.seconds >= pair[0]), _UNITS[-1])
        for value, label in linear_ticks(0, self.seconds / unit, 7):
            x = left + value * unit * scale
            canvas.line([(x, 0), (x, bottom)], GREY, 0.4)
            canvas.text(x, bottom + 9, f"{label} {symbol}")
        for position, (lane, top) in enumerate(zip(self.lanes, tops)):
            if position == 0 or self.lanes[position - 1].host != lane.host:
                canvas.text(0, top + _LANE / 2, lane.host, 11, TEXT, "left", is_bold=True)
            canvas.text(left - 6, top + _LANE / 2, lane.name, align="right")
            for start, end, tag in lane.blocks:
                x, width = left + start * scale, (end - start) * scale
                canvas.box((x, top + 1, width - 0.7 if width > 4 else width, _LANE - 2), _COLOURS[tag.kind])
                if width > 44:
                    canvas.text(x + width / 2, top + _LANE / 2, shortened(tag.name, width - 6, 10), 10, INK)
        return pictures([canvas])

    def record(self) -> Record:
        tags: dict[Tag, int] = {}
        lanes = []
        for lane, top in zip(self.lanes, self._tops()):
            blocks = [(round(a, 10), round(b, 10), tags.setdefault(tag, len(tags))) for a, b, tag in lane.blocks]
            lanes.append({"host": lane.host, "name": lane.name, "top": top, "blocks": blocks})
        described = [
            {"name": tag.name, "detail": tag.detail, "colour": _COLOURS[tag.kind], "mark": tag.operation}
            for tag in tags
        ]
        return {"kind": "timeline", "seconds": self.seconds, "laneHeight": _LANE, "lanes": lanes, "tags": described}
