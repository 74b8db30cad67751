"""Runs or times one collective, and makes its view."""

from __future__ import annotations

import math
from collections.abc import Iterable

from tpunb.client.display.progress import Progress
from tpunb.client.session.session import Session
from tpunb.client.values import check_expression, check_name
from tpunb.model.errors import TpunbError
from tpunb.model.units import format_bytes
from tpunb.ops.arrays.layouts import DescribeMesh
from tpunb.ops.programs.collectives import RunCollective, TimeCollective
from tpunb.planning.records import OPS
from tpunb.views.programs.bench import BenchView, Timing
from tpunb.views.programs.collective import CollectiveView

_BENCH_BYTES = [2**power for power in range(10, 27, 2)]
_SLOWEST_SECONDS = 0.1  # a sweep ends at the first size that takes this long
_ELEMENT_BYTES = 4


def collective(
    session: Session,
    op: str,
    expr: str,
    axis: str | Iterable[str] | None,
    out: str | None,
    dim: int | None,
    shift: int,
    bench: bool,
) -> CollectiveView | BenchView:
    if op not in OPS:
        raise TpunbError(f"There is no collective {op!r}. Use one of {', '.join(OPS)}.")
    expr = check_expression(expr)
    names = axis.split(",") if isinstance(axis, str) else axis or ()
    axes = tuple(name.strip() for name in names)
    if bench:
        if out:
            raise TpunbError("--bench makes its own arrays, and has no result for --out. Drop one of them.")
        return _bench(session, op, expr, axes)
    if out is not None:
        check_name(out)
    results = list(session.run(RunCollective(op, expr, axes, dim, shift, out)).values())
    before = {device: block for result in results for device, block in result.before.blocks.items()}
    after = {device: block for result in results for device, block in result.after.blocks.items()}
    layouts = results[0].before.layout, results[0].after.layout
    return CollectiveView(session.info, op, expr, axes, layouts, before, after)


def _bench(session: Session, op: str, expr: str, axes: tuple[str, ...]) -> BenchView:
    mesh = session.run(DescribeMesh(expr))[0]
    axes = axes or tuple(name for name, size in mesh.shape.items() if size > 1)
    mesh.check_axes(axes)
    progress, timings = Progress(f"Timing {op}"), []
    try:
        for axis in axes:
            members = mesh.shape[axis]
            for size in _BENCH_BYTES:
                progress.stage(f"Over {axis}", format_bytes(size))
                # The larger of a block and its result has this size.
                elements = math.ceil(size / _ELEMENT_BYTES / members) * (1 if op == "all_gather" else members)
                seconds = max(session.run(TimeCollective(op, expr, axis, elements)).values())
                timings.append(Timing.of(op, axis, members, _ELEMENT_BYTES * elements, seconds))
                if seconds > _SLOWEST_SECONDS:
                    break
    finally:
        progress.clear()
    return BenchView(session.info, op, mesh, timings)
