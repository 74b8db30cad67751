"""Every patch of another library, and every use of a private name. `patches.py` says how to install one.

`make reference` writes docs/hooks.md from this file, which therefore imports none of those libraries.
"""

from __future__ import annotations

from tpunb.process.patches import Hook

# JAX: launches, compilation and the guard

_PXLA = "jax._src.interpreters.pxla"
JAX_LAUNCH = Hook(
    "JAX's launch",
    "JAX",
    (f"{_PXLA}:ExecuteReplicated", f"{_PXLA}:MeshExecutable.unsafe_call", f"{_PXLA}:MeshExecutableFastpathData"),
    "The guard is off, a script's steps are not recognised, and simulated devices follow none of a chip's rules.",
    guard_needs=True,
)
JAX_FAST_PATH = Hook(
    "JAX's fast path",
    "JAX",
    (f"{_PXLA}:cc_shard_arg", f"{_PXLA}:shard_args", "jax._src.tree_util:dispatch_registry"),
    "Launches take JAX's slower path, whose cost grows with a call's arrays.",
)
JAX_COMPILATION = Hook(
    "JAX's compilation",
    "JAX",
    (f"{_PXLA}:MeshComputation.compile",),
    "The guard is off, and profiles lack mesh axes and the causes of compilations.",
    guard_needs=True,
)
JAX_PROGRAMS = Hook(
    "JAX's executables",
    "JAX",
    (f"{_PXLA}:MeshExecutable._kept_var_idx", f"{_PXLA}:MeshExecutable._all_args_info"),
    "The guard is off.",
    guard_needs=True,
)
JAX_ARRAY_BUILDERS = Hook(
    "JAX's builders of arrays",
    "JAX",
    (
        f"{_PXLA}:batched_device_put",
        "jax._src.array:make_array_from_single_device_arrays",
        "jax._src.dispatch:_DeferredShardArg.result_handler",
        "jax._src.lib:xla_client.reorder_shards",
    ),
    "The guard can't tell apart two arrays of one type that hosts have built from their own data.",
)
JAX_THREADS = Hook(
    "JAX's cache of calls, for each thread",
    "JAX",
    ("jax._src.lib:_jax.config.Config", "threading:Thread._bootstrap_inner"),
    "Hosts may hang if two threads make the first call of one jitted function at once.",
)
JAX_CALLBACKS = Hook(
    "JAX's callbacks",
    "JAX",
    ("jax._src.callback:emit_python_callback",),
    "A callback that raises on one host leaves the others hanging.",
)
JAX_NAN_SEARCH = Hook(
    "JAX's search for NaNs",
    "JAX",
    ("jax._src.api_util:maybe_recursive_nan_check",),
    "Under jax_debug_nans, a NaN on one host is reported as a divergence.",
)
JAX_WAITS = Hook(
    "JAX's barriers and keys",
    "JAX",
    tuple(
        f"jax._src.lib:_jax.DistributedRuntimeClient.{name}"
        for name in ("wait_at_barrier", "blocking_key_value_get", "blocking_key_value_get_bytes")
    ),
    "A barrier that some host skips, as in saving a checkpoint, makes the others wait until it times out.",
)
JAX_LOCATIONS = Hook(
    "JAX's source locations",
    "JAX",
    ("jax._src.interpreters.mlir:ModuleContext",),
    "Where fingerprints must match, the guard refuses a program that hosts first compiled from different lines.",
)
JAX_SCRIPT_STEPS = Hook(
    "JAX's descriptions of functions",
    "JAX",
    ("jax._src.core:DebugInfo.func_filename",),
    "A script's steps are not recognised.",
)
ORBAX_SAVE = Hook(
    "Orbax's save",
    "Orbax",
    ("orbax.checkpoint:Checkpointer.save", "orbax.checkpoint:AsyncCheckpointer.save"),
    "Arrays that you save with Orbax yourself are not checked to be the same on all hosts.",
)

# JAX: everything else

# Libraries that scripts use

GIN = Hook(
    "gin's registry",
    "gin",
    ("gin:enter_interactive_mode", "gin:clear_config"),
    "A script that uses gin can't run a second time until the workers restart.",
)

ALL = tuple(value for value in tuple(globals().values()) if isinstance(value, Hook))
