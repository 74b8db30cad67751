"""The base class of views, and the helpers that build their text and HTML.

The HTML is static, so that it survives saving and sanitising. Styles are inline. Colours come from the notebook's
theme, with fallbacks for other front ends.
"""

from __future__ import annotations

import base64
import html
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any

from tpunb.model.hosts import SliceInfo

# Light enough for dark text, and distinct on both a white and a black page.
_HOST_COLOURS = ("#7db8e8", "#f5b35c", "#7fcf9f", "#e99ac0", "#b8a5e8", "#e3d56b", "#7fd3d6", "#d9a88a")
LINE_COLOURS = ("#2f86d6", "#e0862e", "#2fa36b", "#c9579b", "#8a6fd1", "#a8962a", "#2aa3a8", "#a8704a")
INK = "#16191d"
ALARM, CAUTION, NEUTRAL = "#e0386a", "#e69f00", "#c5cad1"
RULE = "1px solid rgba(128,128,128,.35)"
MONO = "font-family:var(--jp-code-font-family,monospace)"


def host_colour(host: int) -> str:
    # The shift keeps neighbours apart on slices that are a multiple of eight hosts wide.
    return _HOST_COLOURS[(host + 3 * (host // 8)) % len(_HOST_COLOURS)]


class Markup(str):
    """HTML that is already safe. Any other text is escaped where it is used."""

    plain = ""  # the same content without tags, for tables of plain text


class Part:
    """A piece of a view that has two forms: static HTML, and a record from which the page builds a live one."""

    def html(self) -> Markup:
        raise NotImplementedError

    def record(self) -> dict[str, Any]:
        """Its `kind` names the module in `live/js` that draws it."""
        raise NotImplementedError


def markup(source: str, plain: str = "") -> Markup:
    """Marks `source` as safe HTML. `plain` is the text to show where HTML can't be used."""
    result = Markup(source)
    result.plain = plain
    return result


def escape(text: object) -> str:
    """Returns `text` as safe HTML. Markup is returned unchanged."""
    if isinstance(text, Markup):
        return text
    if isinstance(text, Part):
        return text.html()
    # Front ends also read dollar signs as TeX, unless they are in separate elements.
    return html.escape(str(text)).replace("$", "<span>$</span>")


def plain(text: object) -> str:
    """Returns `text` as plain text, even if it is Markup."""
    return text.plain if isinstance(text, Markup) else str(text)


def element(tag: str, style: str, *children: object) -> Markup:
    """Builds an HTML element with an inline style. Children that are not Markup are escaped."""
    opening = f'<{tag} style="{style}">' if style else f"<{tag}>"
    return markup(f"{opening}{''.join(map(escape, children))}</{tag}>", "".join(map(plain, children)))


def joined(*children: object) -> Markup:
    """Puts pieces of HTML one after the other, with no element around them."""
    return markup("".join(map(escape, children)), "".join(map(plain, children)))


def code(text: object) -> Markup:
    return element("span", MONO, text)


def with_code(text: str) -> Markup:
    """Sets what is between two backticks as code."""
    pieces = re.split(r"`([^`\n]+)`", text)
    return element("span", "", *(code(piece) if n % 2 else piece for n, piece in enumerate(pieces)))


def bold(*children: object) -> Markup:
    return element("b", "", *children)


def unbroken(*children: object) -> Markup:
    return element("span", "white-space:nowrap", *children)


def muted(*children: object) -> Markup:
    return element("span", "opacity:.8", *children)


def line(*children: object) -> Markup:
    return element("div", "margin:3px 0", *children)


def badge(text: object, colour: str) -> Markup:
    style = f"background-color:{colour};color:{INK};padding:1px 7px;border-radius:9px;white-space:nowrap"
    return element("span", style, text)


def host_badge(host: int) -> Markup:
    return badge(f"host {host}", host_colour(host))


def callout(*children: object, colour: str = CAUTION) -> Markup:
    """Builds a box with a coloured left edge, for warnings and advice."""
    style = f"border-left:4px solid {colour};background-color:rgba(128,128,128,.12);padding:5px 10px;margin:6px 0"
    return element("div", style, *children)


def meter(fraction: float, colour: str, width: int = 120) -> Markup:
    """Builds a horizontal bar, `width` pixels wide, with `fraction` of it filled."""
    size = "display:inline-block;height:9px;vertical-align:middle"
    filled = element(
        "span", f"display:block;height:9px;width:{min(1, fraction) * width:.0f}px;background-color:{colour}"
    )
    return element("span", f"{size};width:{width}px;background-color:rgba(128,128,128,.25)", filled)


def fold(summary: object, *children: object, is_open: bool = False) -> Markup:
    """Builds a section that opens and closes when the reader clicks on `summary`."""
    head = element("summary", "cursor:pointer;margin:3px 0", summary)
    return markup(f"<details{' open' if is_open else ''}>{head}{''.join(map(escape, children))}</details>")


def picture(png: bytes, description: str) -> Markup:
    """Embeds a PNG in an image element. `description` is its alternative text."""
    # These bytes of a PNG hold its width. Pictures are drawn at twice their size, to be sharp on dense screens.
    width = int.from_bytes(png[16:20]) // 2
    source = base64.b64encode(png).decode()
    alt, style = html.escape(description), "max-width:100%;margin:0 8px 6px 0;vertical-align:top"
    return markup(f'<img src="data:image/png;base64,{source}" alt="{alt}" width="{width}" style="{style}">')


def html_table(header: Sequence[object], rows: Iterable[Sequence[object]], numeric: Iterable[int] = ()) -> Markup:
    """Builds an HTML table. `numeric` lists the columns to align right. A short row's last cell takes all the rest."""
    right = set(numeric)

    def row(tag: str, cells: Sequence[object]) -> Markup:
        style = f"padding:3px 14px 3px 0;border-bottom:{RULE};max-width:none;text-align:"
        sides = ("right;white-space:nowrap" if i in right else "left" for i in range(len(cells)))
        built = [element(tag, style + side, cell) for side, cell in zip(sides, cells)]
        if missing := max(0, len(header) - len(cells)):
            built[-1] = markup(f'<{tag} colspan="{missing + 1}" style="{style}left">{escape(cells[-1])}</{tag}>')
        return element("tr", "background-color:transparent", *built)

    style = "border-collapse:collapse;margin:4px 0;font-size:13px;table-layout:auto;color:inherit"
    heading = [row("th", header)] if header else []
    body = [row("td", cells) for cells in rows]
    return element("div", "overflow-x:auto", element("table", style, *heading, *body))


def text_table(header: Sequence[object], rows: Iterable[Sequence[object]], numeric: Iterable[int] = ()) -> str:
    """Builds the table of `html_table` as plain text. Empty columns are left out."""
    all_rows = [header, *rows] if header else list(rows)
    table = [[plain(cell) for cell in cells] for cells in all_rows]
    rests = [cells.pop() if len(cells) < len(header) else "" for cells in table]
    widths = [max(map(len, column)) for column in itertools.zip_longest(*table, fillvalue="")]
    right = set(numeric)
    lines = []
    for cells, rest in zip(table, rests):
        padded = [
            cell.rjust(width) if column in right else cell.ljust(width)
            for column, (cell, width) in enumerate(zip(cells, widths))
            if width
        ]
        lines.append("  ".join([*padded, rest]).rstrip())
    return "\n".join(lines)


class Table:
    """A table that a view can show as text or as HTML. `numeric` lists the columns to align right."""

    def __init__(self, header: Sequence[object], rows: Iterable[Sequence[object]], numeric: Iterable[int] = ()) -> None:
        self.header, self.rows, self.numeric = header, list(rows), tuple(numeric)

    def _first(self, limit: int) -> list[Sequence[object]]:
        """Returns the first `limit` rows. If there are more, a last row says how many were left out."""
        more = [f"… {len(self.rows) - limit:,} more"]
        return self.rows if len(self.rows) <= limit else [*self.rows[:limit], more]

    def text(self, limit: int = 64) -> str:
        return text_table(self.header, self._first(limit), self.numeric)

    def html(self, limit: int = 256) -> Markup:
        return html_table(self.header, self._first(limit), self.numeric)


class View:
    """A result that shows itself as HTML in a notebook, and as plain text elsewhere.

    A subclass supplies `title`, `body_text` and `body_html`.
    """

    info: SliceInfo | None = None

    def title(self) -> str:
        """Returns the heading of the view."""
        raise NotImplementedError

    def body_text(self) -> str:
        """Returns everything below the heading, as plain text."""
        raise NotImplementedError

    def body_html(self) -> Sequence[object]:
        """Returns everything below the heading, as a sequence of Markup, Parts and text that will be escaped."""
        raise NotImplementedError

    def where(self) -> tuple[str, bool]:
        """Returns the name of the slice that the view describes, and whether that slice is simulated."""
        return (self.info.title, self.info.simulated) if self.info else ("", False)

    def text(self) -> str:
        """Returns the whole view as plain text."""
        name, _ = self.where()
        where = f"  [{name}]" if name else ""
        return f"{self.title()}{where}\n{self.body_text()}".rstrip()

    def title_html(self) -> Markup:
        return element("b", "margin-right:10px", self.title())

    def heading(self) -> Markup:
        """Returns the title and the name of the slice, as HTML."""
        name, simulated = self.where()
        return joined(self.title_html(), badge(name, "#f5d76e") if simulated else muted(name))

    def html(self) -> str:
        """Returns the whole view as HTML."""
        heading = element("div", "margin:2px 0 5px", self.heading())
        style = "font-family:var(--jp-ui-font-family,sans-serif);font-size:13px;line-height:1.45"
        # As a plain `str`: the subclass that marks text as safe HTML must not leave this module.
        return str.__str__(element("div", style, heading, *self.body_html()))

    def bundle(self) -> dict[str, Any]:
        """Returns the text and the HTML by MIME type, as IPython's `display` takes them."""
        return {"text/plain": self.text(), "text/html": self.html()}

    def _repr_html_(self) -> str:
        return self.html()

    def __repr__(self) -> str:
        return self.text()
