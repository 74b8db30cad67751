"""Every use of a private JAX name. The guard's hooks are tried at connect, and fall back if they fail."""

from __future__ import annotations

import contextlib
import functools
import gc
import hashlib
import itertools
import math
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import jax
import numpy as np

from tpunb.guard.votes import Program, as_group

BeforeLaunch = Callable[[Program], None]
# From this version, hosts whose executables differ only in their source locations hang in a collective.
_FINGERPRINTS_MUST_MATCH = jax.__version_info__ >= (0, 11)


def bind_cpu_collectives(ip: str) -> None:
    """Has Gloo listen on the node's address. Left alone, it picks whatever the hostname resolves to."""
    from jax._src.lib import _jax

    create = _jax.make_gloo_tcp_collectives
    _jax.make_gloo_tcp_collectives = lambda **options: create(**{"hostname": ip} | options)


def key_data(key: Any) -> Any:
    """Does what `jax.random.key_data` does, without tracing a program."""
    return key._base_array


def ref_buffer(ref: Any) -> Any:
    """The array inside a `jax.Ref`. Reading it as `ref[...]` would launch a program."""
    return ref._refs._buf


def key_impl(key: Any) -> Any:
    """The implementation of a PRNG key. `jax.random.key_impl` doesn't take abstract keys."""
    return key.dtype._impl


def live_bytes() -> int | None:
    """The size of this process's arrays. It touches no buffer, so it is safe while another thread donates one."""
    with contextlib.suppress(AttributeError, TypeError, RuntimeError):  # one was deleted between two lines
        arrays = jax.live_arrays()
        views = set()  # an array's shards are live arrays too
        for array in arrays:
            if len(array.sharding.device_set) > 1 and array.sharding.addressable_devices and not array.is_deleted():
                parts = [*array._arrays, *([array._fully_replicated_shard()] if array.is_fully_replicated else [])]
                views |= set(map(id, parts))
        return sum(
            math.prod(a.sharding.shard_shape(a.shape)) * a.dtype.itemsize * len(a.sharding.addressable_devices)
            for a in arrays
            if id(a) not in views
        )
    return None


def is_launching(frame: FrameType) -> bool:
    name = frame.f_code.co_name
    return name == "cc_shard_arg" or (
        frame.f_code.co_filename == __file__ and name not in ("_compile", "patched", "check_or_shard")
    )


class _VotingLayout:
    """Takes the place of one input's layout in JAX's C++ dispatch.

    That code asks it for the layout on every call, once it has checked the arguments and before it
    launches. So the vote costs nothing per array, and a refusal leaves every buffer as it was.
    """

    def __init__(self, layout: Any, vote: Callable[[], None]) -> None:
        self._layout, self._vote = layout, vote

    def _to_xla_layout(self, dtype: Any) -> Any:
        self._vote()
        return self._layout


class _CheckingLayout:
    """A layout that matches no input. So C++ dispatch hands the input to `shard_args`, where a hook checks it."""

    def __init__(self, vote: Callable[[], None] | None = None) -> None:
        from jax._src.lib import xla_client

        self.vote = vote
        # It is called for every input of every launch, so it has no Python frame.
        self._to_xla_layout = functools.partial(next, itertools.repeat(xla_client.Layout([1, 1])))


class LaunchHooks:
    """Patches JAX so that `before_launch` is called before every launch of a program that spans hosts."""

    def __init__(self, before_launch: BeforeLaunch) -> None:
        from jax._src import pjit
        from jax._src.interpreters import pxla

        self.before_launch = before_launch
        self.keep_fast_path = True
        self.treat_local_as_spanning = False  # lets the self-test run on this host alone
        self._programs: weakref.WeakKeyDictionary[Any, Program | None] = weakref.WeakKeyDictionary()
        self._digests: weakref.WeakKeyDictionary[Any, bytes] = weakref.WeakKeyDictionary()
        # There, C++ dispatch takes an array that was donated earlier, and crashes the process.
        self._check_inputs = jax.__version_info__ < (0, 11) and jax.default_backend() == "cpu"
        self._undo: list[tuple[Any, str, Any]] = []
        self._rank, self._world_size = jax.process_index(), jax.process_count()
        try:
            self._patch(pxla.MeshComputation, "compile", self._compile)
            self._patch(pxla.ExecuteReplicated, "__call__", self._execute)
            self._patch(pxla.MeshExecutable, "create_cpp_call", self._create_cpp_call)
            self._patch(pjit, "_get_fastpath_data", self._fastpath_data)
            if self._check_inputs:
                self._undo += [(pxla, name, getattr(pxla, name)) for name in ("cc_shard_arg", "shard_args")]
                pxla.cc_shard_arg, pxla.shard_args = _checking(pxla.cc_shard_arg, pxla.shard_args)
        except AttributeError:
            self.remove()
            raise
        if _FINGERPRINTS_MUST_MATCH:
            jax.config.update("jax_traceback_in_locations_limit", 0)

    def _patch(self, owner: Any, name: str, hook: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        self._undo.append((owner, name, original))

        @functools.wraps(original)  # so that jitted functions, which refer to some of these, still pickle
        def patched(*args: Any, **kwargs: Any) -> Any:
            return hook(original, *args, **kwargs)

        setattr(owner, name, patched)

    def remove(self) -> None:
        while self._undo:
            setattr(*self._undo.pop())

    def _spans_hosts(self, devices: Any) -> bool:
        return self.treat_local_as_spanning or any(device.process_index != self._rank for device in devices)

    def _compile(self, original: Any, computation: Any, *args: Any, **kwargs: Any) -> Any:
        devices = computation._device_list
        if computation._executable is not None or (devices is not None and not self._spans_hosts(devices)):
            return original(computation, *args, **kwargs)
        # Not the executable's fingerprint, which misses device order and includes source locations.
        digest = hashlib.blake2b(computation.stablehlo().operation.get_asm(enable_debug_info=False).encode())
        digest.update(repr((computation._compiler_options_kvs, args, kwargs.get("compiler_options"))).encode())
        for constant in computation.const_args:
            if getattr(constant, "is_fully_addressable", True):
                is_key = jax.dtypes.issubdtype(constant.dtype, jax.dtypes.prng_key)
                digest.update(np.asarray(key_data(constant) if is_key else constant).tobytes())
        executable = original(computation, *args, **kwargs)
        build, identity = executable.build_unsafe_call, digest.digest()

        def build_and_remember() -> Any:
            call = build()
            self._digests[call] = identity
            return call

        executable.build_unsafe_call = build_and_remember
        return executable

    def _program(self, call: Any) -> Program | None:
        """Describes a launch for the guard. Gives None if it needs no vote: a local program, or other ranks'."""
        if call not in self._programs:
            self._programs[call] = self._identify(call)
        return self._programs[call]

    def _identify(self, call: Any) -> Program | None:
        shardings = [*call.out_handler.out_shardings, *call.in_handler.in_shardings]
        devices = max((s._device_assignment for s in shardings), key=len, default=())
        ranks = tuple(sorted({device.process_index for device in devices}))
        if self._rank not in ranks or not self._spans_hosts(devices):
            return None
        digest = hashlib.blake2b(repr([device.id for device in devices]).encode(), digest_size=16)
        digest.update(self._digests.get(call, b""))
        if _FINGERPRINTS_MUST_MATCH or call not in self._digests:  # one that was deserialised has no digest
            digest.update(call.xla_executable.fingerprint or b"")
        name = call.name[4:-1] if call.name.startswith("jit(") else call.name
        return Program(as_group(ranks, self._world_size), digest.digest(), name.lstrip("_"))

    def _execute(self, original: Any, call: Any, *args: Any) -> Any:
        program = self._program(call)
        if program is None:
            return original(call, *args)
        # An argument that fails on one host must do so before its peers are told to launch.
        for position, arg in enumerate(args):
            if position in call.kept_var_idx and isinstance(arg, jax.Array) and arg.is_deleted():
                raise _deleted(arg)
        self.before_launch(_with_arguments(program, args))
        return original(call, *args)

    def _create_cpp_call(self, original: Any, executable: Any, *args: Any, **kwargs: Any) -> Any:
        return None if self._program(executable.unsafe_call) else original(executable, *args, **kwargs)

    def _fastpath_data(self, original: Any, executable: Any, out_tree: Any, args: Any, *rest: Any) -> Any:
        data = original(executable, out_tree, args, *rest)
        if data is None or (program := self._program(executable.unsafe_call)) is None:
            return data
        if not self.keep_fast_path:
            return None
        try:
            return self._with_vote(data, args, _with_arguments(program, args))
        except (AttributeError, TypeError):
            return None  # the Python path, which is slower and guarded

    def _with_vote(self, data: Any, args: Any, program: Program) -> Any:
        everything = (*data.const_args, *args)
        kept = [arg for arg, is_kept in zip(everything, data.kept_var_bitvec) if is_kept]
        layouts = list(data.in_device_local_layouts)
        usable = [
            position
            for position, arg in enumerate(kept)
            if type(arg).__name__ == "ArrayImpl" and layouts[position] is None
            if arg.committed and self._spans_hosts(arg.sharding.device_set)
        ]
        if not usable:
            return None

        def vote() -> None:
            self.before_launch(program)

        last = usable[-1]  # so that the others are checked and transferred before the vote
        if self._check_inputs:
            checking = _CheckingLayout()
            for position in usable:
                layouts[position] = checking
            layouts[last] = _CheckingLayout(vote)
        else:
            layouts[last] = _VotingLayout(data.xla_executable.get_parameter_layouts()[last]._xla_layout(), vote)
        return data._replace(in_device_local_layouts=layouts)


def _checking(shard_arg: Callable[..., Any], shard_args: Callable[..., Any]) -> tuple[Any, Any]:
    """Wraps JAX's two functions that shard arguments, so that they check an input and vote.

    Both are needed, since a function that was jitted earlier holds the first as it was.
    """

    @functools.wraps(shard_arg)
    def check(array: Any, sharding: Any, layout: Any) -> Any:
        if type(layout) is not _CheckingLayout:
            return shard_arg(array, sharding, layout)
        if array.is_deleted():
            raise _deleted(array)
        if layout.vote:
            layout.vote()
        return array

    @functools.wraps(shard_args)
    def check_or_shard(shardings: Any, layouts: Any, copies: Any, args: Any, *rest: Any, **options: Any) -> Any:
        if layouts and type(layouts[0]) is _CheckingLayout:
            return [check(args[0], None, layouts[0])]
        return shard_args(shardings, layouts, copies, args, *rest, **options)

    return check, check_or_shard


def _deleted(array: Any) -> RuntimeError:
    return RuntimeError(f"Array has been deleted with shape={_type_name(array)}.")


def _type_name(arg: Any) -> str:
    return f"{getattr(arg, 'dtype', type(arg).__name__)}[{','.join(map(str, getattr(arg, 'shape', ())))}]"


def _with_arguments(program: Program, args: Any) -> Program:
    shown = [_type_name(arg) for arg in args[:3]] + ([f"… {len(args) - 3} more"] if len(args) > 3 else [])
    return Program(program.ranks, program.identity, f"{program.what}({', '.join(shown)})")


def devices_of(program: Any) -> list[Any]:
    """The devices of a lowered or a compiled program, in the order of its partitions."""
    if isinstance(program, jax.stages.Lowered):
        return list(program._lowering._device_list or ())
    return list(program._executable._unloaded_executable.device_list)


def pretend_devices(devices: list[Any]) -> None:
    """Has JAX's mesh builders, and the user's code, take these for the default backend's devices."""
    from jax._src import xla_bridge

    real = xla_bridge.devices
    local = [device for device in devices if device.process_index == 0]
    jax.devices = xla_bridge.devices = lambda backend=None: list(devices) if backend in (None, "tpu") else real(backend)
    jax.device_count = lambda backend=None: len(jax.devices(backend))
    jax.local_device_count = lambda backend=None: len(local)
    jax.process_count = lambda backend=None: len(devices) // len(local)
    jax.default_backend = lambda: "tpu"


def is_tracing() -> bool:
    from jax._src import core

    return not core.trace_state_clean()


def kubernetes_detector() -> Any:
    from jax._src.clusters import K8sCluster

    return K8sCluster


def pytree_functions(kind: type) -> tuple[Any, Any] | None:
    """The functions that flatten and rebuild a registered class. None if it isn't registered."""
    # From JAX 0.12.2 only the C++ registry has them. It shows the garbage collector each class twice, and then either
    # those two functions or the names of a dataclass's fields.
    held = gc.get_referents(jax.tree_util.default_registry)
    start = next((n + 2 for n, pair in enumerate(itertools.pairwise(held)) if pair[0] is kind is pair[1]), None)
    if start is None:
        return None
    if held[start:] and not isinstance(held[start], str | type):
        return held[start], held[start + 1]
    return _dataclass_functions(kind, list(itertools.takewhile(lambda name: isinstance(name, str), held[start:])))


def _dataclass_functions(kind: type, fields: list[str]) -> tuple[Any, Any]:
    """The functions that flatten and rebuild a registered dataclass. `fields` has its children first."""
    blank: Any = object.__new__(kind)
    for name in fields:
        object.__setattr__(blank, name, None)
    count = len(jax.tree_util.default_registry.flatten_one_level(blank)[0])

    def flatten(value: Any) -> tuple[tuple, tuple]:
        parts = tuple(getattr(value, name) for name in fields)
        return parts[:count], parts[count:]

    def rebuild(static: tuple, children: Any) -> Any:
        return kind(**dict(zip(fields, (*children, *static))))

    return flatten, rebuild


def reduce_jitted(value: Any) -> Any:
    """Pickles a jitted function so that it can still be lowered, which its own pickle can't. Gives None for others."""
    return (_rejit, (value._fun, value._jit_info)) if type(value).__name__ == "PjitFunction" else None


def _rejit(function: Any, options: Any) -> Any:
    from jax._src import pjit

    return pjit._cpp_pjit(function, options)
