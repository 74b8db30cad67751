"""Compiling plans on a host for a notebook. It all happens beside the worker's inbox, so a background run goes on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tpunb.ops.base import SideOp
from tpunb.planning.compilers import Compilers
from tpunb.planning.records import CompilerNews, PlanJob
from tpunb.protocol.topics import Topic

if TYPE_CHECKING:
    from tpunb.ops.context import WorkerParts


@dataclass(frozen=True)
class CancelPlans:
    job_ids: tuple[str, ...]


PLAN_ORDERS = Topic[tuple[PlanJob, ...] | CancelPlans]("plan orders")  # from the notebook
PLAN_NEWS = Topic[CompilerNews]("plan news")  # to the notebook


class _PlanService:
    compilers: Compilers | None = None


@dataclass(frozen=True)
class ServePlans(SideOp[None]):
    """Has the worker follow `PLAN_ORDERS` from now on, and report on `PLAN_NEWS`."""

    def run(self, host: WorkerParts) -> None:
        service = host.state(_PlanService)
        if service.compilers:
            return
        compilers = service.compilers = Compilers(lambda news: host.topics.publish(PLAN_NEWS, news))

        def obey(order: tuple[PlanJob, ...] | CancelPlans) -> None:
            if isinstance(order, CancelPlans):
                compilers.cancel(order.job_ids)
            else:
                compilers.submit(*order)

        host.topics.subscribe(PLAN_ORDERS, obey)
