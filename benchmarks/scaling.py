"""What a cell, merged output and a vote cost from 4 to 2,048 hosts.

The controller and the notebook's side are the product's own. The hosts are sockets in one process, which answer at once.
"""

import contextlib
import io
import multiprocessing
import resource
import threading
import time
import types

import psutil

from benchmarks.timing import interleaved
from tpunb.client.session.remote import Remote
from tpunb.client.session.session import Session
from tpunb.client.slice import Slice
from tpunb.controller.actor import Controller
from tpunb.controller.fleet.rank_handle import RankHandle
from tpunb.guard.votes import Offer
from tpunb.model.generations import parse_type
from tpunb.model.hosts import Host, SliceInfo
from tpunb.output.records import Text
from tpunb.protocol.requests import Reply
from tpunb.transport.link import Link

VOTES = 10
WORK = {"pass": "an empty cell", "print": "12 lines a host", "vote": "a vote"}


def control(info, pipe):
    controller = Controller("127.0.0.1")
    fleet = controller._fleet
    fleet.members = [RankHandle(rank, rank, ticket=str(rank), rank=rank) for rank in range(len(info.hosts))]
    fleet.by_ticket, fleet.info = {member.ticket: member for member in fleet.members}, info
    pipe.send(controller.contact())
    threading.Event().wait()


def answer(count, address, secret, pipe):
    def dial(*greeting):
        (link := Link.dial(address, secret)).send((None, *greeting))
        return link

    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    agents = [dial("agent", (str(rank), "127.0.0.1")) for rank in range(count)]
    voters = [dial("voter", (rank,)) for rank in range(count)]
    offer, beaten = tuple(Offer("launch", None, bytes(16), (("<cell 1>", 1),), "step")), time.monotonic()
    pipe.send("ready")
    while True:
        request = [agent.receive() for agent in agents][0][2][0]
        for _ in range(VOTES * (request.args["code"] == "vote")):
            for voter in voters:
                voter.send((None, "offer", (request.id, offer)))
            assert all(voter.receive()[0] == "go" for voter in voters)
        for rank, agent in enumerate(agents):
            records = []
            if request.args["code"] == "print":
                records = [Text("stdout", tuple(f"line {n}" + f" of {rank}" * (n % 6 == 3) for n in range(12)))]
            agent.send((None, "done", (request.id, records, Reply())))
        if time.monotonic() - beaten > 1:
            beaten = time.monotonic()
            for agent in agents:
                agent.send((None, "beat", (0.0,)))


@contextlib.contextmanager
def light_slice(count):
    hosts = tuple(Host(rank, rank, rank, "", "127.0.0.1", 0, 0) for rank in range(count))
    info = SliceInfo("light", parse_type("v6e-16"), True, "", hosts, ())
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    with contextlib.ExitStack() as stack:

        def start(target, *args):
            (process := context.Process(target=target, args=(*args, theirs))).start()
            stack.callback(process.kill)
            return ours.recv()

        address, secret, pid = start(control, info)
        start(answer, count, address, secret)
        session = Session(Remote(types.SimpleNamespace(), address, secret, None, False), None, pid)
        session.info = info
        yield Slice(session), psutil.Process(pid)


def measure(tpu, controller, code):
    """Seconds a run, and how many of them the controller and the notebook computed."""
    repeat = max(3, 4000 // len(tpu.info.hosts))
    before = sum(controller.cpu_times()[:2]), time.process_time()
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        seconds = interleaved({code: lambda: tpu.run(code)}, rounds=4, repeat=repeat)[code]
    after = sum(controller.cpu_times()[:2]), time.process_time()
    assert code != "print" or printed.getvalue().count("\n") == 5 * repeat * (10 + 2 * len(tpu.info.hosts))
    return [seconds, *((end - start) / (5 * repeat) for start, end in zip(before, after))]


def main():
    print("\nLight hosts: a round trip, and microseconds a host (all; the controller's CPU; the notebook's)")
    for count in (4, 16, 64, 256, 2048):
        with light_slice(count) as (tpu, controller):
            found = {code: measure(tpu, controller, code) for code in WORK}
        found["vote"] = [(votes - cell) / VOTES for votes, cell in zip(found["vote"], found["pass"])]
        for code, times in found.items():
            each = "".join(f"{seconds / count * 1e6:7.1f}" for seconds in times)
            print(f"  {count:5} hosts, {WORK[code]:16} {times[0] * 1e3:8.2f} ms {each}", flush=True)


if __name__ == "__main__":
    main()
