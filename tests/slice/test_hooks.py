"""Hooks in real workers. `tests/unit/process/test_hooks.py` has the optional libraries."""

from tpunb.process import hooks

SETUP = """
from tpunb.process import hooks, patches
def are_on():
    return {hook.name for hook in hooks.ALL if hook.is_on}
"""


def test_every_hook_that_a_worker_has_tried_is_on(tpu, tmp_path):
    (tmp_path / "empty.py").write_text("")
    tpu.run_script(tmp_path / "empty.py")
    tpu.run("""
import types
from tpunb.backends.jax import private
from tpunb.backends.jax.profiling import tracer
private.pytree_functions(int)
tracing = tracer.start_tracer()
jax.jit(lambda a: a + 1)(x)
tracing.stop(types.SimpleNamespace());
""")
    assert not tpu.status().failed_hooks
    expected = [hook for hook in hooks.ALL if hook.guard_needs and hook.library == "JAX"]
    expected += hooks.JAX_GLOO_ADDRESS, hooks.JAX_CPU_NUMBERS, hooks.JAX_SIMULATED_CHIPS, hooks.JAX_PYTREE_REGISTRY
    expected += hooks.JAX_READS, hooks.JAX_CALL_ARGUMENTS, hooks.HOST_SHELL, hooks.CLASS_IDS, hooks.SCRIPT_EXIT
    assert all({hook.name for hook in expected} <= are_on for are_on in tpu.eval("are_on()"))


def test_the_status_says_where_a_hook_has_failed_and_what_is_lost(tpu):
    breaking = "hooks.TQDM.install(lambda own: own.wrap(os, 'gone', None))"
    tpu.run(f"if host in (1, 2):\n    {breaking}")
    try:
        status = tpu.status()
    finally:
        tpu.run("patches._failures.pop(hooks.TQDM.name, None);")
    warning = (
        "The hook on tqdm's notebook bars failed in hosts 1-2 (AttributeError: module 'os' has no attribute 'gone'). "
        "Where no widget can be shown, `tqdm.notebook` draws no bar."
    )
    assert status.text().endswith(warning) and "draws no bar" in status.bundle()["text/html"]
