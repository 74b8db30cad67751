"""tpunb's own log. Each process keeps its latest lines in memory, and `%tpu_logs --internal` collects them."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable

KEPT_RECORDS = 2000
_RECORD_CHARS = 8000
_FORMAT = logging.Formatter("%(asctime)s %(levelname)s [%(process)d %(module)s] %(message)s")
_records: deque[str] = deque(maxlen=KEPT_RECORDS)

logger = logging.getLogger("tpunb")


class _Handler(logging.Handler):
    def __init__(self, write: Callable[[str], None]) -> None:
        super().__init__()
        self._write = write

    def emit(self, record: logging.LogRecord) -> None:
        self._write(_FORMAT.format(record)[:_RECORD_CHARS])


def keep(record: str) -> None:
    """Adds a finished record to this process's log. It may have come from a child process."""
    _records.append(record)


def send_to(write: Callable[[str], None]) -> None:
    """Hands this process's records to `write`, so that a parent process has them even after a crash."""
    logger.handlers = [_Handler(write)]


def recent() -> str:
    """This process's log as text, oldest first."""
    return "".join(f"{record}\n" for record in tuple(_records))


logger.setLevel(logging.INFO)
logger.propagate = False  # or users who have set up logging would find these lines in their cells
send_to(keep)
