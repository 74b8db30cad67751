"""Runs 2,000 seeded sequences of cells, runs, edits, undos and crashes, and compares each value with a model's."""

import contextlib
import sys
import tempfile

import tpunb
from tests.support.weights.machine import try_sequences


def main(count=2000, first_seed=0, crash_odds=6):
    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.chdir(directory),
        tpunb.connect(simulate="v4-16") as tpu,
    ):
        counts = try_sequences(tpu, count, first_seed, crash_odds)
    for what, times in sorted(counts.items()):
        print(f"{times:6,}  {what}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
