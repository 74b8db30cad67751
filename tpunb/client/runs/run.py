"""A run, live or stored."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tpunb.client.display import frontend
from tpunb.model import errors
from tpunb.model.errors import Interrupted, TpunbError, needs_extra
from tpunb.run_log import history
from tpunb.run_log.entries import encode_entry
from tpunb.views.controls import widget_bundle, widgets_wanted
from tpunb.views.runs.dashboard import CurveCache, Dashboard, state_title
from tpunb.views.runs.stop_button import StopButton

if TYPE_CHECKING:
    from tpunb.client.session.session import Session

REDRAW_SECONDS = 0.5


class Run:
    """Its file is a copy of the log that the controller keeps, brought up to date while there is a connection."""

    def __init__(self, path: Path, header: dict[str, Any], session: Session | None = None) -> None:
        self.name: str = header["name"]
        self.path = path
        self._id, self._session = header["id"], session
        self._header_bytes = len(encode_entry(header))
        self._history, self._read_to = history.History(header), 0
        self._curves = CurveCache()
        self._lock = threading.RLock()
        self._get_result: Callable[[], Any] | None = None
        self._on_end: Callable[[], None] | None = None
        self._cut_off: str | None = None

    def _copy(self) -> None:
        with self._lock:
            while session := self._session:
                try:
                    size = self.path.stat().st_size - self._header_bytes
                    data, is_last = session.remote.call("run_log", self._id, size)
                    with self.path.open("ab") as file:
                        file.write(data)
                except (TpunbError, OSError) as error:
                    self._session, self._cut_off = None, str(error)
                    return
                if is_last:
                    self._session = None
                    with contextlib.suppress(TpunbError):
                        session.refresh()  # a retry has started new processes
                        if self._on_end:
                            self._on_end()
                if len(data) < 2**20:
                    return

    def _keep_copying(self) -> None:
        def copy() -> None:
            while self._session:
                time.sleep(REDRAW_SECONDS)
                self._copy()

        threading.Thread(target=copy, name="tpunb-run", daemon=True).start()

    def _abandon(self) -> None:
        """Records that the connection was released under it."""
        self._copy()
        with self._lock:
            if self._session:
                self._session = None
                with self.path.open("ab") as file:
                    file.write(encode_entry({"type": "end", "time": time.time(), "state": "stopped"}))

    def _load(self) -> history.History:
        with self._lock:
            self._copy()
            with self.path.open("rb") as file:
                file.seek(self._read_to)
                for line in file:
                    if line.endswith(b"\n"):
                        self._read_to += len(line)
                        for entry in history.entries([line]):
                            self._history.add(entry)
            return self._history

    @property
    def state(self) -> str:
        """One of running, finished, stopped, interrupted and failed; or unfinished, if no end was stored."""
        end = self._load().end
        return end["state"] if end else "running" if self._session else "unfinished"

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """A dict for each report on each rank, by step: the reported keys, `step`, `host`, `rank` and `time`."""
        self._copy()
        with self.path.open("rb") as file:
            return history.rows(history.entries(file))

    @property
    def result(self) -> Any:
        """Ray's `Result` for a submitted job; otherwise what the function returned on host 0."""
        self.wait()
        if self._get_result is None:
            raise TpunbError(f"{self.name} has no result here. Only the Run from tpu.train or tpunb.submit has one.")
        return self._get_result()

    def to_pandas(self) -> Any:
        with needs_extra("train", "Run.to_pandas"):
            import pandas
        return pandas.DataFrame(self.metrics)

    def wait(self, timeout: float | None = None) -> Run:
        """Returns once it has ended, and raises its error if it failed."""
        start, announced = time.monotonic(), False
        while self.state == "running":
            if timeout is not None and time.monotonic() - start > timeout:
                raise TimeoutError(f"{self.name} is still running after {timeout:g} s. run.stop() ends it.")
            if time.monotonic() - start > 5 and not announced:
                frontend.write("stderr", f"Waiting for the run {self.name} to end. Interrupt to stop waiting.\n")
                announced = True
            time.sleep(0.05)
        end = self._history.end or {}
        if self._cut_off and not end:
            raise TpunbError(f"Lost track of {self.name} before it ended. {self._cut_off}")
        if end.get("state") == "failed":
            kind = getattr(errors, end["error"], TpunbError)
            raise (kind if issubclass(kind, TpunbError) else TpunbError)(end["message"])
        return self

    def stop(self, wait: bool = True) -> Run:
        """Ends its `steps()` loop at the same boundary on all hosts. The code after the loop still runs."""
        if session := self._session:
            session.remote.call("stop_run", self._id)
        return self.wait() if wait else self

    def watch(self) -> None:
        """Shows its live dashboard until it ends. Interrupting stops the watching, not the run."""
        board = LiveDashboard(self, with_output=True)
        try:
            while self.state == "running":
                board.draw()
                time.sleep(0.1)
        except KeyboardInterrupt:
            raise Interrupted(f"Stopped watching. {self.name} goes on; %tpu_stop ends it.") from None
        finally:
            board.draw(final=True)

    def dashboard(self, with_output: bool = True) -> Dashboard:
        return Dashboard(self._load(), self.state, self._curves, with_output)

    def __repr__(self) -> str:
        return f"<tpunb.Run {self.name}: {state_title(self._load(), self.state)}>"


class LiveDashboard:
    def __init__(self, run: Run, with_output: bool) -> None:
        self._run, self._with_output = run, with_output
        self._slots = (frontend.Slot(), frontend.Slot()) if frontend.can_redraw() else None
        self._button: StopButton | None = None
        self._due = 0.0 if self._slots else time.monotonic() + REDRAW_SECONDS

    def draw(self, final: bool = False) -> None:
        start = time.monotonic()
        run = self._run
        if self._button and not final and self._button.take_click():
            run.stop(wait=False)
        if not final and start < self._due:
            return
        if not self._slots:  # a terminal gets only the last frame
            run._copy()
            if final:
                frontend.write("stderr", run.dashboard(self._with_output).text() + "\n")
        else:
            self._slots[0].draw(run.dashboard(self._with_output).bundle())
            if final and self._button:
                self._slots[1].draw(frontend.BLANK)
                self._button.close()
            elif not final and not self._due and widgets_wanted():
                self._button = StopButton()
                self._slots[1].draw(widget_bundle(self._button.widget))
        self._due = time.monotonic() + max(REDRAW_SECONDS, min(3, 5 * (time.monotonic() - start)))
