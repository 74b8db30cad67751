"""The script that a raylet starts as a worker. It unblocks SIGTERM, which the node has blocked, and runs Ray's own."""

import runpy
import signal
import sys

if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
    if not sys.flags.safe_path:
        del sys.path[0]  # this directory, whose modules would hide the user's
    runpy.run_module("ray._private.workers.default_worker", run_name="__main__", alter_sys=True)
