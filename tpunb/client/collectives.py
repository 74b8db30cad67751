"""The calls of a `Slice` that show communication."""

from __future__ import annotations

import math
from collections.abc import Iterable

from tpunb.client import planning
from tpunb.client.display.progress import Progress
from tpunb.client.session.session import Session
from tpunb.client.session.transfer import check_expression, check_name, receive_all
from tpunb.model.errors import TpunbError
from tpunb.model.units import format_bytes
from tpunb.planning.records import OPS
from tpunb.views.programs.bench import BenchView, Timing
from tpunb.views.programs.collective import CollectiveView
from tpunb.views.programs.comms import CommsView
from tpunb.views.programs.plans import ComparisonView, PlanView

_BENCH_BYTES = [2**power for power in range(10, 27, 2)]
_SLOWEST_SECONDS = 0.1  # a sweep ends at the first size that takes this long


class Communicating:
    _session: Session

    def collective(
        self,
        op: str,
        expr: str,
        axis: str | Iterable[str] | None = None,
        *,
        out: str | None = None,
        dim: int | None = None,
        shift: int = 1,
        bench: bool = False,
    ) -> CollectiveView | BenchView:
        """Runs one collective over mesh axes, on each device's block of an array. `bench` times it instead."""
        if op not in OPS:
            raise TpunbError(f"There is no collective {op!r}. Use one of {', '.join(OPS)}.")
        axes = tuple(name.strip() for name in (axis.split(",") if isinstance(axis, str) else axis or ()))
        if bench:
            if out:
                raise TpunbError("--bench makes its own arrays, and has no result for --out. Drop one of them.")
            return self._bench(op, check_expression(expr), axes)
        if out is not None:
            check_name(out)
        options = {"name": op, "expr": check_expression(expr), "axes": axes, "dim": dim, "shift": shift, "out": out}
        parts = list(receive_all(self._session, self._session.request("collective", **options)).values())  # type: ignore[arg-type]
        before, after = ({device: block for part in parts for device, block in part[n].items()} for n in (2, 3))
        return CollectiveView(self._session.info, op, expr, axes, parts[0][:2], before, after)

    def _bench(self, op: str, expr: str, axes: tuple[str, ...]) -> BenchView:
        session, progress = self._session, Progress(f"Timing {op}")
        mesh = receive_all(session, session.request("mesh", expr=expr))[0]
        mesh.check_axes(axes := axes or tuple(name for name, size in mesh.shape.items() if size > 1))
        timings = []
        try:
            for axis in axes:
                members = mesh.shape[axis]
                for size in _BENCH_BYTES:
                    progress.stage(f"Over {axis}", format_bytes(size))
                    # The larger of a block and its result has this size.
                    elements = math.ceil(size / 4 / members) * (1 if op == "all_gather" else members)
                    replies = session.request("time_collective", name=op, expr=expr, axes=(axis,), elements=elements)
                    timings.append(Timing.of(op, axis, members, 4 * elements, max(replies.values())))
                    if timings[-1].seconds > _SLOWEST_SECONDS:
                        break
        finally:
            progress.clear()
        return BenchView(session.info, op, mesh, timings)

    def comms(self, call: str) -> CommsView:
        """The collectives that the compiler puts into a call. It is compiled, and not run."""
        replies = self._session.request("comms", call=check_expression(call))
        return CommsView(self._session.info, call.strip(), receive_all(self._session, {0: replies[0]})[0])

    def plan(self, type: planning.Types, call: str, mesh: planning.MeshShape = None) -> PlanView | ComparisonView:
        """Compiles a call for another slice, or several. Its arguments keep their partition specs."""
        return planning.plan_call(self._session, type, call, mesh)
