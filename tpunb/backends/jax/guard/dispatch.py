"""Shows the guard every launch of a program that spans hosts, with its arguments, and stamps its outputs.

JAX launches a program along one of two paths. The first call of a jitted function takes the Python path, which
`_execute` wraps. That call leaves data for the fast path, which is in C++ and takes the later calls. `_FastCall`
changes that data, so that the fast path hands over the arguments before the launch and the outputs after it.
"""

from __future__ import annotations

import functools
import itertools
import sys
import threading
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import jax

from tpunb.backends.jax import arrays
from tpunb.backends.jax.guard import stamps
from tpunb.backends.jax.guard.failures import Callbacks
from tpunb.backends.jax.guard.programs import Programs, type_name
from tpunb.guard.guard import Guard
from tpunb.guard.origins import Kind, Maker, Origin
from tpunb.guard.votes import Program
from tpunb.process.patches import Patches


def is_launching(frame: FrameType) -> bool:
    name = frame.f_code.co_name
    return name == "cc_shard_arg" or (frame.f_code.co_filename == __file__ and name not in _NOT_LAUNCHING)


_NOT_LAUNCHING = ("take_or_shard", "_create_cpp_call")


class Dispatch:
    def __init__(self, guard: Guard, programs: Programs, builders: stamps.Builders, patches: Patches) -> None:
        from jax._src import pjit
        from jax._src.interpreters import pxla

        self.guard, self.builders = guard, builders
        self.keep_fast_path = True
        self._programs = programs
        patches.wrap(pxla.ExecuteReplicated, "__call__", self._execute)
        patches.wrap(pxla.MeshExecutable, "create_cpp_call", self._create_cpp_call)
        patches.wrap(pjit, "_get_fastpath_data", self._fastpath_data)
        take, take_or_shard = _tapping(pxla.cc_shard_arg, pxla.shard_args)
        patches.replace(pxla, "cc_shard_arg", take)
        patches.replace(pxla, "shard_args", take_or_shard)

    def _execute(self, original: Any, call: Any, *args: Any) -> Any:
        program = self._programs.describe(call, args)
        if program is None:
            return original(call, *args)
        used = [arg for position, arg in enumerate(args) if position in call.kept_var_idx]
        used += call.mut.in_mut if call.mut else []
        changed = [used[position] for position in (call.mut.out_mut if call.mut else ()) if position is not None]
        callbacks = Callbacks(self.guard, program, call.keepalive)
        maker = self.guard.before_launch(program, [_checked_origin(arg) for arg in used], sys._getframe(1))
        try:
            with self.builders.ignoring():
                outputs = original(call, *args)
        finally:
            self.guard.after_launch()
        results = [array for array in map(stamps.plain_array, (*outputs, *changed)) if arrays.is_array(array)]
        stamps.stamp(results, maker)
        try:
            callbacks.confirm(results)
        except BaseException:
            # The caller gets no outputs, but the program has also written to its refs. Those must pass for nothing.
            stamps.stamp(results, Maker(Kind.COMPUTED, f"a failed {program.what}", maker.site, jax.process_index() + 1))
            raise
        return outputs

    def _create_cpp_call(self, original: Any, executable: Any, *args: Any, **kwargs: Any) -> Any:
        """Keeps programs that were compiled ahead of time on the Python path. They have a fast path of their own."""
        return None if self._programs.spans_hosts(executable.unsafe_call) else original(executable, *args, **kwargs)

    def _fastpath_data(self, original: Any, executable: Any, out_tree: Any, args: Any, *rest: Any) -> Any:
        data = original(executable, out_tree, args, *rest)
        if data is None or (program := self._programs.describe(executable.unsafe_call, args)) is None:
            return data
        # None sends later calls along the Python path, which is slower and sees everything.
        if not self.keep_fast_path or not data.in_device_local_layouts or executable.unsafe_call.has_host_callbacks:
            return None
        try:
            return _FastCall(self, program, data.out_pytree_def).hook(data)
        except (AttributeError, TypeError):
            return None


class _FastCall(threading.local):
    """Follows the calls of one program along the fast path. Each thread sees its own call."""

    def __init__(self, dispatch: Dispatch, program: Program, output_tree: Any) -> None:
        self.dispatch, self.program, self.output_tree = dispatch, program, output_tree
        self.arguments: list[Origin] = []
        self.maker: Maker | None = None

    def hook(self, data: Any) -> Any:
        from jax._src import tree_util

        layouts = data.in_device_local_layouts
        tap_for = functools.cache(functools.partial(_Tap, self))  # most arguments can share one, which is quicker
        taps = [tap_for(layout, place == 0, place == len(layouts) - 1) for place, layout in enumerate(layouts)]
        _, outputs = tree_util.dispatch_registry.flatten(_Outputs(self, [0] * len(data.out_avals)))
        return data._replace(in_device_local_layouts=taps, out_pytree_def=outputs)

    def finish(self, outputs: Sequence[Any]) -> Any:
        self.dispatch.guard.after_launch()
        assert self.maker
        stamps.stamp(outputs, self.maker)
        return self.output_tree.unflatten(outputs)


class _Tap:
    """Takes the place of one argument's layout.

    It matches no array's layout, so the fast path gives the argument to Python to be put right. It does that for each
    argument in turn just before it launches. So the last tap can vote, and a refusal leaves every buffer as it was.
    """

    __slots__ = "_to_xla_layout", "call", "is_first", "is_last", "layout"

    def __init__(self, call: _FastCall, layout: Any, is_first: bool, is_last: bool) -> None:
        from jax._src.lib import xla_client

        self.call, self.layout, self.is_first, self.is_last = call, layout, is_first, is_last
        # It is called for every argument of every launch, so it has no Python frame.
        self._to_xla_layout = functools.partial(next, itertools.repeat(xla_client.Layout([1, 1])))


class _Outputs:
    """Takes the place of a program's tree of outputs. The fast path calls `finish` when it rebuilds this node."""

    def __init__(self, call: _FastCall, leaves: list[Any]) -> None:
        self.call, self.leaves = call, leaves


jax.tree_util.register_pytree_node(_Outputs, lambda outputs: (outputs.leaves, outputs.call), _FastCall.finish)


def _tapping(shard_arg: Callable[..., Any], shard_args: Callable[..., Any]) -> tuple[Any, Any]:
    """Wraps JAX's two functions that shard arguments, so that they know a tap.

    Both are needed, since a function that was jitted earlier holds the first as it was, and that calls the second.
    """

    @functools.wraps(shard_arg)
    def take(value: Any, sharding: Any, tap: Any) -> Any:
        if type(tap) is not _Tap:
            return shard_arg(value, sharding, tap)
        call, origin = tap.call, getattr(value, stamps.ORIGIN, None)
        if origin is None or tap.layout is not None or value.is_deleted():
            origin = _checked_origin(value)
            with call.dispatch.builders.ignoring():
                value = shard_arg(value, sharding, tap.layout)
        if tap.is_first:
            call.arguments = [origin]
        else:
            call.arguments.append(origin)
        if tap.is_last:
            call.maker = call.dispatch.guard.before_launch(call.program, call.arguments, _caller())
            call.arguments = []
        return value

    @functools.wraps(shard_args)
    def take_or_shard(shardings: Any, layouts: Any, copies: Any, args: Any, *rest: Any, **options: Any) -> Any:
        if layouts and type(layouts[0]) is _Tap:
            return [take(args[0], shardings[0], layouts[0])]
        return shard_args(shardings, layouts, copies, args, *rest, **options)

    return take, take_or_shard


def _caller() -> FrameType | None:
    """The frame that has called a jitted function, as seen from its last tap."""
    frame = sys._getframe(1).f_back
    while frame and frame.f_code.co_name in ("take_or_shard", "cc_shard_arg"):
        frame = frame.f_back
    return frame


def _checked_origin(value: Any) -> Origin:
    """An argument that fails on one host must do so before the other hosts are told to launch."""
    array = stamps.plain_array(value)
    if arrays.is_array(array) and array.is_deleted():  # JAX 0.10's fast path would crash the process on CPU
        raise RuntimeError(f"Array has been deleted with shape={type_name(array)}.")
    return stamps.origin_of(value)
