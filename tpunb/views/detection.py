"""The view of which environment this process is in, and which slices it can see."""

from __future__ import annotations

from collections.abc import Sequence

from tpunb.cluster.detect.placement import Placement
from tpunb.cluster.slices import FoundSlice
from tpunb.views.view import Table, View, callout, code, fold, line


def slices_table(slices: list[FoundSlice]) -> Table:
    rows = (
        (
            s.name,
            f"simulated {s.type.name}" if s.simulated else s.type.name,
            s.type.topology_name,
            f"{len(s.nodes)} of {s.type.hosts}",
            s.state,
        )
        for s in slices
    )
    return Table(("Slice", "Type", "Topology", "Hosts", "State"), rows)


class DetectionView(View):
    """The environment that `tpunb.detect` found, and the slices that can be seen from it.

    An attribute is None if detection could not tell its value.

    Attributes:
        method: The name of the environment, or None if no environment was found.
        coordinator_address: The address of the coordinator. For the "ray" method, this is the cluster's address.
        process_count: The number of processes in the job.
        process_id: The index of this process in the job.
        local_process_id: The index of this process among the processes on this machine.
        rejected: For each other environment, the reason why it was not chosen.
        slices: The slices that were found in the Ray cluster.
    """

    def __init__(self, found: Placement, slices: list[FoundSlice], trouble: str | None) -> None:
        self.method, self.coordinator_address, self.rejected = found.method, found.coordinator_address, found.rejected
        self.process_count, self.process_id = found.process_count, found.process_id
        self.local_process_id, self.slices, self._trouble = found.local_process_id, slices, trouble

    def title(self) -> str:
        return f"Environment: {self.method or 'none found'}"

    def _lines(self) -> list[str]:
        """Returns the known facts about the environment, and a hint if no slice was found."""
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
        """Returns the table of rejected environments."""
        return Table(("Not", "Because"), ((code(name), reason) for name, reason in self.rejected.items()))

    def body_text(self) -> str:
        lines = self._lines()
        if self._trouble:
            lines.append(self._trouble)
        if self.slices:
            lines.append(slices_table(self.slices).text())
        return "\n".join([*lines, "", self._others().text()])

    def body_html(self) -> Sequence[object]:
        return [
            *map(line, self._lines()),
            callout(self._trouble) if self._trouble else "",
            slices_table(self.slices).html() if self.slices else "",
            fold("Other environments", self._others().html(), is_open=not self.slices),
        ]
