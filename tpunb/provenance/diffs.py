"""Compares two texts in linear time. The search of difflib is quadratic in a repetitive or much edited file."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Iterator, Sequence

_WIDTHS = 8, 3, 1  # long runs of equal lines come first, as a single line often matches by chance


@functools.lru_cache(maxsize=256)  # a live view asks twice a second
def unified(before: str, after: str) -> str:
    """A unified diff with one line of context, and without the names of files."""
    if before == after:
        return ""
    old, new, lines = before.splitlines(), after.splitlines(), []
    for group in _Matcher(None, old, new).get_grouped_opcodes(1):
        lines.append(f"@@ -{_place(group[0][1], group[-1][2])} +{_place(group[0][3], group[-1][4])} @@")
        for tag, start, end, new_start, new_end in group:
            lines += [(" " if tag == "equal" else "-") + line for line in old[start:end]]
            lines += [f"+{line}" for line in new[new_start:new_end] if tag != "equal"]
    return "\n".join(lines)


def _place(start: int, end: int) -> str:
    return str(end) if end - start == 1 else f"{start + (end > start)},{end - start}"


class _Matcher(difflib.SequenceMatcher[str]):
    a: Sequence[str]
    b: Sequence[str]

    def get_matching_blocks(self) -> list[difflib.Match]:
        return [*self._equal_runs(0, len(self.a), 0, len(self.b), _WIDTHS), difflib.Match(len(self.a), len(self.b), 0)]

    def _equal_runs(self, i: int, i_end: int, j: int, j_end: int, widths: Sequence[int]) -> Iterator[difflib.Match]:
        while widths and i < i_end and j < j_end:
            size = 0
            while i + size < i_end and j + size < j_end and self.a[i + size] == self.b[j + size]:
                size += 1
            if size:
                yield difflib.Match(i, j, size)
            i, j = i + size, j + size
            next_i, next_j = self._nearest(i, i_end, j, j_end, widths[0])
            yield from self._equal_runs(i, next_i, j, next_j, widths[1:])
            i, j = next_i, next_j

    def _nearest(self, i: int, i_end: int, j: int, j_end: int, width: int) -> tuple[int, int]:
        """Where `width` lines are next equal. It looks no further than it skips, which keeps the whole linear."""
        in_a: dict[tuple[str, ...], int] = {}
        in_b: dict[tuple[str, ...], int] = {}
        for step in range(max(i_end - i, j_end - j) - width + 1):
            for lines, at, end, seen in ((self.a, i + step, i_end, in_a), (self.b, j + step, j_end, in_b)):
                if at + width <= end:
                    seen.setdefault(run := tuple(lines[at : at + width]), at)
                    if run in in_a and run in in_b:
                        return in_a[run], in_b[run]
        return i_end, j_end
