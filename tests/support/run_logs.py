"""Logs of runs, written by hand."""

from tpunb.run_log.entries import encode_entry

START = 1000.0
END = {"type": "end", "time": START + 9, "state": "finished"}


def header(name="run", ranks=1, **more):
    fields = {"format": "tpunb-run", "version": 1, "id": name, "name": name, "time": START, "slice": "v6e-16"}
    rates = {"peak_flops": 1e15, "tokens_per_step": None, "flops_per_step": None}
    return fields | {"simulated": False, "ranks": ranks} | rates | more


def metrics(steps, rank=0, **values):
    """Each step takes a second."""
    times = [START + step + 1 for step in steps]
    return {"type": "metrics", "step": list(steps), "time": times, "values": values, "host": rank, "rank": rank}


def timings(steps, seconds=0.5, rank=0, **more):
    zeros = [0] * len(steps)
    columns = {"step": list(steps), "seconds": [seconds] * len(steps), "waiting": zeros, "compiling": zeros}
    return {"type": "steps", **columns, **more, "host": rank, "rank": rank}


def loop(start, stop, **more):
    return {"type": "loop", "start": start, "stop": stop, **more, "host": 0, "rank": 0}


def retry():
    return {"type": "attempt", "number": 1, "time": START, "cause": "Lost host 0."}


def encode(entries):
    return b"".join(map(encode_entry, entries))
