"""The calls of a `Slice` that look at what is on it."""

from __future__ import annotations

from tpunb.client.session import Session


class Seeing:
    _session: Session
