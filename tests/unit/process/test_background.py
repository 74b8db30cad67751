"""No thread, task or callback dies unseen."""

import asyncio
import logging

from tests.support.processes import wait_until
from tpunb.process import log
from tpunb.process.background import spawn, start_event_loop, start_thread


def fail(text):
    raise ValueError(text)


def test_errors_in_threads_tasks_and_callbacks_reach_the_log():
    async def task():
        fail("in a task")

    async def main():
        asyncio.get_running_loop().call_soon(fail, "in a callback")
        await asyncio.wait([spawn(task())])

    start_thread("test", fail, "in a thread")
    start_event_loop("test", main())
    wait_until(lambda: all(f"ValueError: in a {place}" in log.recent() for place in ("thread", "task", "callback")))


def test_the_log_is_bounded_and_stays_out_of_the_users_logging():
    heard, handler = [], logging.Handler()
    handler.emit = heard.append
    logging.getLogger().addHandler(handler)
    for number in range(log.KEPT_RECORDS + 5):
        log.logger.warning("line %d", number)
    logging.getLogger().removeHandler(handler)
    assert not heard and [line.split()[-1] for line in log.recent().splitlines()[:2]] == ["5", "6"]
