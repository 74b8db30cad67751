"""Listing and opening stored runs, beside `json.loads` of the same lines. It needs no cluster."""

import json
import os
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.timing import interleaved, report
from tpunb.client.runs import catalog, store
from tpunb.run_log.entries import FORMAT, VERSION, encode_entry

RANKS, METRICS = 4, ("loss", "accuracy", "grad_norm")


def header(name):
    fields = {"format": FORMAT, "version": VERSION, "id": name, "name": name, "time": 1.7e9, "slice": "v6e-16"}
    rates = {"peak_flops": 1e15, "tokens_per_step": None, "flops_per_step": None}
    return encode_entry(fields | {"simulated": False, "ranks": RANKS} | rates)


def batch(first, count):
    """What all ranks write for these steps."""
    random, steps = np.random.default_rng(first), list(range(first, first + count))
    times = [round(1.7e9 + step * 0.0251, 4) for step in steps]
    values = {name: random.random(count).tolist() for name in METRICS}
    seconds = (0.025 + random.random(count) / 1000).round(6).tolist()
    timings = {"seconds": seconds, "waiting": [0.000123] * count, "compiling": [0.0] * count}
    entries = [{"type": "metrics", "step": steps, "time": times, "values": values}]
    entries.append({"type": "steps", "step": steps, **timings, "time": times})
    return b"".join(encode_entry(entry | {"host": rank, "rank": rank}) for rank in range(RANKS) for entry in entries)


def log(steps, per_line):
    return b"".join(batch(first, per_line) for first in range(0, steps, per_line))


def parse(paths):
    for path in paths:
        with path.open("rb") as file:
            for line in file:
                json.loads(line)


def listing(folder, count):
    end = encode_entry({"type": "end", "time": 1.8e9, "state": "finished"})
    for number in range(count):
        path = folder / f"r{number}.jsonl"
        if number < 4:
            path.write_bytes(header("run") + log(1800 * (number + 1), 10) + end)
        else:  # links, so that thousands of runs need no more disk than four
            path.hardlink_to(folder / f"r{number % 4}.jsonl")
    paths = list(folder.iterdir())

    def first_time(show):
        store._summary.cache_clear()
        show(catalog.compare([]))

    contestants = {
        "tpunb": lambda: first_time(lambda view: view.bundle()),
        "the second time": lambda: catalog.compare([]).bundle(),
        "with all rows for a page": lambda: first_time(lambda view: view.content().answer("open", {})),
    }
    if count <= 200:
        contestants["json.loads"] = lambda: parse(paths)
    size = sum(path.stat().st_size for path in paths)
    report(f"%tpu_runs over {count:,} runs, {size / 1e6:,.0f} MB", interleaved(contestants, rounds=1))


def long_run(folder, steps=1_000_000):
    (path := folder / "long.jsonl").write_bytes(header("long") + log(steps, 250))
    contestants = {"tpunb": lambda: catalog.find("long").dashboard().bundle(), "json.loads": lambda: parse([path])}
    report(f"Opening {steps:,} steps, {path.stat().st_size / 1e6:,.0f} MB", interleaved(contestants, rounds=1))

    run, sizes = catalog.find("long"), []
    run._state_of = lambda history: "running"
    feed = run.dashboard().content()
    for part in feed.answer("open", {})["parts"]:
        for chart in part.get("charts", ()):
            feed.answer("points", {"id": chart["curves"][0]["id"], "from": 0})
    firsts = iter(range(steps, 2 * steps, 20))

    def update():
        with path.open("ab") as file:
            file.write(batch(next(firsts), 20))
        buffers = []
        text = json.dumps(feed.news(), default=lambda array: buffers.append(array.nbytes))
        sizes.append(len(text) + sum(buffers))

    seconds = interleaved({"tpunb": update, "a static frame": lambda: run.dashboard().bundle()}, rounds=9)
    report(f"One update of 20 steps, which sends {sizes[-1]:,} bytes", seconds)


def main():
    for measure, *arguments in [(listing, 200), (listing, 2000), (long_run,)]:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["TPUNB_RUNS"] = folder
            measure(Path(folder), *arguments)


if __name__ == "__main__":
    main()
