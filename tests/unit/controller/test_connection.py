"""The lease, the idle limit, and what a controller keeps of runs."""

import asyncio
import time

import pytest

from tests.unit.controller.conftest import FakePeer, request
from tpunb.controller.connection import ORPHAN_SECONDS
from tpunb.controller.fleet.rank_handle import Loss
from tpunb.controller.lease import Lease
from tpunb.controller.runs.manager import KEPT_RUNS
from tpunb.model.errors import ConnectError, LeaseLostError
from tpunb.model.options import ConnectOptions
from tpunb.output.records import Text
from tpunb.process import log
from tpunb.protocol.requests import Replay
from tpunb.protocol.runs import RUN_ENTRIES, RunEntry, StartRun


def test_the_lease_is_free_when_its_sockets_are_gone_and_a_replaced_session_never_returns():
    lease, first, second = Lease(), FakePeer(), FakePeer()
    lease.take(first, "one", "the first notebook", takeover=False)
    with pytest.raises(ConnectError, match="in use by another notebook .the first notebook"):
        lease.take(second, "two", "the second notebook", takeover=False)
    first.on_close()
    assert not lease.is_held
    lease.take(first, "one", "the first notebook", takeover=False)  # after a dropped network
    lease.take(second, "two", "the second notebook", takeover=True)
    first.on_close()
    assert lease.is_held and lease.check(second) == "two"
    for attempt in (lambda: lease.check(first), lambda: lease.take(first, "one", "", takeover=True)):
        with pytest.raises(LeaseLostError, match="the second notebook"):
            attempt()


async def start_run(connection, name, retries=0, **options):
    connection.runs.start(StartRun(request(name, **options), {"id": name, "name": name, "ranks": 2}, retries))
    await asyncio.sleep(0)
    return connection.runs[name]


def test_a_run_that_waits_for_a_new_slice_is_not_idle(play):
    async def scene(connection, hosts):
        connection.fleet.options, waiting = ConnectOptions(name="kept", idle=600), asyncio.Event()

        async def wait_for_a_slice(progress, seconds):
            waiting.set()
            await asyncio.Event().wait()

        connection.fleet.start = wait_for_a_slice
        run = await start_run(connection, "run", retries=1)
        connection.health.lose(connection.fleet.ranks[0], Loss("it was preempted", ""))
        await waiting.wait()
        later = time.monotonic() + 1500
        assert run.is_recovering and not connection.scheduler.running and not connection.is_idle(later)
        run.stop()
        await run.journal.read(0, 30)
        assert not connection.is_idle(later + 599) and connection.is_idle(later + 601)

    play(scene)


def test_a_run_that_is_left_paused_is_idle(play):
    async def scene(connection, hosts):
        connection.fleet.options = ConnectOptions(name="kept", idle=600)
        await start_run(connection, "run")
        later = time.monotonic() + 1500
        assert not connection.is_idle(later)
        (task,) = connection.scheduler.running
        task.paused_cursor = task.journal.end
        assert not connection.is_idle(later + 599) and connection.is_idle(later + 601)

    play(scene)


def test_a_connection_without_a_name_ends_soon_after_its_notebook_even_if_it_is_busy(play):
    async def scene(connection, hosts):
        await start_run(connection, "run")
        assert not connection.is_idle(time.monotonic() + 1)
        assert connection.is_idle(time.monotonic() + ORPHAN_SECONDS + 1)

    play(scene)


def test_an_error_in_the_regular_work_is_logged_and_the_slice_is_still_released(play):
    async def scene(connection, hosts):
        ended = asyncio.Event()

        async def end():
            ended.set()

        connection.end, connection.scheduler.tick = end, lambda now: {}["a slip in the scheduler"]
        connection.tick(time.monotonic() + 10_000, slept=10_000)
        await asyncio.wait_for(ended.wait(), 30)
        assert "a slip in the scheduler" in log.recent()

    play(scene)


def test_fresh_workers_get_the_replayed_requests_since_the_last_that_starts_over(play):
    async def scene(connection, hosts):
        whole, more = Replay.INSTEAD_OF_EARLIER, Replay.AFTER_EARLIER
        for name, replay in (("a", whole), ("b", more), ("c", whole), ("d", Replay.NEVER), ("e", more)):
            connection.submit(request(name, replay=replay))
            hosts.finish(name)

        async def start(progress, seconds, info=connection.fleet.info):
            connection.fleet.info = info
            return info

        connection.fleet.start = start
        await connection.start("restart", None)
        assert (await connection.journals["restart"].read(0, 30)).outcome.error is None
        hosts.finish("c")
        assert hosts.started() == [*"abcde", *"ce"]

    play(scene)


def test_only_the_latest_runs_and_those_that_nobody_has_copied_are_kept(play):
    async def scene(connection, hosts):
        for name in map(str, range(40)):
            run = await start_run(connection, name, background=True)
            hosts.finish(name, records=[Text("stdout", ("printed",))])
            page = await run.journal.read(0, 30)
            assert page.outcome and not page.events  # a background run's output is only in its log
            assert name == "3" or b"printed" in run.log.read(0).data
        assert [header["id"] for header in connection.runs.headers] == ["3", *map(str, range(39 - KEPT_RUNS, 40))]

    play(scene)


def test_a_long_log_is_read_back_whole_and_without_entries_of_another_attempt(play):
    async def scene(connection, hosts):
        run, lines = await start_run(connection, "run"), [b"%09d\n" % n * 1000 for n in range(700)]
        for line in lines:
            connection.topics.publish(RUN_ENTRIES, RunEntry("run", line))
            connection.topics.publish(RUN_ENTRIES, RunEntry("an abandoned attempt", b"stray\n"))
        copy = b""
        while (part := run.log.read(len(copy))).data:
            copy += part.data
        assert copy == b"".join(lines) and not part.has_more and not part.is_last
        connection.runs.tick(time.monotonic())
        assert [event.record for _, event in (await connection.topics.read(0, 0)).events] == ["run"]

    play(scene)
