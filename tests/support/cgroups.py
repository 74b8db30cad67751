"""Stand-ins for the files in which Linux describes a container."""

from dataclasses import dataclass
from pathlib import Path

from tests.support.slices import write_files
from tpunb.process.machine import memory


def fake_files(root, monkeypatch, files):
    write_files(root, {name: f"{text}\n" for name, text in files.items()})
    monkeypatch.setattr(memory, "ROOT", root)


@dataclass
class Container:
    directory: Path

    def write(self, name, text):
        (self.directory / "new").write_text(f"{text}\n")
        (self.directory / "new").rename(self.directory / name)

    def use(self, nbytes):
        self.write("memory.current", nbytes)


def fake_container(root, monkeypatch, limit):
    """An empty one, under version 2 of cgroups."""
    fake_files(root, monkeypatch, {"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": limit})
    container = Container(root / "sys/fs/cgroup")
    container.use(0)
    container.write("memory.events", "oom 0\noom_kill 0")
    return container
