"""Shows listeners every launch of the programs that they follow, with its arguments and its outputs.

JAX launches a program along one of two paths. The first call takes the Python path, which `_execute` wraps. Later calls
take the fast path, which `fast_path.py` hooks.
"""

from __future__ import annotations

import bisect
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import jax
import numpy as np

from tpunb.backends.jax import arrays, private
from tpunb.backends.jax.hooks import fast_path
from tpunb.backends.jax.hooks.followers import Follower, Needs, Results, Stage
from tpunb.process import hooks
from tpunb.process.patches import Hook, Patches

# Is given JAX's `MeshExecutable` and its `ExecuteReplicated`, which is the object that launches it.
Follow = Callable[[Any, Any], Follower | None]


class _Listener(NamedTuple):
    stage: Stage
    follow: Follow
    hook: Hook


_listeners: list[_Listener] = []
_followers: weakref.WeakKeyDictionary[Any, tuple[Follower, ...]] = weakref.WeakKeyDictionary()  # by call
_asking = threading.Lock()
_calls: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by the id of their XLA executable
_NOT_LAUNCHING = ("take_or_shard", "_unsafe_call", "_ask")


def listen(stage: Stage, follow: Follow, hook: Hook) -> None:
    """Has `follow` asked once about each program, before its first launch. If it raises, `hook` has failed."""
    bisect.insort(_listeners, _Listener(stage, follow, hook), key=lambda listener: listener.stage)


def is_launching(frame: FrameType) -> bool:
    code = frame.f_code
    is_ours = code.co_filename in (__file__, fast_path.__file__)
    return code.co_name == "cc_shard_arg" or (is_ours and code.co_name not in _NOT_LAUNCHING)


def caller() -> FrameType | None:
    """The frame that stays where it is for as long as the present launch takes. A follower may ask in `before`."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "take" and frame.f_code is not _execute.__code__:
        frame = frame.f_back
    while frame and frame.f_code.co_name in ("take", "take_or_shard", "cc_shard_arg"):
        frame = frame.f_back
    return frame


def plain_array(value: Any) -> Any:
    """The array inside a `jax.Ref`, a PRNG key or an unreduced array. Any other value stays as it is."""
    if type(value) is jax.Ref:
        value = arrays.contents(value)
    return private.key_data(value) if arrays.is_array(value) and arrays.is_key(value) else private.stacked_terms(value)


def results_of(values: Sequence[Any], changed_refs: Sequence[Any] = ()) -> Results:
    return Results(values, [one for one in map(plain_array, (*values, *changed_refs)) if arrays.is_array(one)])


@functools.cache
def install() -> bool:
    """Call it once JAX has started. Without the hook on the fast path, followed programs keep to the Python path."""
    if not hooks.JAX_LAUNCH.install(_patch_python_path):
        return False
    hooks.JAX_FAST_PATH.install(_patch_fast_path)
    return True


def _patch_python_path(patches: Patches) -> None:
    from jax._src.interpreters import pxla

    build = pxla.MeshExecutable.unsafe_call.fget
    patches.replace(pxla.MeshExecutable, "unsafe_call", property(functools.partial(_unsafe_call, build)))
    patches.wrap(pxla.ExecuteReplicated, "__call__", _execute)
    patches.wrap(pxla, "MeshExecutableFastpathData", _fast_path_data)
    _try_out()


def _patch_fast_path(patches: Patches) -> None:
    fast_path.install(patches)
    patches.replace(fast_path, "is_on", True)
    _try_out()


def _unsafe_call(build: Any, executable: Any) -> Any:
    call = build(executable)
    if call not in _followers:
        with _asking:
            if call not in _followers:
                answers = [_ask(listener, executable, call) for listener in _listeners]
                _followers[call] = tuple(follower for follower in answers if follower)
    return call


def _ask(listener: _Listener, executable: Any, call: Any) -> Follower | None:
    try:
        return listener.follow(executable, call)
    except Exception as error:
        if listener.hook.guard_needs:  # a launch without a vote would hang the hosts that wait for one
            raise
        listener.hook.fail(error)
        return None


def _execute(original: Any, call: Any, *args: Any) -> Any:
    _calls[id(call.xla_executable)] = call
    if not (followers := _followers.get(call)):
        return original(call, *args)
    used = [arg for position, arg in enumerate(args) if position in call.kept_var_idx]
    used += call.mut.in_mut if call.mut else []

    def run() -> Results:
        with fast_path.placing_arguments():
            values = original(call, *args)
        changed = [used[position] for position in (call.mut.out_mut if call.mut else ()) if position is not None]
        return results_of(values, changed)

    launch: Callable[[], Results] = run
    for follower in reversed(followers):
        launch = functools.partial(follower.surround, used, launch)
    return launch().values


def _fast_path_data(create: Any, *args: Any, **kwargs: Any) -> Any:
    """JAX makes this after a launch along the Python path. None sends later calls that way too."""
    data = create(*args, **kwargs)
    if (call := _calls.get(id(data.xla_executable))) is None:
        return None
    if not (followers := _followers.get(call)):
        return data
    for follower in followers:
        follower.output_tree = data.out_pytree_def
    needs = max(follower.needs for follower in followers)
    lacks_a_tap = needs is not Needs.OUTPUTS and not data.in_device_local_layouts
    if not fast_path.is_on or needs is Needs.PYTHON_PATH or lacks_a_tap:
        return None
    return fast_path.FastCall(followers, data.out_pytree_def).hook(data, needs)


class _Refused(Exception):
    pass


class _Trial(Follower):
    """Notes whether each launch is given the output of the one before, and refuses every third."""

    needs = Needs.ARGUMENTS

    def __init__(self) -> None:
        self.chained: list[bool] = []
        self.output: Any = None

    def before(self, arguments: Sequence[Any]) -> None:
        self.chained.append(arguments[0] is self.output)
        if len(self.chained) % 3 == 0:
            raise _Refused

    def after(self, token: None, outputs: Sequence[Any]) -> None:
        self.output = outputs[0]


def _try_out() -> None:
    """Proves on this host's own device that launches are seen and can be refused, also if compiled ahead of time."""
    trial, others = _Trial(), _listeners[:]
    _listeners[:] = [_Listener(Stage.GUARD, lambda *_: trial, hooks.JAX_LAUNCH)]
    try:
        double = jax.jit(lambda x: x + x, donate_argnums=0)
        x = jax.device_put(np.ones(2, np.float32), jax.local_devices()[0])
        for function in (double, double.lower(x).compile()):
            try:
                for _ in range(3):
                    x = function(x)
            except _Refused:
                continue
    finally:
        _listeners[:] = others
    if trial.chained != [False, *[True] * 5] or np.asarray(x).tolist() != [16, 16]:
        raise RuntimeError("A trial program's launches were not all seen, or could not be refused.")
