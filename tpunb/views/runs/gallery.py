"""Shows the texts, images and histograms of a run."""

from __future__ import annotations

import base64
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tpunb.arrays.statistics import Bins
from tpunb.model.errors import TpunbError
from tpunb.model.hosts import name_hosts
from tpunb.model.units import count_of
from tpunb.run_log.media import Histogram, Image, Item, whole_histogram
from tpunb.views.drawing.canvas import pictures
from tpunb.views.drawing.histogram import draw_histogram
from tpunb.views.live.page import Record
from tpunb.views.view import MONO, Markup, Part, element, joined, line, markup, muted

_NAMES_SHOWN, _VARIANTS_SHOWN, _TEXT_SHOWN = 12, 4, 100
_SMALL_IMAGE, _WIDEST_IMAGE = 160, 660


@functools.lru_cache(maxsize=256)  # each frame of a live view shows the latest again
def _histogram(bins: Bins) -> Markup:
    return pictures([draw_histogram(bins, 270, 90)])


def _image(image: Image) -> Markup:
    zoom = max(1, _SMALL_IMAGE // max(image.width, image.height))
    style = "max-width:100%" + (";image-rendering:pixelated" if zoom > 1 else "")
    source, width = base64.b64encode(image.png).decode(), min(_WIDEST_IMAGE, zoom * image.width)
    return markup(f'<img src="data:image/png;base64,{source}" alt="A reported image" width="{width}" style="{style}">')


def _text(text: str) -> Markup:
    return element("div", f"{MONO};white-space:pre-wrap;overflow-wrap:anywhere;max-height:16em;overflow:auto", text)


@dataclass(frozen=True)
class Gallery(Part):
    media: Mapping[str, Sequence[Item]]
    ranks: int
    noun: str  # for a rank

    def _item(self, item: Item) -> Markup:
        reports, caption = dict(sorted(item.by_rank.items())), f"step {item.step:,}"
        if (bins := whole_histogram(reports.values())) is not None:
            has_parts = any(isinstance(medium, Histogram) and medium.is_part for medium in reports.values())
            if has_parts and len(reports) < self.ranks:
                caption += f", only the part on {name_hosts(list(reports), self.noun)}"
            return joined(line(muted(caption)), _histogram(bins))
        variants: dict[object, list[int]] = {}
        for rank, medium in reports.items():
            variants.setdefault(medium, []).append(rank)
        shown = []
        for variant, ranks in list(variants.items())[:_VARIANTS_SHOWN]:
            shown.append(line(muted(f"{caption}, {name_hosts(ranks, self.noun)}" if len(variants) > 1 else caption)))
            shown.append(_image(variant) if isinstance(variant, Image) else _text(str(variant)))
        more = len(variants) - _VARIANTS_SHOWN
        return joined(*shown, line(muted(f"… and {more:,} more, which run.metrics has")) if more > 0 else "")

    def at(self, name: str, position: int) -> Markup:
        """A position beyond the end gives the latest, as the reports may have been thinned out meanwhile."""
        if name not in self.media:
            raise TpunbError(f"The run has no report {name!r} at present, as a retry runs its steps again.")
        return self._item(self.media[name][max(0, min(position, len(self.media[name]) - 1))])

    def text(self) -> str:
        lines = []
        for name, items in list(self.media.items())[:_NAMES_SHOWN]:
            medium = items[-1].by_rank[min(items[-1].by_rank)]
            if isinstance(medium, str):
                what = " ".join(medium[:_TEXT_SHOWN].split()) + "…" * (len(medium) > _TEXT_SHOWN)
            else:
                what = "an image" if isinstance(medium, Image) else "a histogram"
            lines.append(f"{name} at step {items[-1].step:,}: {what}")
        return "\n".join(lines)

    def html(self) -> Markup:
        style = "display:inline-block;vertical-align:top;max-width:100%;margin:4px 16px 4px 0"
        cards = [
            element("div", style, element("b", "", name), self._item(items[-1]))
            for name, items in list(self.media.items())[:_NAMES_SHOWN]
        ]
        more = len(self.media) - _NAMES_SHOWN
        return joined(*cards, line(muted(f"The live view has {count_of(more, 'more report')}.")) if more > 0 else "")

    def record(self) -> Record:
        items = [
            {"name": name, "count": len(items), "html": self._item(items[-1])} for name, items in self.media.items()
        ]
        return {"kind": "media", "items": items}
