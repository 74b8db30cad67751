"""Says which printed curves are shown. The log keeps them all, as only its end tells what else has come."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

from tpunb.run_log.names import is_among


class Doubles:
    """Counts the points of a run's metrics, to find the printed ones that have also come exactly."""

    def __init__(self) -> None:
        self._by_rank: Counter[tuple[str, bool, int]] = Counter()
        self._exact: dict[str, int] = {}  # the most points that any rank has
        self._printed: dict[str, int] = {}

    def count(self, names: Iterable[str], points: int, is_printed: bool, rank: int = 0) -> None:
        most = self._printed if is_printed else self._exact
        for name in names:
            self._by_rank[name, is_printed, rank] += points
            most[name] = max(most.get(name, 0), self._by_rank[name, is_printed, rank])

    def forget(self, names: list[str]) -> None:
        self._exact = {name: points for name, points in self._exact.copy().items() if name not in names}
        for key in [key for key in list(self._by_rank) if key[0] in names and not key[1]]:
            del self._by_rank[key]

    def add(self, entry: dict[str, Any]) -> None:
        if entry.get("type") == "metrics":
            self.count(entry["values"], len(entry["step"]), bool(entry.get("printed")), entry.get("rank", 0))
        elif entry.get("type") == "forget":
            self.forget(entry["names"])

    def shown_as(self, printed: str) -> str | None:
        """The name of a printed curve, or None if an exact one stands for it."""
        # The first points don't count, so that a final result never stands for a curve.
        later, exact = self._printed.get(printed, 0) - 1, self._exact.copy()
        if is_among(printed, (name for name, points in exact.items() if 3 * (points - 1) >= later)):
            return None
        return f"{printed} (printed)" if printed in exact else printed
