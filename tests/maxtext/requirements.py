"""Prints what MaxText needs on a TPU, without libtpu. It has no extra for CPUs."""

import importlib.metadata
import re

if __name__ == "__main__":
    for line in importlib.metadata.requires("maxtext"):
        if re.search(r"extra == .tpu.$", line) and not line.startswith(("libtpu", "nvidia", "pytype")):
            print(re.sub(r"(;| and) extra == .tpu.$", "", line))
