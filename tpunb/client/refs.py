"""Handles to arrays and pytrees that stay on the hosts."""

from __future__ import annotations

import math
import weakref
from typing import Any

import numpy as np

from tpunb.arrays import trees
from tpunb.arrays.assembly import Export
from tpunb.arrays.layout import Layout, LayoutKind
from tpunb.arrays.values import plan_selection
from tpunb.client.session import transfer
from tpunb.client.session.session import Posted, Session, new_id
from tpunb.model.errors import TpunbError
from tpunb.model.units import count_of, format_bytes, parse_bytes
from tpunb.runtime.handles import lookup


class Held:
    """A value on some hosts, which they free when this is dropped."""

    def __init__(self, session: Session, key: str, name: str, ranks: transfer.Ranks) -> None:
        self._session, self._key, self._name, self._ranks = session, key, name, ranks
        self._generation = session.generation
        weakref.finalize(self, session.drop, key)

    @property
    def _is_stale(self) -> bool:
        return self._session.closed or self._generation != self._session.generation

    def _check(self) -> None:
        if self._is_stale:
            raise TpunbError(f"The handle to `{self._name}` is from before a restart or a disconnect. Make a new one.")


def fetch(value: Held, max_bytes: str | int = transfer.MAX_BYTES) -> Any:
    owner, name = (value._ranks or (0,))[0], f"`{value._name}`"
    args = {"key": value._key, "name": name, "owner": owner, "limit": parse_bytes(max_bytes)}
    return transfer.assemble(
        value._session, value._session.request("fetch", value._ranks, True, **args), [owner], name
    )[0]


class Ref(Held):
    """An array on the hosts, sliced as a NumPy array is; or a pytree, whose keys and attributes are handles.

    Pushed to the hosts, or passed to `call` or a colocated function, it arrives as its value.
    """

    def __init__(
        self, session: Session, key: str, name: str, ranks: transfer.Ranks, leaves: trees.Leaves,
        source: Posted | None = None,
    ) -> None:  # fmt: skip
        super().__init__(session, key, name, ranks)
        self._leaves, self._source = leaves, source

    @classmethod
    def request(cls, session: Session, key: str, title: str, op: str, ranks: transfer.Ranks, **args: Any) -> Ref:
        ref = cls(session, key, title, ranks, [])  # first, so that a failure on one host frees it on the others
        replies = transfer.receive_all(session, session.request(op, ranks, key=key, **args))
        ref._leaves = trees.combine(replies, f"`{title}`")
        return ref

    @property
    def _is_array(self) -> bool:
        return self._leaves[0][0] == ""

    def _of_each(self, read: Any) -> Any:
        return read(self._leaves[0][1]) if self._is_array else {path: read(layout) for path, layout in self._leaves}

    @property
    def spec(self) -> Any:
        """Its shape, type and sharding. Of a pytree, this and the next two are dicts by path."""
        return self._of_each(lambda layout: layout)

    @property
    def shape(self) -> Any:
        return self._of_each(lambda layout: layout.shape)

    @property
    def dtype(self) -> Any:
        return self._of_each(_numpy_dtype)

    @property
    def ndim(self) -> Any:
        return self._of_each(lambda layout: len(layout.shape))

    @property
    def nbytes(self) -> int:
        return sum(layout.nbytes for _, layout in self._leaves)

    def __repr__(self) -> str:
        layout = self._leaves[0][1]
        what = f"{layout.type_name}, {layout.spec_name}" if self._is_array else count_of(len(self._leaves), "array")
        return f"<handle to {self._name}: {what}, {format_bytes(self.nbytes)} on {self._session.info.title}>"

    def __reduce__(self) -> tuple:
        self.wait()
        return lookup, (self._key,)

    def wait(self) -> Ref:
        """Waits for the call that makes it, and raises that call's error."""
        self._check()
        if self._source:
            self._session.settle(self._source)
            if self._source.error:
                raise self._source.error
        return self

    def get(self, max_bytes: str | int = transfer.MAX_BYTES) -> Any:
        """The whole value, with NumPy arrays."""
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
        return Ref.request(
            self._session, new_id(), name, "child", self._ranks,
            parent=self._key, step=step, is_attribute=is_attribute, name=name,
        )  # fmt: skip

    def __getitem__(self, key: Any) -> Any:
        if not self._is_array:
            return self._child(key, False, f"{self._name}[{key!r}]")
        self.wait()
        wanted, finish = plan_selection(key, self.shape)
        shape = tuple(map(len, wanted))
        if (size := math.prod(shape) * self.dtype.itemsize) > parse_bytes(transfer.MAX_BYTES):
            raise TpunbError(
                f"That part of `{self._name}` is {format_bytes(size)}, over the limit of {transfer.MAX_BYTES}. "
                "Take less at a time, or all of it with .get(max_bytes=...)."
            )
        result = np.empty(shape, self.dtype)
        ranks = (self._ranks or (0,))[:1] if self.spec.kind == LayoutKind.PER_HOST else self._ranks
        shares = self._session.request("select", ranks, key=self._key, name=f"`{self._name}`", wanted=wanted)
        for rank, share in shares.items():
            for _, index, piece in Export.from_parcel(self._session.download(rank, share)).pieces:
                result[index] = piece
        return result[finish]


def _numpy_dtype(layout: Layout) -> np.dtype:
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, layout.dtype, layout.dtype))
