"""What a cell, merged output and a vote cost from 4 to 2,048 hosts.

The controller and the notebook's side are the product's own. The hosts are sockets in one process, which answer at once.
"""

import contextlib
import io
import multiprocessing
import resource
import threading
import time

import psutil

from benchmarks.timing import interleaved
from tpunb.client.session.remote import Remote
from tpunb.client.session.session import Session
from tpunb.client.slice import Slice
from tpunb.controller.actor import Controller
from tpunb.controller.fleet.rank_handle import RankHandle
from tpunb.guard.channel import Ballot
from tpunb.guard.votes import Launch, Verdict
from tpunb.model.generations import parse_type
from tpunb.model.hosts import Host, SliceInfo
from tpunb.output.records import Text
from tpunb.protocol.gateway import GetContact
from tpunb.protocol.hosts import AgentHello, Heartbeat, RequestDone, RunRequest, VoterHello
from tpunb.protocol.requests import Reply
from tpunb.transport.identity import Identity
from tpunb.transport.link import Link

VOTES = 10
WORK = {"pass": "an empty cell", "print": "12 lines per host", "vote": "a vote"}


def control(info, pipe):
    controller = Controller("127.0.0.1", Identity.create())
    fleet = controller.connection.fleet
    fleet.ranks = [RankHandle(rank, rank, ticket=str(rank), rank=rank) for rank in range(len(info.hosts))]
    fleet.by_ticket, fleet.info = {handle.ticket: handle for handle in fleet.ranks}, info
    pipe.send(controller.get_contact(GetContact()))
    threading.Event().wait()


def answer(count, contact, pipe):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    # All handshakes come first. They take a while, and a host that has said hello must send heartbeats.
    voters = [Link.dial(contact.address, contact.identity) for _ in range(count)]
    agents = [Link.dial(contact.address, contact.identity) for _ in range(count)]
    for rank, (voter, agent) in enumerate(zip(voters, agents)):
        voter.send(VoterHello(rank))
        agent.send(AgentHello(str(rank), ("127.0.0.1", 0)))
    launch, sequence, beaten = Launch(None, (("<cell 1>", 1),), "step", 2**63), 0, time.monotonic()
    pipe.send("ready")
    while True:
        message = [agent.receive() for agent in agents][0]
        if not isinstance(message, RunRequest):
            continue
        request = message.request
        for _ in range(VOTES if request.source == "vote" else 0):
            sequence += 1
            for voter in voters:
                voter.send(Ballot(request.id, sequence, launch))
            assert all(voter.receive().verdict is Verdict.GO for voter in voters)
        for rank, agent in enumerate(agents):
            records = []
            if request.source == "print":
                records = [
                    Text("stdout", tuple(f"line {n} of {rank}" if n % 6 == 3 else f"line {n}" for n in range(12)))
                ]
            agent.send(RequestDone(request.id, records, Reply()))
        if time.monotonic() - beaten > 1:
            beaten = time.monotonic()
            for agent in agents:
                agent.send(Heartbeat(0.0))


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

        contact = start(control, info)
        start(answer, count, contact)
        remote = Remote(lambda address: Link.dial(address, contact.identity), contact.address)
        session = Session(remote, contact.pid, None, close_gateway=lambda: None)
        stack.callback(session.close, release=False)
        session.refresh()
        yield Slice(session), psutil.Process(contact.pid)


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
    print("\nLight hosts: a round trip, and microseconds per host (all; the controller's CPU; the notebook's)")
    for count in (4, 16, 64, 256, 2048):
        with light_slice(count) as (tpu, controller):
            found = {code: measure(tpu, controller, code) for code in WORK}
        found["vote"] = [(votes - cell) / VOTES for votes, cell in zip(found["vote"], found["pass"])]
        for code, times in found.items():
            each = "".join(f"{seconds / count * 1e6:7.1f}" for seconds in times)
            print(f"  {count:5} hosts, {WORK[code]:18} {times[0] * 1e3:8.2f} ms {each}", flush=True)


if __name__ == "__main__":
    main()
