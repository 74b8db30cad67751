"""Requests that come from the controller, and from no notebook."""

from __future__ import annotations

from typing import Any

from tpunb.guard.votes import Strictness
from tpunb.ops.base import Op
from tpunb.protocol.requests import OWN_SESSION, Outcome, Request, new_id
from tpunb.transport.serialization import Parcel, unwrap, wrap


def own_request(
    op: Op[object], ranks: tuple[int, ...] | None = None, strictness: Strictness = Strictness.FULL
) -> Request:
    return op.in_envelope(new_id(), OWN_SESSION, wrap(op), ranks, strictness)


def result_of(outcome: Outcome) -> Any:
    """Rank 0's result of such a request, which must be small. It is None if there is none."""
    result = outcome.replies[0].result if 0 in outcome.replies else None
    return unwrap(result) if isinstance(result, Parcel) else None
