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
    (
        *(f"{_PXLA}:MeshExecutable.{name}" for name in ("_kept_var_idx", "_all_args_info", "_unloaded_executable")),
        f"{_PXLA}:global_aval_to_result_handler",
    ),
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
JAX_MOVES = Hook(
    "JAX's moves between meshes",
    "JAX",
    ("jax._src.dispatch:_DeferredCrossHostTransferArg", "jax._src.lib:xla_client.reorder_shards"),
    "A device_put to other hosts hangs if one skips it, and one between two meshes ends the hosts outside them.",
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
JAX_FENCES = Hook(
    "JAX's bare executables",
    "JAX",
    ("jax._src.lib:_jax.LoadedExecutable.execute_sharded", "jax._src.lib:_jax.ShardedToken.block_until_ready"),
    "A step ends when the host has launched it, so a short run's time per step is too low. A zoom may delay a cell.",
)
JAX_SCRIPT_STEPS = Hook(
    "JAX's descriptions of functions",
    "JAX",
    ("jax._src.core:DebugInfo.func_filename",),
    "Steps are recognised only in tpunb.steps, and the weights in a library's loop are not found.",
)
JAX_TRAITS = Hook(
    "JAX's lowering of programs",
    "JAX",
    (
        "jax._src.interpreters.pxla:_cached_lowering_to_hlo",
        "jax._src.interpreters.pxla:lower_sharding_computation",
        "jax._src.interpreters.pxla:MeshComputation.compile",
        "jax._src.source_info_util:Transform",
    ),
    "A step is told from an evaluation only by the bytes that it takes and gives back.",
)
JAX_SHARD_MAP = Hook(
    "JAX's shard_map outside jit",
    "JAX",
    ("jax._src.core:EvalTrace.process_shard_map",),
    "A shard_map that is not jitted doesn't count as a step.",
)
JAX_PMAP = Hook(
    "JAX's pmap",
    "JAX",
    ("jax._src.pmap:global_array_to_host_local_array",),
    "On several hosts, the weights of a pmap step are found only by their shapes.",
)
ORBAX_SAVE = Hook(
    "Orbax's save",
    "Orbax",
    ("orbax.checkpoint:Checkpointer.save", "orbax.checkpoint:AsyncCheckpointer.save"),
    "Arrays that you save with Orbax yourself are not checked to be the same on all hosts.",
)

# JAX: everything else

JAX_COORDINATOR = Hook(
    "the start of JAX's coordinator",
    "JAX",
    ("jax.distributed:initialize",),
    "Workers on several hosts refuse to start, as the coordinator would listen on every interface.",
)
JAX_GLOO_ADDRESS = Hook(
    "JAX's address for Gloo",
    "JAX",
    ("jax._src.lib:_jax.make_gloo_tcp_collectives",),
    "Collectives between CPU devices listen on whatever address the host's name resolves to.",
)
JAX_CPU_NUMBERS = Hook(
    "JAX's numbers for CPU devices",
    "JAX",
    (
        "jax._src.xla_bridge:_backend_factories",
        "jax._src.xla_bridge:_backends",
        "jax._src.distributed:global_state.process_id",
    ),
    "JAX's colocated Python may pair a chip with another host's CPU.",
)
JAX_ARRAY_PARTS = Hook(
    "the parts of JAX's arrays, keys and refs",
    "JAX",
    ("jax._src.array:ArrayImpl._arrays", "jax._src.core:ArrayRefImpl", "jax._src.state.types:AbstractRef"),
    "PRNG keys and refs can't be guarded, shown or saved, and protected arrays can't be restored.",
)
JAX_SHARD_LISTS = Hook(
    "JAX's list of an array's shards",
    "JAX",
    ("jax._src.array:ArrayImpl._arrays",),
    "An array that two threads first look into at once may show too few or too many shards from then on.",
)
JAX_DEFAULT_LAYOUTS = Hook(
    "JAX's test for a default layout",
    "JAX",
    (f"{_PXLA}:is_default_layout",),
    "Protected arrays come back with the default layout, even if they had another.",
)
JAX_PROGRAM_PARTS = Hook(
    "the parts of JAX's programs",
    "JAX",
    (
        "jax._src.interpreters.pxla:MeshExecutable._unloaded_executable",
        "jax._src.pjit:_cpp_pjit",
        "jax._src.core:trace_state_clean",
    ),
    "Plans and `%tpu_comms` fail, and jitted functions in protected values can't be copied.",
)
JAX_PYTREE_REGISTRY = Hook(
    "JAX's registry of pytree classes",
    "JAX",
    ("jax.tree_util:default_registry",),
    "A plan takes an instance of a cell's pytree class for a single leaf.",
)
JAX_SIMULATED_CHIPS = Hook(
    "JAX's devices and mesh builders",
    "JAX",
    ("jax._src.mesh_utils:create_device_mesh", "jax:make_mesh"),
    "Simulated devices have no coordinates, so meshes are not laid out as on a TPU.",
)
JAX_TARGET_DEVICES = Hook(
    "JAX's list of devices",
    "JAX",
    ("jax._src.xla_bridge:devices",),
    "Plans fail, as their code can't be shown the target's devices.",
)
JAX_VIRTUAL_SLICE = Hook(
    "JAX's compiler",
    "JAX",
    (
        "jax._src.compiler:backend_compile_and_load",
        "jax._src.interpreters.pxla:batched_device_put",
        "jax._src.lib:xla_client.make_cpu_client",
    ),
    "Estimated plans fail, and so does `%tpu_comms` in a simulation.",
)
JAX_PROFILER = Hook(
    "JAX's profiler",
    "JAX",
    ("jax._src.lib:_profiler.ProfilerSession", "jax._src.profiler:_profile_state"),
    "`%tpu_profile` fails.",
)
JAX_READS = Hook(
    "JAX's reads of arrays",
    "JAX",
    ("jax._src.array:ArrayImpl._value.fget", "jax._src.array:ArrayImpl._npy_value"),
    "A profile doesn't name the lines that wait for a value from the devices.",
)
JAX_CALL_ARGUMENTS = Hook(
    "JAX's frame of a call that compiles",
    "JAX",
    ("jax._src.pjit:_cpp_pjit",),
    "A profile doesn't name the static argument or the pytree that caused a compilation.",
)
JAX_PREEMPTION = Hook(
    "JAX's notice of preemption",
    "JAX",
    ("jax.experimental.multihost_utils:reached_preemption_sync_point",),
    "Code that asks JAX about a preemption, as Orbax does, doesn't hear of it.",
)
JAX_SCRIPT_START = Hook(
    "JAX's start in a script",
    "JAX",
    ("jax.distributed:initialize", "jax.distributed:shutdown", "jax:config.config_with_absl"),
    "`%tpu_run` fails.",
)
JAX_SCRIPT_STATE = Hook(
    "JAX's listeners and flags in a script",
    "JAX",
    (
        "jax._src.config:already_configured_with_absl",
        "jax._src.monitoring:_event_listeners",
        "jax._src.monitoring:_event_duration_secs_listeners",
        "jax._src.monitoring:_event_time_span_listeners",
        "jax._src.monitoring:_scalar_listeners",
    ),
    "A script's listeners outlive it, and only the first script in a worker has its `--jax` flags parsed.",
)
JAX_PRINTING = Hook(
    "the text of JAX's arrays",
    "JAX",
    ("jax._src.array:ArrayImpl.__repr__",),
    "Printing an array that spans hosts shows only its shape.",
)
JAX_BLOCK_PRINTING = Hook(
    "the text of a value in JAX's `shard_map`",
    "JAX",
    ("jax._src.shard_map:ShardMapTracer",),
    "`print` fails inside an eager `shard_map` that needs other hosts.",
)
JAX_EQUAL_VALUES = Hook(
    "JAX's comparison of the hosts' values",
    "JAX",
    ("jax.experimental.multihost_utils:assert_equal",),
    "On several hosts, `device_put` refuses 64-bit values and NaNs, although they are the same on all.",
)
JAX_CPU_COUNT = Hook(
    "JAX's number of CPU devices",
    "JAX",
    ("jax:config.update", "jax:config.jax_num_cpu_devices"),
    "Setting `jax_num_cpu_devices` is an error.",
)
JAX_KUBERNETES = Hook(
    "JAX's detection of Kubernetes",
    "JAX",
    ("jax._src.clusters:K8sCluster",),
    "The hosts of a Kubernetes job are not found.",
)
BUCKET_LISTINGS = Hook(
    "the file system behind a path of etils",
    "etils",
    ("etils.epath:Path",),
    "A checkpoint that another host has written to a bucket may be missed.",
)
ORBAX_REPLICAS = Hook(
    "Orbax's sharing of a save among replicas",
    "Orbax",
    ("orbax.checkpoint:type_handlers.get_type_handler",),
    "Saving a checkpoint of replicated arrays fails on devices that are nearly full.",
)
JAX_PROGRAM_MEMORY = Hook(
    "JAX's memory for programs",
    "JAX",
    (
        "jax._src.interpreters.pxla:ExecuteReplicated._local_devices",
        "jax._src.interpreters.pxla:MeshExecutable._unloaded_executable",
    ),
    "The other hosts hang if one has no room for a program, and a failed cell's arrays don't give way to programs.",
)
JAX_TRANSFERS = Hook(
    "JAX's transfers to devices",
    "JAX",
    (
        "jax._src.lib:xla_client.batched_device_put",
        "jax._src.lib:xla_client.batched_copy_array_to_devices_with_sharding",
    ),
    "A failed cell's arrays don't give way to transfers, and a simulated device takes transfers of any size.",
)
JAX_SIMULATED_MEMORY = Hook(
    "JAX's memory statistics, in a simulation",
    "JAX",
    ("jax:Device.memory_stats", "jax._src.array:ArrayImpl._arrays"),
    "Simulated devices never run out of memory.",
)

# Libraries that scripts use

SCRIPT_EXIT = Hook(
    "Python's exit",
    "Python",
    ("atexit:register", "atexit:unregister", "os:_exit", "concurrent.futures:ThreadPoolExecutor.submit"),
    "A script's `atexit` functions don't run when it ends, and its executors are not waited for.",
)
SCRIPT_CHILDREN = Hook(
    "The finalizers of `multiprocessing`",
    "Python",
    ("multiprocessing.util:_finalizer_registry",),
    "A pool of processes that a script leaves open lives on.",
)
TQDM_BARS = Hook(
    "tqdm's list of bars",
    "tqdm",
    ("tqdm.std:tqdm._instances",),
    "The last bar of a stopped script may turn up in a later cell.",
)
SCRIPT_ENVIRONMENT = Hook(
    "Python's `putenv`",
    "Python",
    ("os:putenv",),
    "What a library sets in the environment during a script is taken back, and settings that come too late get no "
    "warning.",
)
SCRIPT_FAULT_HANDLER = Hook(
    "Python's `faulthandler`",
    "Python",
    ("faulthandler:register", "faulthandler:enable"),
    "A script that uses `faulthandler` may spoil the reports of later crashes.",
)
ABSL = Hook(
    "absl's marks that it has started",
    "absl",
    ("absl.app:_run_init.done", "absl.app:_register_and_parse_flags_with_usage.done"),
    "A script that uses absl may not parse its flags again until the workers restart.",
)
GIN = Hook(
    "gin's registry",
    "gin",
    ("gin:enter_interactive_mode", "gin:clear_config"),
    "A script that uses gin can't run a second time until the workers restart.",
)
OMEGACONF = Hook(
    "OmegaConf's resolvers",
    "OmegaConf",
    ("omegaconf:OmegaConf.register_new_resolver",),
    "A script that registers a resolver can't run a second time until the workers restart.",
)
TENSORBOARD = Hook(
    "TensorBoard's events",
    "TensorBoard",
    ("tensorboard.summary.writer.event_file_writer:EventFileWriter.add_event",),
    "What a script writes with TensorBoard's own writer, or with torch's, doesn't reach its dashboard.",
)
TENSORBOARD_X = Hook(
    "tensorboardX's events",
    "tensorboardX",
    ("tensorboardX.event_file_writer:EventFileWriter.add_event",),
    "What a script writes with tensorboardX doesn't reach its dashboard.",
)
TENSORFLOW_SUMMARIES = Hook(
    "TensorFlow's summaries",
    "TensorFlow",
    tuple(f"tensorflow.python.ops.gen_summary_ops:{name}" for name in ("write_summary", "create_summary_file_writer")),
    "What a script writes with `tf.summary`, as Flax, clu and Keras do, doesn't reach its dashboard.",
)
TENSORFLOW_1_EVENTS = Hook(
    "TensorFlow 1's events",
    "TensorFlow",
    ("tensorflow.python.summary.writer.event_file_writer:EventFileWriter.add_event",),
    "What a script writes with `tf.compat.v1.summary.FileWriter` doesn't reach its dashboard.",
)
WANDB_DISABLED = Hook(
    "W&B's disabled runs",
    "W&B",
    ("wandb.sdk.wandb_init:_WandbInit.make_disabled_run",),
    "What a script logs while W&B is disabled doesn't reach its dashboard.",
)
WANDB = Hook(
    "W&B's `log`",
    "W&B",
    ("wandb.sdk.wandb_run:Run.log",),
    "What a script writes with W&B's `log` doesn't reach its dashboard.",
)

# Python

FRAME_LOCALS = Hook(
    "the variables of Python's frames",
    "Python",
    ("types:FrameType.f_locals",),
    "An assignment in a cell doesn't reach a paused run, and a function's arrays can't be replaced to make room.",
)
FRAME_JUMPS = Hook(
    "Python's jumps and bytecode",
    "Python",
    ("types:FrameType.f_lineno", "types:CodeType.co_positions"),
    "Stop doesn't leave the loops around `steps()`, so the run ends when it comes to `steps()` again.",
)
OPENING_FILES = Hook(
    "Python's opening of files",
    "Python",
    ("io:open", "_io:open", "tokenize:_builtin_open", "os:replace", "subprocess:run"),
    "A run on a host that shares the notebook's disk reads later edits to synced files.",
)
IPYTHON_OPEN = Hook(
    "IPython's `open`",
    "IPython",
    ("IPython.core.interactiveshell:io_open",),
    "On a host that shares the notebook's disk, `open` in a training cell reads later edits to synced files.",
)
NUMPY_OPEN = Hook(
    "NumPy's opening of text files",
    "NumPy",
    ("numpy.lib._datasource:_file_openers._file_openers",),
    "On a host that shares the notebook's disk, `loadtxt` in a run reads later edits to synced files.",
)
ENUM_MEMBERS = Hook(
    "the members of Python's enums",
    "Python",
    ("enum:Enum._member_map_", "enum:Enum._value2member_map_", "enum:Enum._member_type_"),
    "After a synced file is reloaded, an enum's old members don't equal its new ones.",
)
CLASS_IDS = Hook(
    "cloudpickle's ids of classes",
    "cloudpickle",
    ("cloudpickle.cloudpickle:_lookup_class_or_track",),
    "An object from another host is not an instance of this host's class of that name, if a cell defined it.",
)

# Ray

RAY_NODE = Hook(
    "Ray's nodes",
    "Ray",
    (
        "ray._private.node:Node.start_api_server",
        "ray._private.node:Node.start_gcs_server",
        "ray._private.node:Node.start_raylet",
        "ray._private.parameter:RayParams",
        "ray._private.services:start_ray_process",
    ),
    "Simulations and `tpunb up` don't start.",
)
RAY_DRAIN = Hook(
    "Ray's call that drains a node",
    "Ray",
    ("ray._private.node:Node.get_gcs_client", "ray._raylet:InnerGcsClient.drain_node"),
    "When its machine shuts down, a node from `tpunb up` ends at once, and its runs can't save.",
)
RAY_FREE_RESOURCES = Hook(
    "Ray's free resources",
    "Ray",
    ("ray._private.state:available_resources_per_node",),
    "No slice can be reserved.",
)
RAY_DRAINING = Hook(
    "Ray's draining nodes",
    "Ray",
    ("ray._private.state:state.get_draining_nodes",),
    "A run isn't told that Ray is draining its node, so it may not save in time.",
)
RAY_TEMPORARY_DIRECTORY = Hook(
    "Ray's temporary directory",
    "Ray",
    ("ray._private.node:Node.get_temp_dir_path",),
    "Neither tpunb's code nor synced code can be sent to Ray's processes, so connecting fails.",
)
RAY_AUTOSCALER = Hook(
    "Ray's test for its second autoscaler",
    "Ray",
    ("ray.autoscaler.v2.utils:is_autoscaler_v2",),
    "KubeRay can't be asked for more slices.",
)
RAY_DATA_CODE = Hook(
    "Ray Data's pickling of modules",
    "Ray",
    ("ray.data:DataContext.set_config", "ray.cloudpickle.cloudpickle:_is_registered_pickle_by_value"),
    "Ray Data's tasks can't import synced code.",
)
RAY_DATA_CONFIG = Hook(
    "Ray Train's `DataConfig`",
    "Ray",
    ("ray.train:DataConfig",),
    "`dataset_config` takes only a list of names, and no `DataConfig`.",
)
RAY_TRAIN_REPORTS = Hook(
    "Ray Train's `report`",
    "Ray",
    ("ray.train:report",),
    "What a job gives to `ray.train.report` doesn't reach its dashboard.",
)
RAY_TRAIN_WAITS = Hook(
    "Ray Train's waits",
    "Ray",
    ("ray.train:report", "ray.train.collective:barrier", "ray.train.collective:broadcast_from_rank_zero"),
    "A job hangs if only some of its workers report or wait at a barrier.",
)

# IPython, its kernel and widgets

HOST_SHELL = Hook(
    "IPython's handling of output and errors",
    "IPython",
    ("IPython.core.formatters:catch_format_error", "IPython.core.events:EventManager.trigger"),
    "Workers may keep all printed text in memory, and take an error in a `repr` for the cell's own.",
)
CELL_LINES = Hook(
    "IPython's frame of a cell",
    "IPython",
    ("IPython.core.interactiveshell:InteractiveShell.run_cell_async",),
    "Tracebacks from the hosts lack the cell's number, and count lines from below the magic.",
)
DEBUG_MAGIC = Hook(
    "IPython's debugger",
    "IPython",
    ("IPython.core.interactiveshell:InteractiveShell.debugger",),
    "After an error on the hosts, `%debug` opens tpunb's frames. `%tpu_debug` still works.",
)
KERNEL_HELP = Hook(
    "ipykernel's help and completion",
    "ipykernel",
    ("ipykernel.ipkernel:IPythonKernel.do_inspect", "ipykernel.ipkernel:IPythonKernel.do_complete"),
    "Shift+Tab doesn't know the hosts' names.",
)
SHELL_STREAM = Hook(
    "ipykernel's shell stream",
    "ipykernel",
    ("ipykernel.kernelbase:Kernel.shell_stream",),
    "Live views and the Stop button don't answer while a cell is running.",
)
WIDGET_PROXY = Hook(
    "ipywidgets' messages",
    "ipywidgets",
    ("ipywidgets.widgets.widget:_remove_buffers", "ipywidgets:Widget._send", "ipywidgets:Widget._handle_custom_msg"),
    "Widgets that are made on the hosts don't appear.",
)
COMM = Hook(
    "comm's `create_comm`",
    "comm",
    ("comm:create_comm",),
    "Widgets that are made on the hosts show only as text.",
)
KERNEL_COMM = Hook(
    "ipykernel's `create_comm`",
    "ipykernel",
    ("ipykernel.ipkernel:IPythonKernel",),
    "Once a cell has imported ipykernel, widgets that are made on the hosts show only as text.",
)
OUTPUT_WIDGET = Hook(
    "ipywidgets' `Output`",
    "ipywidgets",
    ("ipywidgets.widgets.widget_output:Output",),
    "An `Output` widget on the hosts captures nothing.",
)
TQDM = Hook(
    "tqdm's notebook bars",
    "tqdm",
    ("tqdm.notebook:tqdm_notebook",),
    "Where no widget can be shown, `tqdm.notebook` draws no bar.",
)

# torch_xla and Transformers

XLA_TENSORS = Hook(
    "torch_xla's tensors and runtime",
    "torch_xla",
    (
        "torch_xla:_XLAC._xla_get_runtime_devices",
        "torch_xla:_XLAC._get_xla_sharding_spec",
        "torch_xla:_XLAC._get_xla_op_sharding",
        "torch_xla:_XLAC._xla_mark_sharding",
        "torch_xla:_XLAC._get_tensors_handle",
        "torch_xla:_XLAC._check_tensor_need_materialization",
        "torch_xla:_XLAC._get_xla_tensors_hlo",
        "torch_xla:_XLAC._get_ir_debug",
        "torch_xla:_XLAC._set_ir_debug",
        "torch_xla._internal.pjrt:initialize_multiprocess",
        "torch_xla.core.xla_model:_maybe_convert_to_cpu",
        "torch.utils._pytree:tree_map",
    ),
    "Workers with torch_xla don't start.",
)
XLA_CHECKPOINTS = Hook(
    "torch's distributed checkpoints",
    "torch_xla",
    (
        "torch.distributed.checkpoint._fsspec_filesystem:FsspecWriter",
        "torch_xla.experimental.distributed_checkpoint._helpers:_sharded_cpu_state_dict",
    ),
    "Checkpoints fail with torch_xla.",
)
XLA_GRAPHS = Hook(
    "torch_xla's `sync`",
    "torch_xla",
    ("torch_xla:_XLAC._xla_step_marker", "torch_xla:_XLAC._get_graph_hash", "torch_xla:_XLAC._get_xla_tensors_text"),
    "Under SPMD, hosts whose steps have different graphs hang.",
    guard_needs=True,
)
XLA_GLOO = Hook(
    "torch_xla's collectives",
    "torch_xla",
    ("torch.distributed._functional_collectives:all_reduce", "torch_xla.core.xla_model:all_reduce"),
    "A simulation of several processes with torch_xla doesn't start.",
)
XLA_SHARDED_GRADIENTS = Hook(
    "torch_xla's `reduce_gradients`",
    "torch_xla",
    ("torch_xla.core.xla_model:reduce_gradients",),
    "Workers with `--per-chip` refuse to start, as FSDP v1 would average the gradients of different weights.",
)
XLA_BARRIERS = Hook(
    "torch_xla's `optimization_barrier_`",
    "torch_xla",
    ("torch_xla.core.xla_model:optimization_barrier_",),
    "Under FSDP v1, a lookup by a vector of indices aborts the worker.",
)
XLA_JAX_IMPORTS = Hook(
    "torch_xla's imports of JAX",
    "torch_xla",
    ("torch_xla.distributed.spmd.xla_sharding:maybe_get_torchax", "torch_xla.debug.profiler:maybe_get_jax"),
    "torch_xla imports JAX and torchax, which breaks pinned memory and the memory statistics.",
)
XLA_LOADER = Hook(
    "torch_xla's loader",
    "torch_xla",
    ("torch_xla.distributed.parallel_loader:ParallelLoader._loader_worker",),
    "An error in the data of an `MpDeviceLoader` looks like the data's end.",
)
XLA_PREEMPTION = Hook(
    "torch_xla's notice of preemption",
    "torch_xla",
    (
        "torch_xla:_XLAC._sync_point_reached",
        "torch_xla:_XLAC._activate_preemption_sync_manager",
        "torch_xla:_XLAC._deactivate_preemption_sync_manager",
    ),
    "torch_xla's own `CheckpointManager` doesn't save at a preemption.",
)
XLA_SCRIPTS = Hook(
    "torch_xla's start of processes",
    "torch_xla",
    ("torch_xla:launch", "torch_xla.distributed.xla_multiprocessing:spawn"),
    "`%tpu_run` fails with torch_xla.",
)
XLA_PROFILER = Hook(
    "torch_xla's profiler",
    "torch_xla",
    (
        "torch_xla:_XLAC.profiler.TslProfilerSessionWrapper",
        "torch_xla:_XLAC.profiler.TraceMe",
        "torch_xla.debug.profiler:_profile_state",
    ),
    "`%tpu_profile` fails with torch_xla.",
)
TRAINER = Hook(
    "Transformers' `Trainer`",
    "Transformers",
    (
        "transformers.trainer:Trainer._wrap_model",
        "transformers.trainer:Trainer._load_from_checkpoint",
        "transformers.trainer:Trainer._load_optimizer_and_scheduler",
    ),
    "`TrainerCallback` refuses a `Trainer` that uses XLA's FSDP.",
)

ALL = tuple(value for value in tuple(globals().values()) if isinstance(value, Hook))
