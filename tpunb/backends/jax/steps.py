"""Tells of each launch of a jitted, pmapped or shard-mapped function, also on one host. JAX's own are left out."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax

from tpunb.backends.capabilities import Launched, OnLaunch
from tpunb.backends.jax import arrays, private, traits
from tpunb.backends.jax.hooks import launching
from tpunb.backends.jax.hooks.followers import Follower, Results, Stage
from tpunb.backends.jax.memory import in_transit
from tpunb.process import frames, hooks
from tpunb.process.patches import Patches

frames.never_interrupt(__file__)
_NOT_THE_USERS = (os.path.dirname(jax.__file__) + os.sep, frames.PACKAGE)
_PMAP_FILE = inspect.unwrap(jax.pmap).__code__.co_filename
_Type = tuple[tuple[int, ...], int]  # a shape, and the bytes of an element


class _Thread(threading.local):
    on_launch: OnLaunch | None = None
    unfinished: _Step | None = None  # a pmap that has yet to make this host's arrays of its outputs


_thread = _Thread()
loop_launched_at: float | None = None  # when the latest program with a loop in it was launched, by `perf_counter`


@functools.cache
def install() -> None:
    """It follows every program from the start, as a run's step may have been launched by an earlier cell."""
    hooks.JAX_SCRIPT_STEPS.install(lambda _: launching.listen(Stage.OBSERVER, _follow, hooks.JAX_SCRIPT_STEPS))
    hooks.JAX_PMAP.install(_patch_pmap)
    hooks.JAX_TRAITS.install(traits.patch)
    hooks.JAX_SHARD_MAP.install(_patch_shard_map)


@contextlib.contextmanager
def watching(on_launch: OnLaunch) -> Iterator[None]:
    outer, _thread.on_launch = _thread.on_launch, on_launch
    in_transit.release()
    try:
        yield
    finally:
        _thread.on_launch = outer
        in_transit.release()


class _Other(Follower):
    def before(self, arguments: Sequence[Any]) -> None:
        if _thread.on_launch:
            in_transit.release()


class _Step(_Other):
    def __init__(self, program: Launched, is_rewrapped: bool, loops: bool) -> None:
        self._program, self._is_rewrapped, self._donates, self._loops = program, is_rewrapped, False, loops

    def surround(self, arguments: Sequence[Any], launch: Callable[[], Results]) -> Results:
        self.before(arguments)
        self._note_time()  # now, as the launch may return only when the program has ended
        results = launch()
        self._donates = any(type(one) is private.array_type() and one.is_deleted() for one in arguments)
        self._finish(results.arrays)
        return results

    def after(self, token: None, outputs: Sequence[Any]) -> None:
        self._note_time()
        self._finish(outputs)

    def _note_time(self) -> None:
        global loop_launched_at
        if self._loops and self._program.trains:
            loop_launched_at = time.perf_counter()

    def _finish(self, outputs: Sequence[Any]) -> None:
        if self._is_rewrapped:
            _thread.unfinished = self
        else:
            self.tell(outputs, functools.partial(self._rebuild, outputs))

    def tell(self, outputs: Sequence[Any], result: Callable[[], Any]) -> None:
        if on_launch := _thread.on_launch:
            on_launch(self._program, outputs)
            in_transit.release()
            if self._donates and self._program.weight[0]:
                in_transit.hold(result)

    def _rebuild(self, outputs: Sequence[Any]) -> Any:
        tree = self.output_tree
        return tree.unflatten(outputs) if tree and tree.num_leaves == len(outputs) else list(outputs)


def _patch_pmap(patches: Patches) -> None:
    from jax._src import pmap

    patches.wrap(pmap, "global_array_to_host_local_array", _finish_pmap)


def _finish_pmap(make_local: Callable[..., Any], *args: Any) -> Any:
    """On several hosts, `pmap` returns other array objects than its program has given."""
    step, _thread.unfinished = _thread.unfinished, None
    result = make_local(*args)
    if step:
        step.tell(launching.results_of(jax.tree.leaves(result)).arrays, lambda: result)
    return result


def _patch_shard_map(patches: Patches) -> None:
    from jax._src import core

    patches.wrap(core.EvalTrace, "process_shard_map", _run_shard_map)


def _run_shard_map(run: Callable[..., Any], trace: Any, primitive: Any, function: Any, args: Any, **params: Any) -> Any:
    """Outside `jit`, each operation in it is a program of JAX's own. So the whole call stands for a launch."""
    result, debug = run(trace, primitive, function, args, **params), params.get("debug_info")
    if _thread.on_launch and (file := getattr(debug, "func_filename", None)) and not file.startswith(_NOT_THE_USERS):
        outputs = list(filter(arrays.is_array, result))
        _thread.on_launch(_describe(getattr(debug, "func_src_info", file), file, args, outputs), outputs)
    return result


def _follow(executable: Any, call: Any) -> Follower:
    found = traits.of(executable)
    debug = executable._all_args_info and executable._all_args_info.debug_info
    if debug and found.body and (debug.func_filename or "").startswith(_NOT_THE_USERS):  # a scan outside `jit`
        debug = found.body
    key, file = (debug.func_src_info, debug.func_filename) if debug else (None, None)
    if is_pmap := file == _PMAP_FILE:  # all have one function of JAX's, so the line that calls each stands for it
        codes = ((frame.f_code.co_filename, frame.f_lineno) for frame in frames.walk(sys._getframe()))
        key = file, _ = next((one for one in codes if not one[0].startswith(_NOT_THE_USERS)), (None, None))
    if not file or file.startswith(_NOT_THE_USERS):
        return _Other()
    program = _describe(key, file, executable.in_avals, executable.out_avals, found, is_pmap)
    return _Step(program, is_pmap and jax.process_count() > 1 and hooks.JAX_PMAP.is_on, found.loops)


def _describe(
    function: Hashable,
    file: str,
    inputs: Iterable[Any],
    outputs: Sequence[Any],
    found: traits.Traits = traits.Traits(),  # noqa: B008
    is_pmap: bool = False,
) -> Launched:
    taken = Counter(map(_type_of, inputs))
    state = taken & Counter(_type_of(one) for place, one in enumerate(outputs) if place not in found.unchanged)
    kept = taken & Counter(map(_type_of, outputs))  # frozen weights are weights too
    is_state = functools.partial(_is_among, {(shape[is_pmap:], size) for shape, size in kept}, is_pmap)
    # An evaluation may carry counters, sums and keys along.
    has_arrays = [any(math.prod(shape[is_pmap:]) > 2 for shape, _ in types) for types in (state, taken)]
    trains = found.learns or (bool(state) and has_arrays[0] == has_arrays[1])
    return Launched(
        (function, trains, found.learns),  # one function may give both the loss and its gradient
        (_bytes(state), _bytes(taken)),
        frames.is_user_file(file),
        is_state,
        trains,
        found.learns,
        found.gives_gradients,
        frozenset(taken),
        tuple(sorted(state, key=lambda one: -math.prod(one[0]) * one[1])),
    )


def _is_among(types: set[_Type], skipped_dimensions: int, array: Any) -> bool:
    shape, size = _type_of(array)
    return (shape[skipped_dimensions:], size) in types


def _type_of(aval: Any) -> _Type:
    return getattr(aval, "shape", ()), getattr(getattr(aval, "dtype", None), "itemsize", 0)


def _bytes(types: Counter[_Type]) -> int:
    return sum(math.prod(shape) * size * count for (shape, size), count in types.items())
