"""Kills a worker at 200 seeded moments, and checks each state that comes back from the hosts' memory."""

import contextlib
import io
import os
import sys
import tempfile
from collections import Counter

import tpunb
from tests.support import crash_trials
from tests.support.slices import PRELUDE


def main(count=200, first=0):
    moments = Counter()
    with tempfile.TemporaryDirectory() as directory, tpunb.connect(simulate="v6e-16") as tpu:
        os.environ["TPUNB_RUNS"] = directory
        tpu.run(PRELUDE + crash_trials.SETUP, setup=True)
        for seed in range(first, first + count):
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                tpu.protect("state", "twin")
                moments[crash_trials.trial(tpu, directory, seed)] += 1
                tpu.protect(off=True)
    for moment, cases in sorted(moments.items()):
        print(f"{cases:6,}  whole states after a kill while {moment}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
