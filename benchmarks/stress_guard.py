"""Runs 10,000 seeded programs, half of them with a mistake on some hosts, and compares them with NumPy."""

import sys

import tpunb
from tests.support.guard_trials import run_trials
from tests.support.slices import PRELUDE


def main(count=10_000, first=0):
    with tpunb.connect(simulate="v6e-16") as tpu:
        tpu.run(PRELUDE)
        tally = run_trials(tpu, range(first, first + count))
    for outcome, cases in sorted(tally.items()):
        print(f"{cases:6,}  {outcome}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
