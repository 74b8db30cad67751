"""Reading a container's limit, and noticing memory that is not given back."""

from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from tests.support.cgroups import fake_files
from tpunb.process.machine import growth, memory, oom

V2, V1 = "sys/fs/cgroup", "sys/fs/cgroup/memory"
V1_UNLIMITED = 9223372036854771712
CASES = {
    "no cgroups": ({}, (400, 300)),
    "version 2, where cached files are free and shared memory is not": (
        {
            "proc/self/cgroup": "0::/",
            f"{V2}/memory.max": 64,
            f"{V2}/memory.current": 60,
            f"{V2}/memory.stat": "anon 20\nfile 39\nshmem 9\nactive_file 10\ninactive_file 20\nslab_reclaimable 1",
        },
        (64, 35),
    ),
    "version 2, with the limit on the pod": (
        {
            "proc/self/cgroup": "0::/pod/container",
            f"{V2}/pod/container/memory.max": "max",
            f"{V2}/pod/container/memory.current": 10,
            f"{V2}/pod/memory.max": 64,
            f"{V2}/pod/memory.current": 30,
        },
        (64, 34),
    ),
    "a machine that is fuller than the container": (
        {"proc/self/cgroup": "0::/", f"{V2}/memory.max": 390, f"{V2}/memory.current": 10},
        (390, 300),
    ),
    "version 1, with the container's own cgroup as the root": (
        {
            "proc/self/cgroup": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/",
            f"{V1}/memory.limit_in_bytes": 64,
            f"{V1}/memory.usage_in_bytes": 60,
            f"{V1}/memory.stat": "active_file 1\ntotal_cache 39\ntotal_active_file 10\ntotal_inactive_file 20",
        },
        (64, 34),
    ),
    "version 1 without a limit": (
        {
            "proc/self/cgroup": "4:memory:/job",
            f"{V1}/job/memory.limit_in_bytes": V1_UNLIMITED,
            f"{V1}/job/memory.usage_in_bytes": 60,
        },
        (400, 300),
    ),
}


@pytest.mark.parametrize(("files", "expected"), CASES.values(), ids=CASES)
def test_the_tightest_limit_counts(files, expected, tmp_path, monkeypatch):
    fake_files(tmp_path, monkeypatch, files)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=400, available=300))
    assert memory.measure() == expected


def test_kills_in_other_containers_are_not_counted(tmp_path, monkeypatch):
    fake_files(tmp_path, monkeypatch, {"proc/vmstat": "pgfault 9\noom_kill 7"})
    assert oom.count_kills() == 7
    own = {"proc/self/cgroup": "4:memory:/", f"{V1}/memory.oom_control": "oom_kill_disable 0\noom_kill 0"}
    fake_files(tmp_path, monkeypatch, own)
    assert oom.count_kills() == 0


@pytest.mark.parametrize(
    ("gigabytes", "is_leak"),
    [
        ([10, 40, 40, 40, 40, 40, 40], False),  # a pool that is used again
        ([10, 40, 40, 240, 240, 240, 240], False),  # a dataset is loaded
        ([10, 60, 10, 60, 10, 60, 10, 60], False),
        ([10, 25, 40, 55, 70, 85], True),
        ([10, 40, 40, 100, 100, 100, 220], True),  # a pool that doubles
    ],
)
def test_only_repeated_growth_is_a_leak(gigabytes, is_leak, monkeypatch):
    watch, found = growth.GrowthWatch(), False
    for size in gigabytes:
        monkeypatch.setattr(growth, "resident_bytes", lambda size=size: size * 10**9)
        watch.note_use(30 * 10**9)
        found |= watch.has_found_leak
    assert found == is_leak


@pytest.mark.skipif(not psutil.LINUX, reason="Only Linux tells the pages of files from others.")
def test_reading_a_mapped_file_is_not_growth():
    before = growth.resident_bytes()
    maps = [np.memmap(np._core._multiarray_umath.__file__, np.uint8, "r") for _ in range(16)]
    assert all(one[::4096].any() for one in maps)
    own = np.ones(2**26, np.uint8)
    assert growth.resident_bytes() - before == pytest.approx(own.nbytes, abs=2**23)
