"""Asks Ray's autoscaler for slices."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray.util.placement_group import placement_group, remove_placement_group

from tpunb.cluster.slices import POD_TYPE
from tpunb.model.generations import SliceType
from tpunb.process import hooks


@dataclass(frozen=True)
class Demand:
    """A placement group that stays pending until the slices are there. Each of its bundles needs a node to itself."""

    bundles: list[dict[str, float]]
    labels: dict[str, str]  # that each of those nodes must have

    @classmethod
    def of(cls, kind: SliceType, count: int, counts_hosts: bool) -> Demand:
        if counts_hosts and kind.hosts > 1:
            return cls([{"TPU": kind.chips_per_host}] * (count * kind.hosts), {POD_TYPE: kind.ray_name})
        return cls([{f"TPU-{kind.ray_name}-head": 1}] * count, {})

    @contextlib.contextmanager
    def shown(self) -> Iterator[Any]:
        selectors = [self.labels] * len(self.bundles) if self.labels else None
        group = placement_group(self.bundles, strategy="STRICT_SPREAD", bundle_label_selector=selectors)
        try:
            yield group
        finally:
            remove_placement_group(group)

    @property
    def requirement(self) -> str:
        """What the cluster's configuration must have, for a message."""
        if not self.labels:
            return "The autoscaler needs a worker group of that type that is below its maximum."
        return (
            f"The RayCluster needs a worker group with `labels: {{{POD_TYPE}: {self.labels[POD_TYPE]}}}` that is below "
            "its maxReplicas."
        )


def _is_under_kuberay() -> bool:
    return "RAY_CLUSTER_NAME" in os.environ


def may_autoscale() -> bool:
    """Whether KubeRay or Ray's launcher manages this head node. Ray itself doesn't say if nodes can be added."""
    with contextlib.suppress(OSError):  # only the launcher leaves this file
        if "available_node_types" in Path("~/ray_bootstrap_config.yaml").expanduser().read_text():
            return True
    return _is_under_kuberay()


def demand_for(kind: SliceType, count: int) -> Demand | None:
    """The demand that this cluster's autoscaler understands, if it may have one.

    KubeRay's second autoscaler counts hosts, and rounds down to whole slices. The others add a slice for each node.
    """
    if not may_autoscale():
        return None
    return Demand.of(kind, count, counts_hosts=_is_under_kuberay() and _has_second_autoscaler())


@hooks.RAY_AUTOSCALER.needed
def _has_second_autoscaler() -> bool:
    from ray.autoscaler.v2.utils import is_autoscaler_v2  # here, as it is slow to import

    return is_autoscaler_v2()
