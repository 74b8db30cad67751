"""The process that copies a run's metrics to W&B.

That library has one set of settings and one list of runs in a process, and those of the worker are the script's.
"""

from __future__ import annotations

import json
import os
import signal
import sys


def main() -> None:
    """Answers with one line, which is empty or has an error. Then logs a row for each line, until an empty one."""
    project, run_name, run_id, *sys.path = sys.argv[1:]
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # which a script may send to its whole group of processes
    with os.fdopen(os.dup(1), "w") as answer:
        os.dup2(2, 1)
        try:
            import wandb

            settings = wandb.Settings(console="off", silent=True, login_timeout=1)
            # A retry goes on with the same run.
            run = wandb.init(project=project, name=run_name, id=run_id, resume="allow", settings=settings)
        except Exception as error:
            print(" ".join(str(error).split()) or repr(error), file=answer)
            return
        print(file=answer)
    run.define_metric("*", step_metric="step")  # W&B's own step can never go back, as it does in a retry
    with run:
        while line := sys.stdin.readline().strip():
            run.log(json.loads(line))
