"""`make bench`. Each part runs in a process of its own, and can be run alone in the same way."""

import subprocess
import sys

PARTS = [
    "connect",
    "cells v6e-16",
    "cells v6e-64",
    "notebook",
    "scaling",
    "guard",
    "training",
    "run_timing v4-8",
    "run_timing v4-16",
    "scripts",
    "views",
    "inspecting",
    "runs",
    "page",
    "profiles",
    "copies",
    "plans",
    "step_times",
]

for part, *args in map(str.split, PARTS):
    subprocess.run([sys.executable, "-m", f"benchmarks.{part}", *args], check=True)
