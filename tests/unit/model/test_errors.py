import re

import tpunb

TRACEBACK = """[hosts 0-3] Traceback (most recent call last):
  File "<cell 26>", line 2, in <module>
    check()
ValueError: bad"""


def test_a_traceback_has_colour_and_gives_its_exception_once():
    error = tpunb.RemoteError(f"ValueError: bad\n\n{TRACEBACK}")
    (shown,) = error._render_traceback_()
    assert re.sub(r"\x1b\[\d+m", "", shown) == f"RemoteError\n{TRACEBACK}"
    assert "\x1b[31mValueError\x1b[0m: bad" in shown and '\x1b[32m"<cell 26>", line 2\x1b[0m' in shown
    assert str(error).startswith("ValueError: bad\n")
