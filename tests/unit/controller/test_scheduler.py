"""The order of requests, and what happens between the steps of a run."""

import time

from tests.unit.controller.conftest import request
from tpunb.controller.fleet.rank_handle import Loss
from tpunb.guard.votes import Boundary, Step, Verdict
from tpunb.model.errors import HostLostError
from tpunb.output.records import Notice

STEP = Step(None, (), "a step", 0, 0)


def test_a_request_starts_only_when_the_one_before_has_ended_everywhere(play):
    async def scene(connection, hosts):
        first, *_ = [
            connection.submit(request(name, ranks=ranks)) for name, ranks in (("a", None), ("b", (1,)), ("c", None))
        ]
        hosts.finish("a", ranks=[1])
        assert (hosts.started(0), hosts.started(1), first.outcome) == (["a"], ["a"], None)
        hosts.finish("a", ranks=[0])
        hosts.finish("b", ranks=[1])
        assert (hosts.started(0), hosts.started(1), set(first.outcome.replies)) == (["a", "c"], ["a", "b", "c"], {0, 1})

    play(scene)


def test_requests_run_between_the_steps_of_a_background_run_and_a_cancelled_one_is_not_waited_for(play):
    async def scene(connection, hosts):
        scheduler = connection.scheduler
        run = scheduler.submit(request("run", background=True))
        scheduler.interrupt(scheduler.submit(request("cancelled")), force=False)
        assert hosts.vote("run", STEP).boundary == Boundary()
        scheduler.submit(request("cell", ranks=(1,)))
        scheduler.end_loop(run)
        assert hosts.started(1) == ["run"]
        assert hosts.vote("run", STEP).boundary == Boundary(serving=(1,)) and hosts.started(1) == ["run", "cell"]
        hosts.finish("cell", ranks=[1])
        assert hosts.vote("run", STEP).boundary == Boundary(end=True)

    play(scene)


def test_a_request_waits_for_the_end_of_a_foreground_run(play):
    async def scene(connection, hosts):
        connection.submit(request("run")), connection.submit(request("cell"))
        assert hosts.vote("run", STEP).boundary == Boundary() and hosts.started() == ["run"]

    play(scene)


def test_a_lost_host_stops_the_others_and_fails_all_work(play):
    async def scene(connection, hosts):
        running, queued = connection.submit(request("a")), connection.submit(request("b"))
        connection.health.lose(connection.fleet.ranks[1], Loss("it fell over", "last words"))
        assert hosts.vote("a", STEP).verdict is Verdict.STOP
        error = await connection.health.error()
        assert isinstance(error, HostLostError) and error.hosts == (1,) and "last words" in str(error)
        assert running.outcome.error is queued.outcome.error is error

    play(scene)


def test_the_watchdog_names_the_host_that_the_others_wait_for(play):
    async def scene(connection, hosts):
        journal = connection.submit(request("a"))
        hosts.finish("a", ranks=[0])
        connection.fleet.ranks[1].agent = None
        for later in (0, 9):
            connection.scheduler.tick(time.monotonic() + later)
            assert not (await journal.read(0, 0)).events
        connection.scheduler.tick(time.monotonic() + 11)
        ((_, notice),) = (await journal.read(0, 30)).events
        assert isinstance(notice, Notice) and "Waiting for host 1" in notice.text and "host 0: finished" in notice.text

    play(scene)


def test_an_old_worker_that_dies_just_as_a_restart_begins_does_not_break_it(play):
    async def scene(connection, hosts):
        await connection.start("restart", None)
        connection.health.lose(connection.fleet.ranks[1], Loss("its peer has gone", ""))
        assert not connection.health.broken
        await connection.interrupt_start("restart")

    play(scene)
