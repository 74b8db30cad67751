"""Draws an array of any rank as tiles, each with the devices that hold it."""

from __future__ import annotations

import itertools
import math
import textwrap
from collections.abc import Collection, Mapping

from tpunb.arrays.layout import Layout, bounds
from tpunb.arrays.values import plane
from tpunb.model.hosts import format_ranges, name_hosts
from tpunb.views.drawing.canvas import ACCENT, GREY, Canvas, Point, text_width
from tpunb.views.view import INK, host_colour

_LEFT, _TOP = 62, 40


def _fitting(width: float, height: float, *choices: str) -> tuple[str, float] | None:
    """Returns the first text in `choices` that is readable in a box of this size, and its font size, or None."""
    for text in choices:
        size = min(11.5, (width - 10) / text_width(text, 1), (height - 2) / (1.3 * (text.count("\n") + 1)))
        if size >= (7 if text is choices[-1] else 8.5):
            return text, size
    return None


def draw_ticks(
    canvas: Canvas, layout: Layout, corner: Point, width: float, height: float, rows_too: bool = True
) -> None:
    """Writes the indices at which shards begin along the top of a box, and along its left side if `rows_too`."""
    for dim, length, is_top in zip(plane(layout), (height, width), (False, True)):
        if dim is None or not (is_top or rows_too):
            continue
        ways = layout.ways[dim]
        room = text_width(str(layout.shape[dim]), 9) + 8 if is_top else 13
        # Skip ticks evenly, until each label has enough room.
        every = next((n for n in range(1, ways + 1) if ways % n == 0 and n * length / ways >= room), ways)
        for tile in range(0, ways + 1, every):
            label, at = str(min(tile * layout.shard_shape[dim], layout.shape[dim])), tile * length / ways
            if is_top:
                canvas.text(corner[0] + at, corner[1] - 8, label, 9)
            else:
                canvas.text(corner[0] - 4, corner[1] + at + (3 if tile == 0 else 0), label, 9, align="right")


def draw_dimension_labels(canvas: Canvas, layout: Layout, corner: Point, width: float, height: float) -> None:
    """Writes how the rows and the columns are split, to the left of a box and above it."""
    rows, columns = plane(layout)
    for dim, is_top in ((rows, False), (columns, True)):
        if dim is not None:
            label = layout.describe_dimension(dim)
            half = max(text_width(label, 12) * 0.92, width if is_top else height) / 2
            if is_top:
                canvas.text(corner[0] + half, 9, label, 12, weight="bold")
            else:
                canvas.text(
                    corner[0] - _LEFT + 8, max(half, corner[1] + height / 2), label, 12, weight="bold", rotation=90
                )


def draw_tiles(
    canvas: Canvas, layout: Layout, hosts: Mapping[int, int], highlight: Collection[int], width: float
) -> None:
    """Draws a tile for each shard. `hosts` maps each device to its host.

    Two dimensions of the array are the rows and the columns. If other dimensions are split too, each of their parts
    gets its own panel.
    """
    rows, columns = plane(layout)
    others = [dim for dim, ways in enumerate(layout.ways) if ways > 1 and dim not in (rows, columns)]
    holders: dict[tuple[int, ...], list[int]] = {}
    for device, index in layout.indices().items():
        spans = bounds(index, layout.shape)
        tile = tuple(start // max(1, step) for (start, _), step in zip(spans, layout.shard_shape))
        holders.setdefault(tile, []).append(device)
    down, across = (1 if dim is None else layout.ways[dim] for dim in (rows, columns))
    panels = list(itertools.product(*(range(layout.ways[dim]) for dim in others)))
    per_row = min(len(panels), max(2, math.ceil(math.sqrt(len(panels)))))
    panel_rows = math.ceil(len(panels) / per_row)
    gap, caption = (26, 30) if others else (0, 0)
    panel_width = min((width - _LEFT) / per_row - gap, max(230, across * 96))
    panel_height = (
        64 if rows is None else min(max(150 / panel_rows, down * 56), (330 if down < 32 else 460) / panel_rows)
    )
    left = 14 if rows is None else _LEFT
    top = (_TOP if columns is not None else 4) + (14 if others else 0)
    w, h = panel_width / across, panel_height / down
    for number, panel in enumerate(panels):
        x0 = left + number % per_row * (panel_width + gap)
        y0 = top + number // per_row * (panel_height + caption + 4)
        draw_ticks(canvas, layout, (x0, y0), panel_width, panel_height, rows_too=number % per_row == 0)
        if others:
            steps = [(dim, tile, layout.shard_shape[dim]) for dim, tile in zip(others, panel)]
            name = ", ".join(f"dim {dim} = {tile * step}:{(tile + 1) * step}" for dim, tile, step in steps)
            canvas.text(x0 + panel_width / 2, y0 - 21, name, min(10, panel_width / text_width(name, 1)), style="italic")
        for row, column in itertools.product(range(down), range(across)):
            at = dict(zip((*others, rows, columns), (*panel, row, column)))
            devices = holders.get(tuple(at.get(dim, 0) for dim in range(len(layout.shape))), [])
            _draw_tile(canvas, (x0 + column * w, y0 + row * h, w, h), devices, hosts, highlight)
    whole = per_row * (panel_width + gap) - gap, panel_rows * (panel_height + caption) - caption
    draw_dimension_labels(canvas, layout, (left, top), *whole)


def _draw_tile(
    canvas: Canvas,
    box: tuple[float, float, float, float],
    devices: list[int],
    hosts: Mapping[int, int],
    highlight: Collection[int],
) -> None:
    """Draws one tile in the colours of its hosts, with the most detailed label that fits."""
    x, y, w, h = box
    chosen = any(device in highlight for device in devices)
    owners = sorted({hosts[device] for device in devices if device in hosts})
    # Each host that has a copy gets a stripe, unless the stripes would be too many to tell apart.
    most_stripes = max(1, min(8, w / 4))
    stripes = [host_colour(host) for host in owners] if 0 < len(owners) <= most_stripes else ["#c5cad1"]
    alpha = 0.7 if highlight and not chosen else 1
    for position, colour in enumerate(stripes):
        canvas.box(x + position * w / len(stripes), y, w / len(stripes), h, colour, alpha)
    is_large = min(w, h) > 12
    canvas.box(*box, None, edge=INK if is_large else GREY, weight=0.9 if is_large else 0.25, layer=3)
    if chosen:
        canvas.box(*box, None, edge=ACCENT, weight=3 if min(w, h) > 16 else 1.5, layer=4)
    if devices:
        ids, copies = format_ranges(devices), f"{len(devices)} devices"
        where = name_hosts(owners)
        named = f"devices {ids}" if len(devices) > 1 else f"device {ids}"
        wrapped = textwrap.fill(named.replace(",", ", "), max(8, int(w / 7.5)), break_on_hyphens=False)
        choices = [f"{named}\n{where}", f"{wrapped}\n{where}", f"{ids}\n{where}", f"{named}, {where}"]
        if len(devices) > 1:
            choices += [f"{copies}\n{where}", f"{copies}\n{len(owners)} hosts", f"×{len(devices)}"]
        else:
            choices.append(ids)
        if label := _fitting(w, h, *choices):
            canvas.text(x + w / 2, y + h / 2, *label, INK)
