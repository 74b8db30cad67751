"""What a data loader has while it runs: child processes, and shared memory."""

from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support.processes import survivors

# The second child has a process group of its own, as those of a shell with job control have.
LOADER = """
import multiprocessing, subprocess, time
from multiprocessing.shared_memory import SharedMemory
batch = SharedMemory(create=True, size=4096)
multiprocessing.get_context("spawn").Process(target=time.sleep, args=(600,), daemon=True).start()
helper = subprocess.Popen(["sleep", "600"], process_group=0)
"""


@dataclass
class Loader:
    processes: list[psutil.Process]
    segment: Path

    @classmethod
    def of(cls, pid, segment_name):
        loader = cls(psutil.Process(pid).children(recursive=True), Path("/dev/shm", segment_name))
        assert len(loader.remains()) >= 4  # with Python's resource tracker
        return loader

    def remains(self):
        return [*survivors(self.processes), *filter(Path.exists, [self.segment])]


def start_loaders(tpu, *hosts):
    tpu.run(LOADER, hosts=list(hosts))
    return [Loader.of(tpu.info.hosts[host].pid, tpu.pull("batch.name", host=host)) for host in hosts]
