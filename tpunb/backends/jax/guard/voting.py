"""Puts each launch of a program that spans hosts to the vote, and stamps its outputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax

from tpunb.backends.jax import arrays
from tpunb.backends.jax.guard import stamps
from tpunb.backends.jax.guard.alone import LocalForm
from tpunb.backends.jax.guard.failures import Callbacks
from tpunb.backends.jax.guard.programs import Programs, type_name
from tpunb.backends.jax.hooks import launching
from tpunb.backends.jax.hooks.followers import Follower, Needs, Results
from tpunb.guard.guard import Guard
from tpunb.guard.origins import Kind, Maker, Origin
from tpunb.guard.votes import Program


def follow(guard: Guard, programs: Programs, executable: Any, call: Any) -> Follower | None:
    program = programs.describe(executable, call)
    return _Voting(guard, program, programs.local_form(executable), call) if program else None


class _Voting(Follower):
    def __init__(self, guard: Guard, program: Program, local_form: LocalForm | None, call: Any) -> None:
        # On the fast path a launch can be refused, but nothing else can take its place.
        self.needs = Needs.PYTHON_PATH if local_form or call.has_host_callbacks else Needs.ARGUMENTS
        self._guard, self._program, self._kept_alive = guard, program, call.keepalive
        self._local_form = local_form

    def before(self, arguments: Sequence[Any]) -> Maker:
        origins = [getattr(value, stamps.ORIGIN, None) or stamps.origin_of(value) for value in arguments]
        return self._guard.before_launch(self._program, origins, launching.caller()).maker

    def after(self, maker: Maker, outputs: Sequence[Any]) -> None:
        self._guard.after_launch()
        stamps.stamp(outputs, maker)

    def surround(self, arguments: Sequence[Any], launch: Callable[[], Results]) -> Results:
        guard, program = self._guard, self._program
        callbacks = Callbacks(guard, program, self._kept_alive)
        origins = [_checked_origin(value) for value in arguments]
        maker, is_alone = guard.before_launch(program, origins, launching.caller())
        try:
            results = self._local_form.run(arguments) if self._local_form and is_alone else launch()
        finally:
            guard.after_launch()
        stamps.stamp(results.arrays, maker)
        try:
            callbacks.confirm(results.arrays)
        except BaseException:
            # The caller gets no outputs, but the program has also written to its refs. Those must pass for nothing.
            failed = Maker(Kind.COMPUTED, f"a failed {program.what}", maker.site, jax.process_index() + 1)
            stamps.stamp(results.arrays, failed)
            raise
        return results


def _checked_origin(value: Any) -> Origin:
    """An argument that fails on one host must do so before the other hosts are told to launch."""
    array = launching.plain_array(value)
    if arrays.is_array(array) and array.is_deleted():
        raise RuntimeError(f"Array has been deleted with shape={type_name(array)}.")
    return stamps.origin_of(value)
