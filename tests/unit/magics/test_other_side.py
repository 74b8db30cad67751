"""The advice under a NameError for a variable of the other side."""

import os
import traceback

import pytest

from tpunb.magics.other_side import advise
from tpunb.model.errors import RemoteError

SENT = ["import numpy as np\nw = 1\ndef f():\n    inner = 2", "print(typo)", "%time timed = 3\nlast = 4"]


def error_of(code, filename="<cell 3>"):
    with pytest.raises(NameError) as caught:
        exec(compile(code, filename, "exec"), {})
    return caught.value


def on_hosts(code, filename="<cell 3>"):
    return RemoteError("[hosts 0-1] " + "".join(traceback.format_exception(error_of(code, filename))))


def test_a_variable_of_the_notebook():
    variables = {"rate": 5, "os": os}
    assert advise(on_hosts("(lambda: rate)()"), variables, SENT).endswith("\n    %tpu_push rate")
    assert "Import it in a %%tpu cell" in advise(on_hosts("os"), variables, SENT)
    assert advise(on_hosts("typo"), variables, SENT) is None
    assert advise(on_hosts("rate", "train.py"), variables, SENT) is None


def test_a_variable_of_the_hosts():
    for name in ("w", "last"):
        assert advise(error_of(name), {}, SENT).endswith(f"\n    {name} = %tpu_pull {name}")
    assert "Import it here" in advise(error_of("np"), {}, SENT)
    assert advise(error_of("typo"), {}, SENT) is None and advise(error_of("inner"), {}, SENT) is None
