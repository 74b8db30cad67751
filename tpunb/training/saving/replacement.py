"""Lets a state give way to the one that is restored in its place, where the devices can't hold both."""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from tpunb.process import frames
from tpunb.process.references.assigning import assign
from tpunb.runtime.context import Runtime
from tpunb.runtime.frame_variables import locals_of


class Replacement:
    """Surrounds a restore. If that fails, the state that has given way goes back to the devices."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._parking = runtime, runtime.backend.parking
        self._has_parked = False
        self._users_error = sys.exception()  # which the caller is handling. Its frames may have the only weights

    def __enter__(self) -> Replacement:
        return self

    def make_way_for_twin(self, state: Any) -> None:
        """The caller's variables, and those of its callers, may hold the parked arrays afterwards."""
        if self._parking:
            with self._variables(sys._getframe(1)) as owners:
                self._has_parked = self._parking.make_way_for_twin(state, owners) > 0

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        if not (self._parking and self._has_parked):
            return
        self._runtime.failures.returns.expect()
        if error is not None:
            while error is not None and error is not self._users_error:  # their frames hold the part that was read
                traceback.clear_frames(error.__traceback__)
                error = error.__context__
            with self._variables(sys._getframe(1)) as owners:
                self._parking.bring_back(owners, is_pressing=True)

    @contextlib.contextmanager
    def _variables(self, innermost: FrameType) -> Iterator[list[dict[str, Any]]]:
        """The variables of the running code, as dicts. What is changed in those is then assigned in the frames."""
        stack = [frame for frame, _ in traceback.walk_stack(innermost)]
        before = [locals_of(frame) for frame in stack]
        after = [dict(scope) for scope in before]
        modules = [frame.f_globals for frame in stack if frames.is_user_file(frame.f_code.co_filename)]
        yield [self._runtime.namespace, *modules, *after]
        for frame, old, new in zip(stack, before, after):
            for name, value in new.items():
                if value is not old[name]:
                    assign(frame, name, value)
