"""Shows followers the launches that take JAX's fast path, which is in C++ and has no hook.

The first call of a jitted function leaves data for the later ones. `FastCall` changes that data, so that the fast path
hands over the arguments before the launch and the outputs after it.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from tpunb.backends.jax.hooks.followers import Follower, Needs
from tpunb.process.patches import Patches

is_on = False
_thread = threading.local()


@contextlib.contextmanager
def placing_arguments() -> Iterator[None]:
    before, _thread.is_placing = is_placing_arguments(), True
    try:
        yield
    finally:
        _thread.is_placing = before


def is_placing_arguments() -> bool:
    """Whether the arrays that this thread builds now are only a launch's arguments, on their way to its devices."""
    return getattr(_thread, "is_placing", False)


def install(patches: Patches) -> None:
    from jax._src.interpreters import pxla

    take, take_or_shard = _tapping(pxla.cc_shard_arg, pxla.shard_args)
    patches.replace(pxla, "cc_shard_arg", take)
    patches.replace(pxla, "shard_args", take_or_shard)


class FastCall(threading.local):
    """Follows the calls of one program along the fast path. Each thread sees its own call."""

    def __init__(self, followers: Sequence[Follower], output_tree: Any) -> None:
        self.followers, self.output_tree = followers, output_tree
        self.arguments: list[Any] = []
        self.tokens: list[Any] = [None] * len(followers)

    def hook(self, data: Any, needs: Needs) -> Any:
        from jax._src import tree_util

        layouts = list(data.in_device_local_layouts)
        last = len(layouts) - 1
        first = {Needs.ARGUMENTS: 0, Needs.MOMENT: last}.get(needs, len(layouts))
        tap_for = functools.cache(functools.partial(_Tap, self))  # most arguments can share one, which is quicker
        for place in range(first, len(layouts)):
            layouts[place] = tap_for(layouts[place], place == first, place == last)
        _, outputs = tree_util.dispatch_registry.flatten(_Outputs(self, [0] * len(data.out_avals)))
        return data._replace(in_device_local_layouts=layouts, out_pytree_def=outputs)

    def begin(self) -> None:
        arguments, self.arguments = self.arguments, []
        self.tokens = [follower.before(arguments) for follower in self.followers]

    def finish(self, outputs: Sequence[Any]) -> Any:
        tokens, self.tokens = self.tokens, [None] * len(self.followers)
        for follower, token in zip(reversed(self.followers), reversed(tokens)):
            follower.after(token, outputs)
        return self.output_tree.unflatten(outputs)


class _Tap:
    """Takes the place of one argument's layout.

    It matches no array's layout, so the fast path gives the argument to Python to be put right. It does that for each
    argument in turn just before it launches. So the last tap can refuse, and that leaves every buffer as it was.
    """

    __slots__ = "_to_xla_layout", "call", "is_first", "is_last", "layout"

    def __init__(self, call: FastCall, layout: Any, is_first: bool, is_last: bool) -> None:
        from jax._src.lib import xla_client

        self.call, self.layout, self.is_first, self.is_last = call, layout, is_first, is_last
        # It is called for every argument of every launch, so it has no Python frame.
        self._to_xla_layout = functools.partial(next, itertools.repeat(xla_client.Layout([1, 1])))


class _Outputs:
    """Takes the place of a program's tree of outputs. The fast path calls `finish` when it rebuilds this node."""

    def __init__(self, call: FastCall, leaves: list[Any]) -> None:
        self.call, self.leaves = call, leaves


jax.tree_util.register_pytree_node(_Outputs, lambda outputs: (outputs.leaves, outputs.call), FastCall.finish)


def _tapping(shard_arg: Callable[..., Any], shard_args: Callable[..., Any]) -> tuple[Any, Any]:
    """Wraps JAX's two functions that shard arguments, so that they know a tap.

    Both are needed, since a function that was jitted earlier holds the first as it was, and that calls the second.
    """
    from jax._src.array import ArrayImpl

    @functools.wraps(shard_arg)
    def take(value: Any, sharding: Any, tap: Any) -> Any:
        if type(tap) is not _Tap:
            return shard_arg(value, sharding, tap)
        call = tap.call
        if tap.is_first:
            call.arguments = [value]
        else:
            call.arguments.append(value)
        # A committed array lies as the program wants it, or the first call would have failed.
        is_placed = type(value) is ArrayImpl and tap.layout is None and (value._committed or value.sharding == sharding)
        if not is_placed or value.is_deleted():  # sharding a deleted one raises, where the fast path might crash
            arguments, call.arguments = call.arguments, []  # so that an error leaves none of them held
            with placing_arguments():
                value = shard_arg(value, sharding, tap.layout)
            call.arguments = arguments
        if tap.is_last:
            call.begin()
        return value

    @functools.wraps(shard_args)
    def take_or_shard(shardings: Any, layouts: Any, copies: Any, args: Any, *rest: Any, **options: Any) -> Any:
        if layouts and type(layouts[0]) is _Tap:
            return [take(args[0], shardings[0], layouts[0])]
        return shard_args(shardings, layouts, copies, args, *rest, **options)

    return take, take_or_shard
