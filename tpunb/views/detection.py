"""Which environment this is, and the slices in sight."""

from __future__ import annotations

from collections.abc import Sequence

from tpunb.cluster.doctor.facts import Placement
from tpunb.cluster.slices import FoundSlice
from tpunb.views.view import Table, View, callout, code, fold, line


def slices_table(slices: list[FoundSlice]) -> Table:
    rows = (
        (
            s.name,
            "simulated " * s.simulated + s.type.name,
            s.type.topology_name,
            f"{len(s.nodes)} of {s.type.hosts}",
            s.state,
        )
        for s in slices
    )
    return Table(("Slice", "Type", "Topology", "Hosts", "State"), rows)


class DetectionView(View):
    """It has the fields of a Placement, and `.slices`."""

    def __init__(self, found: Placement, slices: list[FoundSlice], trouble: str | None) -> None:
        self.method, self.coordinator_address, self.rejected = found.method, found.coordinator_address, found.rejected
        self.process_count, self.process_id = found.process_count, found.process_id
        self.local_process_id, self.slices, self._trouble = found.local_process_id, slices, trouble

    def title(self) -> str:
        return f"Environment: {self.method or 'none found'}"

    def _lines(self) -> list[str]:
        facts = {
            "Address" if self.method == "ray" else "Coordinator": self.coordinator_address,
            "Processes": self.process_count,
            "This process": self.process_id,
            "On this machine": self.local_process_id,
        }
        lines = [" · ".join(f"{name}: {value}" for name, value in facts.items() if value is not None)]
        if self.method == "ray" and not (self.slices or self._trouble):
            lines.append("The cluster has no TPU slice.")
        elif self.method is None and not self.slices:
            lines.append("%tpu_connect would simulate a slice here.")
        elif not self.slices and (self.process_count or 1) > 1:
            lines.append("Run `tpunb up` on every host, and then %tpu_connect.")
        return list(filter(None, lines))

    def _others(self) -> Table:
        return Table(("Not", "Because"), ((code(name), reason) for name, reason in self.rejected.items()))

    def body_text(self) -> str:
        tables = [slices_table(self.slices).text()] if self.slices else []
        return "\n".join([*self._lines(), *filter(None, [self._trouble]), *tables, "", self._others().text()])

    def body_html(self) -> Sequence[object]:
        return [
            *map(line, self._lines()),
            callout(self._trouble) if self._trouble else "",
            slices_table(self.slices).html() if self.slices else "",
            fold("Other environments", self._others().html(), is_open=not self.slices),
        ]
