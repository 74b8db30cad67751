"""200 seeded interrupts, over every loop shape: `python -m benchmarks.stress_interrupts [TYPE] [COUNT]`."""

import itertools
import statistics
import sys
import time

import tpunb
from tests.support.interrupt_trials import SETUP, SHAPES, trial


def main(kind="v6e-16", count="200"):
    seconds = {shape: [] for shape in SHAPES}
    with tpunb.connect(simulate=kind) as tpu:
        tpu.run(SETUP)
        for seed, shape in zip(range(int(count)), itertools.cycle(SHAPES)):
            start = time.monotonic()
            try:
                trial(tpu, shape, seed)
            except AssertionError as error:
                sys.exit(f"Seed {seed}, {shape}: {error}")
            seconds[shape].append(time.monotonic() - start)
    for shape, times in seconds.items():
        print(f"{shape:18} {len(times):3} interrupts, no weights lost; {statistics.median(times):.1f} s a trial")


if __name__ == "__main__":
    main(*sys.argv[1:])
