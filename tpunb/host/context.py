"""The worker that this process is, if it is one."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tpunb.records.errors import TpunbError

if TYPE_CHECKING:
    from tpunb.host.worker import Worker

worker: Worker | None = None


def require_worker(call: str) -> Worker:
    if worker is None:
        raise TpunbError(f"tpunb.{call} works on the hosts. Use it in a %%tpu cell, or under tpu.call.")
    return worker
