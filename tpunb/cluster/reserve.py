"""Reserves every host of a slice, or none."""

from __future__ import annotations

import contextlib
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tpunb.analysis.slices import SLICE_NAME, WORKER_ID, FoundSlice, Node, find_slices
from tpunb.cluster import shipping


def visible_slices() -> list[FoundSlice]:
    free = available_resources_per_node()
    return find_slices(
        Node(node["Labels"], node["Resources"], free.get(node["NodeID"], {}).get("TPU", 0))
        for node in ray.nodes()
        if node["Alive"]
    )


class Reservation:
    """One placement group, which ends with the actor that made it.

    Ray's own `slice_placement_group` makes two, and leaks one of them when it is interrupted.
    """

    def __init__(self, found: FoundSlice) -> None:
        self.slice = found
        self._actors: list[Any] = []
        # Taking the head resource too keeps Ray Train from claiming this slice and then waiting for it.
        bundles = [
            {name: amount for name, amount in node.resources.items() if name == "TPU" or _is_head(name)}
            for node in found.nodes
        ]
        selectors = [{k: n.labels[k] for k in (SLICE_NAME, WORKER_ID) if k in n.labels} for n in found.nodes]
        self._group = placement_group(bundles, strategy="STRICT_SPREAD", bundle_label_selector=selectors)

    def wait(self, seconds: int) -> bool:
        return bool(self._group.wait(seconds))

    def start_actor(self, node: int, module: str, name: str, *args: Any) -> Any:
        actor = shipping.create_actor(
            module,
            name,
            *args,
            resources={"TPU": self.slice.nodes[node].resources["TPU"]},
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, node),
        )
        self._actors.append(actor)
        return actor.__ray_ready__.remote()

    def cause_of_death(self, node: int) -> str | None:
        try:
            ray.get(self._actors[node].__ray_ready__.remote(), timeout=1)
        except ray.exceptions.RayError as error:
            for sign, cause in (
                ("low on memory", "Ray killed it, as its node ran low on memory"),
                ("preempted", "its node was preempted"),
                ("node has died", "its node has left the Ray cluster"),
            ):
                if sign in str(error):
                    return cause
        return None

    def release(self) -> None:
        with contextlib.suppress(ray.exceptions.RayError):
            remove_placement_group(self._group)  # which also ends its actors


def _is_head(resource: str) -> bool:
    return resource.startswith("TPU-") and resource.endswith("-head")
