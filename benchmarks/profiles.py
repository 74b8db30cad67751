"""Reading a large trace, beside xprof's `hlo_stats`. It takes the path of a real `.xplane.pb` file of a TPU.

The large traces are made by repeating that file's events, one copy after another in time.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.traces import REAL
from tpunb.profiling.reading.schema import MESSAGES

MEGABYTES = (10, 100, 1000)
# Each runs in a fresh process, and leaves its seconds by category in `totals`.
READERS = {
    "tpunb": """
import tpunb
profile = tpunb.read_profile(path)
profile.bundle(), json.dumps(profile.record())
for op in profile.ops:
    totals[op.category] += op.seconds
""",
    "xprof": """
from xprof.convert.raw_to_tool_data import xspace_to_tool_data
table = json.loads(xspace_to_tool_data([path], "hlo_stats", {"use_saved_result": False})[0])
for row in table["rows"]:
    cells = {column["id"]: cell["v"] for column, cell in zip(table["cols"], row["c"])}
    totals[cells["category"]] += cells["total_self_time"] / 1e6
""",
}
MEASURING = """
import collections, json, re, sys, time
path, totals, start = sys.argv[1], collections.Counter(), time.perf_counter()
{}
peak = int(re.search(r"VmHWM:\\s*([0-9]+)", open("/proc/self/status").read())[1]) * 1024
print(json.dumps([time.perf_counter() - start, peak, totals]))
"""


def repeated(source, target, megabytes):
    """Writes a trace in which each device's events come again and again."""
    planes = [MESSAGES["Plane"].FromString(data) for data in MESSAGES["Space"].FromString(source.read_bytes()).planes]
    devices = [plane for plane in planes if plane.name.startswith(b"/device:TPU")]
    copies = megabytes * 10**6 // sum(len(line) for plane in devices for line in plane.lines) + 1
    with target.open("wb") as file:
        for plane in planes:
            copy = repeated_plane(plane, copies) if plane in devices else plane
            file.write(MESSAGES["Space"](planes=[copy.SerializeToString()]).SerializeToString())


def repeated_plane(plane, copies):
    lines = [MESSAGES["Line"].FromString(data) for data in plane.lines]
    events = [[MESSAGES["Event"].FromString(data) for data in line.events] for line in lines]
    period = max(event.offset_ps + event.duration_ps for of_line in events for event in of_line)
    offsets = [entry.key for entry in plane.stat_metadata if entry.value.name == b"device_offset_ps"]
    result = MESSAGES["Plane"].FromString(plane.SerializeToString())
    del result.lines[:]
    for line, of_line in zip(lines, events):
        stats = [stat for event in of_line for stat in event.stats if stat.metadata_id in offsets]
        for _ in range(copies - 1):
            for event in of_line:
                event.offset_ps += period
            for stat in stats:
                field = "uint" if stat.HasField("uint") else "int"
                setattr(stat, field, getattr(stat, field) + period)
            line.events.extend([event.SerializeToString() for event in of_line])
        result.lines.append(line.SerializeToString())
    return result


def measure(reader, path):
    done = subprocess.run([sys.executable, "-c", MEASURING.format(reader), path], capture_output=True, text=True)
    return json.loads(done.stdout.splitlines()[-1]) if done.returncode == 0 else None


def main(source):
    for megabytes in MEGABYTES:
        with tempfile.TemporaryDirectory() as directory:
            repeated(source, path := Path(directory, "host.xplane.pb"), megabytes)
            print(f"\nReading a trace of {path.stat().st_size / 1e6:,.0f} MB", flush=True)
            results = {name: measure(reader, path) for name, reader in READERS.items()}
        our_seconds, our_peak, ours = results["tpunb"]
        for name, result in results.items():
            if result is None:
                print(f"  {name:6} failed")
                continue
            seconds, peak, totals = result
            off = max(abs(totals[category] / ours[category] - 1) for category in ours)
            print(
                f"  {name:6} {seconds:6.1f} s {seconds / our_seconds:5.1f} x tpunb  {peak / 1e6:7,.0f} MB "
                f"{peak / our_peak:5.1f} x tpunb  categories within {off:.3%}",
                flush=True,
            )


if __name__ == "__main__":
    source = Path(sys.argv[1]) if sys.argv[1:] else REAL / "v6e-offload.xplane.pb"
    main(source) if source.exists() else print(f"\nReading a trace is not timed, as there is no {source}.")
