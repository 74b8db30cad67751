"""The guard's hooks, each of which fails alone."""

import json
import subprocess
import sys

import pytest

# It pretends that every program spans hosts, and has a guard that refuses the third launch.
TRIAL = """
import json, unittest.mock, jax, numpy as np
from jax._src import api_util, callback
from jax._src.interpreters import pxla
from jax._src.lib import _jax, xla_client
from tpunb.backends.jax.guard import launches, programs
from tpunb.backends.jax.hooks import fast_path
from tpunb.guard.guard import Permit
from tpunb.guard.origins import Kind, Maker
from tpunb.process.patches import failed_hooks

programs.Programs._spans_hosts, programs.alone.local_form = lambda *_: True, lambda *_: None
guard, launched = unittest.mock.Mock(), 0
guard.before_launch.side_effect = [*[Permit(Maker(Kind.COMPUTED, "f"))] * 2, PermissionError()]
{sabotage}
warning, negate = launches.install(guard), jax.jit(lambda x: -x)
try:
    while launched < 5:
        negate(np.ones(2))
        launched += 1
except PermissionError:
    pass
print(json.dumps([launched, warning, sorted(failure.name for failure in failed_hooks())]))
"""
MINOR = """
del api_util.maybe_recursive_nan_check, callback.emit_python_callback, xla_client.reorder_shards
del _jax.DistributedRuntimeClient.wait_at_barrier, _jax.config.Config
launches.fingerprints_must_match, launches.locations.are_in_fingerprints = lambda: True, None
fast_path.FastCall.hook = lambda self, data, needs: data
"""


def try_guard(sabotage):
    return json.loads(subprocess.check_output([sys.executable, "-c", TRIAL.format(sabotage=sabotage)]))


def test_the_guard_still_refuses_without_any_of_its_optional_hooks():
    launched, warning, failed = try_guard(MINOR)
    assert (launched, warning) == (2, None)
    assert failed == [
        "JAX's barriers and keys",
        "JAX's builders of arrays",
        "JAX's cache of calls, for each thread",
        "JAX's callbacks",
        "JAX's fast path",
        "JAX's moves between meshes",
        "JAX's search for NaNs",
        "JAX's source locations",
    ]


def test_a_jax_whose_launches_get_past_the_hook_is_noticed():
    launched, warning, failed = try_guard(
        "from jax._src import pjit\n"
        "pjit.pxla = unittest.mock.Mock(**{k: v for k, v in vars(pxla).items() if not k.startswith('__')})"
    )
    assert (launched, failed) == (5, ["JAX's launch"]) and "unguarded" in warning


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("%sum = f32[] all-reduce(%part), channel_id=1, to_apply=%add", True),
        ("%start = (f32[2], f32[8]) all-gather-start(%part), dimensions={0}", True),
        ("%next = f32[2] collective-permute(%part), source_target_pairs={{0,1}}", True),
        ('%kernel = f32[2] custom-call(%part), custom_call_target="tpu_custom_call"', True),
        ("%out = (f32[], u32[], token[]) send(%part, %token), channel_id=2", True),
        ("%out = (f32[], u32[], token[]) send(%part, %token), channel_id=2, is_host_transfer=true", False),
        (
            "%out = (f32[], u32[], token[]) send(%part, %token), channel_id=2, is_host_transfer=true, "
            'frontend_attributes={_xla_host_transfer_handler_name="xla_megascale_runtime"}',
            True,
        ),
        ('%sum = f32[] reduce(%part, %zero), metadata={op_name="jit(all-reduce)/sum"}', False),
    ],
)
def test_collectives_are_found_in_a_programs_text(line, expected):
    from tpunb.backends.jax.guard.alone import communicates

    assert communicates(f"ENTRY main {{\n  {line}\n}}") == expected
