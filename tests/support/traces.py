"""Builds TPU traces for tests, with the names that XLA uses. Times are in milliseconds."""

import gzip
import json
import zlib
from pathlib import Path

from tpunb.profiling.reading.schema import MESSAGES

REAL = Path(__file__).parents[3] / "shared" / "traces"
STARTED_NS = 1_750_000_000 * 10**9
_PS = 10**9  # in a millisecond


class Plane:
    def __init__(self, name, **stats):
        self.name, self.stats, self.lines = name, stats, {}

    def event(self, line, name, start, length, shared=None, short="", **stats):
        self.lines.setdefault(line, []).append((name, short, shared or {}, start, length, stats))

    def op(self, name, category, start, length, hlo=None, line="XLA Ops", **shared):
        hlo = f"%{name} = {hlo or 'f32[8]{0} fusion(f32[8]{0} %p), kind=kLoop'}"
        self.event(
            line,
            hlo,
            start,
            length,
            {"hlo_category": category, "program_id": 7, "symbol_id": zlib.crc32(name.encode()), **shared},
            name,
        )

    def run(self, start, length, name="jit_step(7)"):
        self.event("XLA Modules", name, start, length)

    def encode(self):
        stat_ids, metadata = {}, {}

        def stats(values):
            kinds = {str: "text", float: "double", int: "uint"}
            return [
                {"metadata_id": stat_ids.setdefault(name, len(stat_ids) + 1), kinds[type(value)]: value.encode() if isinstance(value, str) else value}
                for name, value in values.items()
            ]  # fmt: skip

        def event(name, short, shared, start, length, own):
            new = {
                "id": len(metadata) + 1,
                "name": name.encode(),
                "display_name": short.encode(),
                "stats": stats(shared),
            }
            fields = {"metadata_id": metadata.setdefault(name, new)["id"], "offset_ps": round(start * _PS)}
            if length:  # as in a real file, a zero is left out
                fields["duration_ps"] = round(length * _PS)
            return MESSAGES["Event"](**fields, stats=stats(own)).SerializeToString()

        lines = [
            MESSAGES["Line"](id=number, name=name.encode(), events=[event(*one) for one in events]).SerializeToString()
            for number, (name, events) in enumerate(self.lines.items(), 1)
        ]
        own = stats(self.stats)
        return MESSAGES["Plane"](
            name=self.name.encode(),
            lines=lines,
            stats=own,
            event_metadata=[{"key": one["id"], "value": one} for one in metadata.values()],
            stat_metadata=[{"key": n, "value": {"id": n, "name": name.encode()}} for name, n in stat_ids.items()],
        ).SerializeToString()


class Host:
    """One host's trace, with one chip unless more are added."""

    def __init__(self, started_ns=STARTED_NS):
        self.planes = [Plane("Task Environment", profile_start_time=started_ns)]
        self.tpu, self.cpu = self.add_chip(0), self.add("/host:CPU")

    def add(self, name, **stats):
        self.planes.append(Plane(name, **stats))
        return self.planes[-1]

    def add_chip(self, number):
        peaks = {"peak_teraflops_per_second": 918.0, "peak_hbm_bw_gigabytes_per_second": 1638.0}
        return self.add(f"/device:TPU:{number}", device_type_string="TPU v6 Lite", **peaks)

    def python(self, name, start, length, **stats):
        self.cpu.event("main/1", name, start, length, **stats)

    def step(self, start, compute, wait=1):
        """A matmul and then an all-reduce, and the launch just before them."""
        self.python("PjitFunction(step)", start - 0.1, 0.05)
        self.tpu.run(start, compute + wait)
        matmul = {"source": "model.py:10", "flops": 459 * 10**9 * 9, "bytes_accessed": 819 * 10**6 * 9}
        self.tpu.op("fusion.1", "convolution fusion", start, compute, **matmul)
        hlo = "f32[1024]{0} all-reduce(f32[1024]{0} %fusion.1), channel_id=1, replica_groups=[1,8]<=[8], use_global_device_ids=true"
        self.tpu.op("psum.2", "all-reduce", start + compute, wait, hlo, source="model.py:20")

    def save(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".pb":
            data = MESSAGES["Space"](planes=[plane.encode() for plane in self.planes]).SerializeToString()
        else:
            data = json.dumps({"displayTimeUnit": "ns", "traceEvents": [*self._json_events(), {}]}).encode()
        path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
        return path

    def _json_events(self):
        for pid, plane in enumerate(self.planes[1:]):
            yield {"ph": "M", "pid": pid, "name": "process_name", "args": {"name": plane.name}}
            for tid, (line, events) in enumerate(plane.lines.items()):
                yield {"ph": "M", "pid": pid, "tid": tid, "name": "thread_name", "args": {"name": line}}
                for name, short, shared, start, length, own in events:
                    args = {key.replace("flops", "model_flops"): str(value) for key, value in (shared | own).items()}
                    args.pop("program_id", None)
                    args |= {"long_name": name} if short else {}
                    times = {"ts": start * 1000, "dur": length * 1000}
                    yield {"ph": "X", "pid": pid, "tid": tid, **times, "name": short or name, "args": args}


def steady(steps=5, compute=9, wait=1, gap=0, first=1, **options):
    """A host whose steps are all alike, with `gap` of idle time between them."""
    host = Host(**options)
    for step in range(steps):
        host.step(first + step * (compute + wait + gap), compute, wait)
    return host


def save_session(root, hosts, session="2026_01_01_12_00_00"):
    for number, host in enumerate(hosts):
        host.save(root / "plugins" / "profile" / session / f"vm-w-{number}.xplane.pb")
    return root
