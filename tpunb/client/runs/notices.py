"""What a cell's output says about a run, each thing once. Nothing here calls the cluster."""

from __future__ import annotations

from tpunb.client.display import frontend
from tpunb.client.runs.follower import Follower
from tpunb.protocol.outcomes import WHILE_PAUSED
from tpunb.run_log.entries import DELAY


class Notices:
    def __init__(self, follower: Follower) -> None:
        self._follower = follower
        self._has_warned_of_disk = False
        self._pause: str | None = None
        self._delay: str | None = None

    def of_disk(self) -> None:
        file = self._follower.file
        if file.disk_error and not self._has_warned_of_disk:
            frontend.write(
                "stderr",
                f"Warning: can't write to {file.path}: {file.disk_error}. The rest of the run {self._follower.name} "
                "is only in this kernel's memory. Make room, and then read the run's .state or .metrics to have it "
                "saved.\n",
            )
        self._has_warned_of_disk = file.disk_error is not None

    def of_delay(self) -> bool:
        """Says why a pause or a stop takes a while. Returns whether that is known."""
        earlier, self._delay = self._delay, self._follower.history().warnings.get(DELAY)
        if self._delay and self._delay is not earlier:
            frontend.write("stderr", f"{self._delay}\n")
        return bool(self._delay)

    def of_trouble(self) -> None:
        """For a run that no cell waits for."""
        follower, name = self._follower, self._follower.name
        self.of_disk()
        if follower.session:
            earlier, self._pause = self._pause, follower.history().paused
            if self._pause and self._pause is not earlier and not follower.is_pause_asked:
                frontend.write("stderr", f"The run {name} has paused by itself. {self._pause}\n{WHILE_PAUSED}\n")
            return
        follower.is_unattended = False
        if not follower.file.path.exists():
            return
        if follower.state() == "failed":
            frontend.write("stderr", f"The run {name} has failed. %tpu_watch {name} shows why.\n")
        elif follower.history().dead_threads:
            frontend.write("stderr", f"A thread died in the run {name}. %tpu_watch {name} shows why.\n")
