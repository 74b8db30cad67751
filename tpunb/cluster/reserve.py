"""Reserves every host of a slice, or none."""

from __future__ import annotations

import asyncio
import dataclasses
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tpunb.cluster.doctor.diagnostics import to_reach
from tpunb.cluster.doctor.examiner import Examine, ListenOnPorts
from tpunb.cluster.doctor.facts import HostFacts
from tpunb.cluster.shipping import Actor
from tpunb.cluster.slices import SLICE_NAME, WORKER_ID, FoundSlice, Node, find_slices
from tpunb.model.errors import ConnectError
from tpunb.process import hooks
from tpunb.process.background import log_errors
from tpunb.process.entry_points import EXAMINER, EntryPoint
from tpunb.process.machine.oom import RAY_MONITOR_VARIABLE


def leaving_nodes() -> set[str]:
    """The ids of the nodes that Ray is draining, as it does when their machine or their pod is about to end."""
    return set(ray._private.state.state.get_draining_nodes()) if hooks.RAY_DRAINING.install_once() else set()


@hooks.RAY_FREE_RESOURCES.needed
def _free_resources() -> dict[str, dict[str, float]]:
    return ray._private.state.available_resources_per_node()


def own_node() -> str:
    return ray.get_runtime_context().get_node_id()


def usable_nodes() -> list[Node]:
    free, leaving = _free_resources(), leaving_nodes()
    return [
        Node(node["Labels"], node["Resources"], free.get(node["NodeID"], {}).get("TPU", 0), node["NodeID"])
        for node in ray.nodes()
        if node["Alive"] and node["NodeID"] not in leaving
    ]


def visible_slices() -> list[FoundSlice]:
    return find_slices(usable_nodes())


async def examine(found: FoundSlice, python: str | None) -> dict[int, HostFacts]:
    """Checks each host of a slice, and gives the findings by worker id.

    It reserves nothing, so it also works on a slice that is in use.
    """
    actors = [Actor.create(EXAMINER, label_selector=_selector(node)) for node in found.nodes]
    try:
        listening = await asyncio.wait_for(asyncio.gather(*(actor.ask_async(ListenOnPorts()) for actor in actors)), 60)
        calls = (actor.ask_async(Examine(to_reach(listening, n), python)) for n, actor in enumerate(actors))
        facts = await asyncio.wait_for(asyncio.gather(*calls), 30)
    except (TimeoutError, ray.exceptions.RayError) as error:
        if isinstance(cause := getattr(error, "cause", None), ConnectError):
            raise cause from None
        raise ConnectError(
            f"Ray could not run a check on every host of {found.name} ({str(error)[-300:] or 'no answer'}). "
            "Run `tpunb doctor` on each, and allow all TCP between them."
        ) from None
    finally:
        for actor in actors:
            actor.kill()
    # On a slice that is taken, the chips are meant to be held.
    return {n.worker_id: dataclasses.replace(f, holders=()) if found.busy else f for n, f in zip(found.nodes, facts)}


def _selector(node: Node) -> dict[str, str]:
    return {key: node.labels[key] for key in (SLICE_NAME, WORKER_ID) if key in node.labels}


class Reservation:
    """One placement group, which ends with the actor that made it.

    Ray's own `slice_placement_group` makes two, and leaks one of them when it is interrupted.
    """

    def __init__(self, slices: list[FoundSlice]) -> None:
        self.slices = slices
        self.nodes = [node for found in slices for node in found.nodes]
        self.is_leaving = False  # whether one of the nodes is about to go away
        self._actors: dict[int, Actor] = {}
        # Taking the head resource too keeps Ray Train from claiming this slice and then waiting for it.
        bundles = [
            {name: amount for name, amount in node.resources.items() if name == "TPU" or _is_head(name)}
            for node in self.nodes
        ]
        selectors = [_selector(node) for node in self.nodes]
        self._group = placement_group(bundles, strategy="STRICT_SPREAD", bundle_label_selector=selectors)

    def wait(self, seconds: int) -> bool:
        return bool(self._group.wait(seconds))

    def start_actor(self, node: int, entry_point: EntryPoint, *args: Any) -> Any:
        actor = Actor.create(
            entry_point,
            *args,
            resources={"TPU": self.nodes[node].resources["TPU"]},
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, node),
        )
        self._actors[node] = actor
        return actor.ready()

    def cause_of_death(self, node: int) -> str | None:
        """Why a node's actor has died, if Ray knows more than that it has."""
        try:
            ray.get(self._actors[node].ready(), timeout=1)
        except ray.exceptions.RayError as error:
            for sign, cause in (
                (
                    "low on memory",
                    f"Ray killed it, as its node ran low on memory ({RAY_MONITOR_VARIABLE}=0 prevents that)",
                ),
                ("preempted", "its node was preempted"),
                ("node has died", "its node has left the Ray cluster"),
            ):
                if sign in str(error):
                    return cause
        return None

    def release(self) -> None:
        with log_errors("releasing the slice"):
            remove_placement_group(self._group)  # which also ends its actors


def _is_head(resource: str) -> bool:
    return resource.startswith("TPU-") and resource.endswith("-head")
