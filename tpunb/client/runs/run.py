"""A run, live or stored."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tpunb.client.display import frontend
from tpunb.client.runs import attending
from tpunb.client.runs.follower import Follower
from tpunb.client.runs.live_dashboard import LiveDashboard
from tpunb.client.runs.notices import Notices
from tpunb.model import errors
from tpunb.model.errors import Interrupted, TpunbError, needs_extra
from tpunb.protocol.outcomes import WHILE_PAUSED
from tpunb.protocol.pausing import FindPaused
from tpunb.provenance.record import Provenance
from tpunb.run_log.entries import Header
from tpunb.run_log.history import History, describe_damage
from tpunb.run_log.per_step import per_step as rows_per_step
from tpunb.views.runs.comparison import ComparisonView
from tpunb.views.runs.dashboard import Dashboard
from tpunb.views.runs.wording import state_title

if TYPE_CHECKING:  # opening a stored run doesn't need it
    import pandas


class Run:
    """A training run, with its metrics and its state.

    You get one from `tpu.train`, `tpu.run_script`, `tpunb.submit` or `tpunb.runs`, and don't create it yourself.
    Each run is stored in a file, which tpunb keeps up to date while the notebook is connected.

    Attributes:
        name: The name under which it is stored.

    Example:
        run = tpu.train(loop, background=True)
        run.wait()
        run.to_pandas().plot(x="step", y="loss")
    """

    def __init__(self, path: Path, header: Header) -> None:
        self.name: str = header["name"]
        self._follower = Follower(path, header)
        self._notices = Notices(self._follower)
        self._get_result: Callable[[], Any] | None = None

    @property
    def path(self) -> Path:
        """The run's file."""
        return self._follower.file.path

    def _current(self) -> Follower:
        self._follower.catch_up()
        self._notices.of_disk()
        return self._follower

    def _load(self) -> History:
        return self._current().history()

    @property
    def state(self) -> str:
        """One of `running`, `paused`, `finished`, `stopped`, `interrupted` and `failed`.

        It is `out of reach` while the cluster doesn't answer. It is `unfinished` if the run has no known end, and this
        notebook is not connected to it.
        """
        return self._current().state()

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """A dict for each report of each rank, by step.

        It has the reported keys, and `step`, `host`, `rank` and `time`.
        """
        rows, damaged = self._current().rows()
        if damaged:
            frontend.write("stderr", f"Warning: {describe_damage(damaged, str(self.path))}\n")
        return rows

    @property
    def result(self) -> Any:
        """What the training function returned on host 0, or Ray's `Result` for a job. Reading it waits for the end."""
        self.wait()
        if self._get_result is None:
            raise TpunbError(f"{self.name} has no result here. Only the Run from tpu.train or tpunb.submit has one.")
        return self._get_result()

    @property
    def provenance(self) -> Provenance:
        """What the run was. A part that it has no record of is None.

        It has the texts `command` and `slice`; the dicts `flags`, `options` (tpunb's own flags), `variables`, `source`,
        `packages` and `environment`; `git`, with `id`, `branch` and `uncommitted`; and `cuts`, which says what was
        left out.
        """
        loaded = self._load()
        return Provenance.of(loaded.header, loaded.provenance)

    def compare(self, other: Run) -> ComparisonView:
        """Finds what differed between this run and another, and the first step at which their metrics part.

        Args:
            other: The other run.

        Returns:
            The view that `%tpu_runs A B` shows.

        Example:
            tpunb.runs()["train"].compare(tpunb.runs()["train-2"]).first_step
        """
        if not isinstance(other, Run):
            raise TpunbError(f"A run is compared with another Run, not with {other!r}. tpunb.runs() has them by name.")
        name = other.name + " (the other)" * (other.name == self.name)
        return ComparisonView({self.name: self._current(), name: other._current()})

    def to_pandas(self, per_step: bool = False) -> pandas.DataFrame:
        """Makes a table of the run's metrics.

        Args:
            per_step: Whether to merge all reports of a step into one row, without `host` and `rank`. Numbers that
                differ are averaged, and of texts and images the first is taken.

        Returns:
            A `pandas.DataFrame` with a row for each dict of `metrics`, or for each step.

        Raises:
            TpunbError: pandas is not installed.

        Example:
            run.to_pandas(per_step=True).plot(x="step", y="loss")
        """
        with needs_extra("train", "Run.to_pandas"):
            import pandas
        return pandas.DataFrame(rows_per_step(self.metrics) if per_step else self.metrics)

    def wait(self, timeout: float | None = None) -> Run:
        """Waits until the run has ended.

        Args:
            timeout: The most seconds to wait. With None there is no limit.

        Returns:
            The run itself.

        Raises:
            TimeoutError: The run is still going after `timeout`.
            TpunbError: The run has failed, and this is its error; or it is paused, or out of this notebook's reach.

        Example:
            tpu.train(loop, background=True).wait()
        """
        start, announced = time.monotonic(), False
        while (state := self.state) == "running":
            if timeout is not None and time.monotonic() - start > timeout:
                raise TimeoutError(f"{self.name} is still running after {timeout:g} s. run.stop() ends it.")
            announced |= self._notices.of_delay()
            if time.monotonic() - start > 5 and not announced:
                frontend.write("stderr", f"Waiting for the run {self.name} to end. Interrupt to stop waiting.\n")
                announced = True
            time.sleep(0.05)
        loaded = self._follower.history()
        if state == "paused":
            raise TpunbError(f"{self.name} won't end, as it is paused. {loaded.paused}\n{WHILE_PAUSED}")
        if (end := loaded.end) is None:
            raise self._follower.out_of_reach()
        self._follower.catch_up()  # the follower's own thread may still be collecting a job's result
        if end["state"] == "failed":
            kind = getattr(errors, end["error"], TpunbError)
            raise (kind if issubclass(kind, TpunbError) else TpunbError)(end["message"])
        return self

    def stop(self, wait: bool = True) -> Run:
        """Ends the run's `tpunb.steps` loop at the same step on all hosts. The code after the loop still runs.

        A script without such a loop gets a SIGINT between two steps, and its variables are kept.

        Args:
            wait: Whether to return only once the run has ended.

        Returns:
            The run itself.

        Raises:
            TpunbError: The run has no recorded end, and this notebook is not connected to it.

        Example:
            run.stop()
        """
        self._follower.stop()
        return self.wait() if wait else self

    def pause(self) -> Run:
        """Holds all hosts at one place between two steps. Cells and views then see the variables of the paused code.

        Returns:
            The run itself, once it is paused.

        Raises:
            TpunbError: The run has ended, or is a Ray Train job.

        Example:
            run.pause()
            tpu.sharding("state")
        """
        follower, start, has_told = self._follower, time.monotonic(), False
        try:
            while places := follower.ask_to_pause():
                has_told |= self._notices.of_delay()
                if time.monotonic() - start > 3 and not has_told:
                    frontend.write("stderr", f"Waiting for {self.name} to reach the end of a step.\n{places}\n")
                    has_told = True
                time.sleep(0.05)
        except KeyboardInterrupt:
            follower.resume(in_background=False)
            raise Interrupted(f"Stopped waiting. {self.name} goes on.") from None
        follower.going_session("paused")
        frontend.write("stdout", f"{follower.history().paused}\n{WHILE_PAUSED}\n")
        return self

    def resume(self) -> Run:
        """Lets a paused run go on. One that was started in the foreground is shown and waited for again.

        Returns:
            The run itself.

        Raises:
            TpunbError: The run is not paused.
            RemoteError: The run was in the foreground, and then raised an exception.

        Example:
            run.resume()
        """
        follower = self._follower
        session = follower.going_session("resumed")
        paused = session.remote.call(FindPaused())
        if paused is None or paused.id != follower.id:
            raise TpunbError(f"{self.name} is not paused. %tpu_pause pauses it.")
        session.settle()
        follower.resume(paused.is_background)
        if paused.is_background:
            frontend.write("stdout", f"Resumed {self.name} in the background.\n")
        else:
            board, output = LiveDashboard(follower, with_output=False), session.output(None)
            session.raise_if_failed(attending.show_until_end(session.remote, follower.id, board, output, paused.cursor))
        return self

    def watch(self, wait: bool = True) -> None:
        """Shows the run's dashboard, live until the run ends. Interrupting stops only the watching.

        Args:
            wait: Whether to return only once the run has ended or paused. With False, the dashboard stays live in a
                notebook while you run other cells. Elsewhere it is shown once.

        Example:
            tpunb.runs()["baseline"].watch()
        """
        board = LiveDashboard(self._follower, with_output=True)
        if not wait:
            return board.leave_running()
        try:
            while self.state == "running":
                board.draw()
                time.sleep(0.1)
        except KeyboardInterrupt:
            raise Interrupted(f"Stopped watching. {self.name} goes on; %tpu_stop ends it.") from None
        finally:
            board.leave_running()

    def dashboard(self, with_output: bool = True) -> Dashboard:
        """Makes the run's dashboard as it stands now.

        Args:
            with_output: Whether to include the last lines that the hosts printed, and the error if the run failed.

        Returns:
            A view that shows itself as the last expression of a cell.

        Example:
            run.dashboard()
        """
        follower = self._current()
        return Dashboard(follower.snapshot(), follower, with_output)

    def __repr__(self) -> str:
        state, loaded = self.state, self._follower.history()
        return f"<tpunb.Run {self.name}: {state_title(state, bool(loaded.dead_threads), bool(loaded.damaged_lines))}>"
