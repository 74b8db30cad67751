"""Multi-process JAX with nothing round it, set up as a simulated slice's workers are."""

import contextlib
import json
import socket
import subprocess
import sys

WORKER = """
import json, os, sys, jax
from tpunb.backends.jax.private import bind_cpu_collectives
from tpunb.process.patches import Patches
answers = os.fdopen(os.dup(1), "w"); os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
bind_cpu_collectives("127.0.0.1", Patches())
jax.distributed.initialize(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]),
                           cluster_detection_method="deactivate", coordinator_bind_address=sys.argv[1])
for line in sys.stdin:
    exec(json.loads(line))
    print(json.dumps(globals().get("seconds")), file=answers, flush=True)
"""


def bare_jax(pull):
    """`bare_processes` like the workers of the slice that `pull` reads from."""
    return bare_processes(*pull("dict(__import__('os').environ), tpunb.host_count()"))


@contextlib.contextmanager
def bare_processes(env, hosts):
    """Gives a function that runs code in every process, and returns the first one's `seconds`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with contextlib.ExitStack() as stack:
        options = {"env": env, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        commands = ([sys.executable, "-c", WORKER, address, str(hosts), str(n)] for n in range(hosts))
        workers = [stack.enter_context(subprocess.Popen(command, **options)) for command in commands]

        def run(code):
            for worker in workers:
                print(json.dumps(code), file=worker.stdin, flush=True)
            return [json.loads(worker.stdout.readline()) for worker in workers][0]

        try:
            yield run
        finally:
            for worker in workers:
                worker.stdin.close()
