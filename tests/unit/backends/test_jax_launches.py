"""The guard's check of its own hooks."""

import pytest


@pytest.mark.parametrize(
    ("sabotage", "warning"),
    [
        ("private.LaunchHooks._with_vote = lambda self, data, *rest: data", "slower hook"),
        ("del pjit._get_fastpath_data", "unguarded"),
    ],
)
def test_a_jax_that_breaks_a_hook_is_noticed(sabotage, warning):
    import subprocess
    import sys

    code = f"""
from jax._src import pjit
from tpunb.backends.jax import private, launches
{sabotage}
print(launches.install(print))
"""
    assert warning in subprocess.check_output([sys.executable, "-c", code], text=True)
