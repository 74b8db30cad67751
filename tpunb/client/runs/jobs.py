"""Follows a job from `tpunb.submit` to its end, also from a later process than the one that submitted it."""

from __future__ import annotations

import contextlib
import pickle

from tpunb.client.display.progress import Progress
from tpunb.client.runs.run import Run
from tpunb.client.session.connector import Connector
from tpunb.client.session.session import Session
from tpunb.cluster.local.local_cluster import LocalCluster
from tpunb.model.errors import TpunbError
from tpunb.model.options import ConnectOptions
from tpunb.process.log import logger
from tpunb.protocol.runs import ReadJobResult


def collect_at_end(run: Run, session: Session, then_release: bool) -> None:
    def collect() -> None:
        result = session.remote.call(ReadJobResult(run._follower.id))
        run._get_result = lambda: result and pickle.loads(result)
        if then_release:
            session.close(release=True)

    run._follower.collect_job = collect


def find_again(name: str, connection: str, address: str | None) -> Session | None:
    """A session with the job's controller, if that is still there and no other notebook follows it."""
    if address is None and all(cluster.name != connection for cluster in LocalCluster.running()):
        return None
    progress = Progress(f"Looking for the job {name}")
    try:
        with contextlib.ExitStack() as undo:
            attached = Connector(ConnectOptions(name=connection), False, progress, undo).attach(address, None)
            if attached.is_new:
                return None
            undo.pop_all()
            return attached.session
    except TpunbError as error:
        logger.warning("Can't reach the job %s: %s", name, error)
        return None
    finally:
        progress.clear()
