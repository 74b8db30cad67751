"""What each driver notes for itself, so that tpunb's view of a run has something to be compared with."""

import argparse
import json
import os
import time
from pathlib import Path

import jax
import numpy as np

parser = argparse.ArgumentParser()
parser.add_argument("notes", help="the file for process 0's notes")
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--slow-until", help="steps are slow while this file is missing")
args = parser.parse_args()
jax.distributed.initialize()
losses, times = [], []


def after_step(loss):
    losses.append(float(loss))
    times.append(time.time())
    time.sleep(0.5 if args.slow_until and not os.path.exists(args.slow_until) else 0.05)


def finish(weights):
    total = sum(
        float(np.abs(leaf.addressable_data(0)).sum()) for leaf in map(jax.numpy.asarray, jax.tree.leaves(weights))
    )
    if jax.process_index() == 0:
        Path(args.notes).write_text(json.dumps({"losses": losses, "times": times, "weights": total}))


def batch(step, rows=32):
    """The same on every host."""
    x = np.random.default_rng(step).normal(size=(rows, 8)).astype(np.float32)
    return x, x.sum(1, keepdims=True)
