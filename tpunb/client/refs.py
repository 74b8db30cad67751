"""Handles to arrays and pytrees that stay on the hosts."""

from __future__ import annotations

import math
import weakref
from typing import Any

import numpy as np

from tpunb.arrays import trees
from tpunb.arrays.layout import Layout, LayoutKind
from tpunb.arrays.values import plan_selection
from tpunb.client.session.session import Posted, Ranks, Session
from tpunb.client.values import MAX_BYTES, assemble
from tpunb.model.errors import DivergenceError, TpunbError
from tpunb.model.units import count_of, format_bytes, parse_bytes
from tpunb.ops.handles import FetchHeld, HoldChild, HoldValue, SelectHeld
from tpunb.protocol.requests import new_id
from tpunb.runtime.held_values import lookup
from tpunb.transport.serialization import pack


class Held:
    """A value on some hosts, which they free when this object is dropped."""

    def __init__(self, session: Session, key: str, name: str, ranks: Ranks) -> None:
        self._session, self._key, self._name, self._ranks = session, key, name, ranks
        self._start_id = session.info.start_id
        weakref.finalize(self, session.dropped.add, key)

    @property
    def _is_stale(self) -> bool:
        return self._session.closed or self._start_id != self._session.info.start_id

    def _check(self) -> None:
        if self._is_stale:
            raise TpunbError(f"The handle to `{self._name}` is from before a restart or a disconnect. Make a new one.")


def fetch(value: Held, max_bytes: str | int = MAX_BYTES) -> Any:
    """A held value as its first rank has it, with NumPy arrays."""
    owner, name = value._ranks[0] if value._ranks else 0, f"`{value._name}`"
    op = FetchHeld(value._key, name, owner, parse_bytes(max_bytes))
    return assemble(value._session, op, name, value._ranks, owner=owner).value(owner)


def hold(session: Session, op: HoldValue | HoldChild, name: str, ranks: Ranks) -> Ref:
    """Runs an operation that holds a value, and returns the handle to it."""
    ref = Ref(session, op.key, name, ranks, [])  # first, so that a failure on one host frees the value on the others
    ref._leaves = trees.combine(session.run(op, ranks), f"`{name}`")
    return ref


class Ref(Held):
    """A handle to an array or a pytree that stays on the hosts. You get one from `tpu.ref`.

    Slicing the handle of an array fetches that part as a NumPy array, and `np.asarray(handle)` fetches all of it. The
    keys and the attributes of a pytree's handle are handles too. A handle that is pushed to the hosts, or passed to
    `tpu.call` or to a colocated function, arrives as its value. Dropping the handle frees the value.

    Example:
        params = tpu.ref("state.params")
        params["embedding"][:4, :8]
    """

    def __init__(
        self,
        session: Session,
        key: str,
        name: str,
        ranks: Ranks,
        leaves: trees.Leaves,
        source: Posted | None = None,
    ) -> None:
        super().__init__(session, key, name, ranks)
        self._leaves, self._source = leaves, source

    @property
    def _is_array(self) -> bool:
        return self._leaves[0][0] == ""

    def _of_each(self, read: Any) -> Any:
        return read(self._leaves[0][1]) if self._is_array else {path: read(layout) for path, layout in self._leaves}

    @property
    def spec(self) -> Any:
        """The array's shape, dtype and sharding as one record. For a pytree it is a dict of those, by path."""
        return self._of_each(lambda layout: layout)

    @property
    def shape(self) -> Any:
        """The array's shape. For a pytree it is a dict of those, by path."""
        return self._of_each(lambda layout: layout.shape)

    @property
    def dtype(self) -> Any:
        """The array's NumPy dtype. For a pytree it is a dict of those, by path."""
        return self._of_each(_numpy_dtype)

    @property
    def ndim(self) -> Any:
        """The array's number of dimensions. For a pytree it is a dict of those, by path."""
        return self._of_each(lambda layout: len(layout.shape))

    @property
    def nbytes(self) -> int:
        """The size of the whole value in bytes, without its replicas."""
        return sum(layout.nbytes for _, layout in self._leaves)

    def __repr__(self) -> str:
        layout = self._leaves[0][1]
        what = f"{layout.type_name}, {layout.spec_name}" if self._is_array else count_of(len(self._leaves), "array")
        return f"<handle to {self._name}: {what}, {format_bytes(self.nbytes)} on {self._session.info.title}>"

    def __reduce__(self) -> tuple:
        self.wait()
        return lookup, (self._key,)

    def wait(self) -> Ref:
        """Waits for the colocated call that makes the value.

        Returns:
            The handle itself.

        Raises:
            RemoteError: That call raised an exception.
            TpunbError: The handle is from before a restart or a disconnect.

        Example:
            scaled = scale(tpu.ref("x")).wait()
        """
        self._check()
        if self._source:
            self._session.settle(self._source)
            if self._source.error:
                raise self._source.error
        return self

    def get(self, max_bytes: str | int = MAX_BYTES) -> Any:
        """Fetches the whole value.

        Args:
            max_bytes: The size above which it refuses, in bytes or as text such as `"8GiB"`.

        Returns:
            The value, with NumPy arrays in the place of device arrays.

        Raises:
            TpunbError: The value is too large, or the handle is from before a restart or a disconnect.

        Example:
            weights = tpu.ref("state.params").get()
        """
        self.wait()
        return fetch(self, max_bytes)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if not self._is_array:
            raise TpunbError(f"`{self._name}` is a pytree, not an array. Pick a leaf, or fetch it all with .get().")
        return np.asarray(self.get(), dtype)

    def __len__(self) -> int:
        if not self._is_array or not self.shape:
            raise TypeError(f"`{self._name}` is a pytree or a scalar, and has no length.")
        return int(self.shape[0])

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Any:
        return iter(self.get())

    def __getattr__(self, name: str) -> Ref:
        # Only for names that lead to an array, as IPython and NumPy probe for many others.
        if name.startswith("_") or not any(f".{name}" in path or f"['{name}']" in path for path, _ in self._leaves):
            raise AttributeError(f"A handle has no attribute {name!r}. np.asarray(handle) fetches its array.")
        return self._child(name, True, f"{self._name}.{name}")

    def _child(self, step: Any, is_attribute: bool, name: str) -> Ref:
        self.wait()
        op = HoldChild(new_id(), self._key, pack(step, f"the key of {name}"), is_attribute, name)
        return hold(self._session, op, name, self._ranks)

    def __getitem__(self, key: Any) -> Any:
        if not self._is_array:
            return self._child(key, False, f"{self._name}[{key!r}]")
        self.wait()
        wanted, finish = plan_selection(key, self.shape)
        shape = tuple(map(len, wanted))
        if (size := math.prod(shape) * self.dtype.itemsize) > parse_bytes(MAX_BYTES):
            raise TpunbError(
                f"That part of `{self._name}` is {format_bytes(size)}, over the limit of {MAX_BYTES}. "
                "Take less at a time, or all of it with .get(max_bytes=...)."
            )
        result, filled = np.empty(shape, self.dtype), 0
        ranks = (self._ranks or (0,))[:1] if self.spec.kind == LayoutKind.PER_HOST else self._ranks
        for _, share in self._session.stream(SelectHeld(self._key, f"`{self._name}`", wanted), ranks):
            for _, index, piece in share.pieces:
                result[index], filled = piece, filled + piece.size
        if filled < result.size:
            raise DivergenceError(
                f"`{self._name}` is not the same array on all hosts, and the first of them has only a part of its own. "
                "Assign it again on all hosts.",
                self._ranks or (),
            )
        return result[finish]


def _numpy_dtype(layout: Layout) -> np.dtype:
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, layout.dtype, layout.dtype))
