"""The guard's check of its own hooks."""

import pytest


@pytest.mark.parametrize(
    ("sabotage", "warning"),
    [
        ("dispatch._FastCall.hook = lambda self, data: data", "slower hook"),
        ("del pjit._get_fastpath_data", "unguarded"),
    ],
)
def test_a_jax_that_breaks_a_hook_is_noticed(sabotage, warning):
    import subprocess
    import sys

    code = f"""
from jax._src import pjit
from tpunb.backends.jax.guard import dispatch, launches
{sabotage}
print(launches.install(print))
"""
    assert warning in subprocess.check_output([sys.executable, "-c", code], text=True)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("%sum = f32[] all-reduce(%part), channel_id=1, to_apply=%add", True),
        ("%start = (f32[2], f32[8]) all-gather-start(%part), dimensions={0}", True),
        ("%next = f32[2] collective-permute(%part), source_target_pairs={{0,1}}", True),
        ('%kernel = f32[2] custom-call(%part), custom_call_target="tpu_custom_call"', True),
        ("%out = (f32[], u32[], token[]) send(%part, %token), channel_id=2", True),
        ("%out = (f32[], u32[], token[]) send(%part, %token), channel_id=2, is_host_transfer=true", False),
        ('%sum = f32[] reduce(%part, %zero), metadata={op_name="jit(all-reduce)/sum"}', False),
    ],
)
def test_collectives_are_found_in_a_programs_text(line, expected):
    from tpunb.backends.jax.guard.programs import communicates

    assert communicates(f"ENTRY main {{\n  {line}\n}}") == expected
