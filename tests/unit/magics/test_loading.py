"""Loading the extension."""

import subprocess
import sys


def test_loading_the_extension_imports_no_framework():
    code = """
import sys
from IPython.core.interactiveshell import InteractiveShell
InteractiveShell.instance().run_cell("%load_ext tpunb\\n%tpu 1")
print(sorted({"jax", "torch", "ray", "matplotlib"} & set(sys.modules)))
"""
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "Run %tpu_connect" in output and output.endswith("[]\n")
