"""Handles errors that a program raises on only some hosts: a failed callback, and a NaN under `jax_debug_nans`."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from tpunb.guard.guard import Guard
from tpunb.guard.votes import Program
from tpunb.model.errors import DivergenceError
from tpunb.process.patches import Patches


def hook_callbacks(patches: Patches) -> None:
    from jax._src import callback

    patches.wrap(callback, "emit_python_callback", _emit_callback)


def hook_search_for_nans(patches: Patches) -> None:
    from jax._src import api_util

    patches.wrap(api_util, "maybe_recursive_nan_check", _find_nan)


def _find_nan(original: Any, error: Any, function: Any, *args: Any, **kwargs: Any) -> None:
    """To find a NaN's source, JAX runs the function again one operation at a time. That may need the other hosts."""
    try:
        return original(error, function, *args, **kwargs)
    except (DivergenceError, RuntimeError):  # the second is for arguments that the first call has donated
        name = getattr(function, "__name__", error.name)
    raise FloatingPointError(f"invalid value ({error.ty}) encountered in {name}") from None


class _Callback:
    """Wraps a Python function that a program calls.

    If it raised, the program would end on this host alone, and the others would wait in its next collective for ever.
    So in a program that spans hosts it gives the error to `on_error`, and stand-ins to the program.
    """

    def __init__(self, function: Callable[..., Any], results: Sequence[Any]) -> None:
        self.on_error: Callable[[BaseException], None] | None = None
        self.results, self._function = results, function
        self.errors: list[BaseException] = []

    def __call__(self, *args: Any) -> Any:
        try:
            outputs = self._function(*args)
            if self.on_error:
                self._check(outputs)
            return outputs
        except BaseException as error:
            if self.on_error is None:
                raise
            self.on_error(error)
            return tuple(_stand_in(result) for result in self.results)

    def _check(self, outputs: Sequence[Any]) -> None:
        """JAX makes this check too, but where its error would end the program."""
        expected = [f"{result.dtype}{list(result.shape)}" for result in self.results]
        arrays = [np.asarray(output) for output in outputs]
        got = [f"{jax.dtypes.canonicalize_dtype(array.dtype)}{list(array.shape)}" for array in arrays]
        if got != expected:
            raise RuntimeError(f"A callback was to return {', '.join(expected)}, and returned {', '.join(got)}.")


def _stand_in(result: Any) -> np.ndarray:
    is_inexact = jax.dtypes.issubdtype(result.dtype, np.inexact)
    return np.full(result.shape, np.nan if is_inexact else 0, result.dtype)


def _emit_callback(
    emit: Any, context: Any, function: Any, token: Any, operands: Any, inputs: Any, results: Any, **options: Any
) -> Any:
    callback = _Callback(function, results)
    context.module_context.add_keepalive(callback)  # which is how `Callbacks` finds it
    return emit(context, callback, token, operands, inputs, results, **options)


class Callbacks:
    """The callbacks of one launch."""

    def __init__(self, guard: Guard, program: Program, kept_alive: Any) -> None:
        self._guard, self._program = guard, program
        found = [kept for kept in kept_alive or () if isinstance(kept, _Callback)]
        self._with_results = [callback for callback in found if callback.results]
        for callback in found:
            callback.on_error = callback.errors.append if callback.results else self._fail_later

    def _fail_later(self, error: BaseException) -> None:
        """For a callback without results, such as a print. The program's outputs are right, so nobody waits for it."""
        if not self._guard.fail_later(error):
            traceback.print_exception(error)

    def confirm(self, outputs: Sequence[Any]) -> None:
        """Raises on all hosts if a callback has failed on any, so that none uses what was computed from stand-ins."""
        if not self._with_results:
            return
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # the caller meets it when it reads an output
            jax.block_until_ready(outputs)
            jax.effects_barrier()
        errors = [error for callback in self._with_results for error in callback.errors]
        for callback in self._with_results:
            callback.errors.clear()
        if errors:
            raise errors[0]
        self._guard.meet(self._program.ranks, f"the result of {self._program.what}")
