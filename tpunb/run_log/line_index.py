"""Finds lines in a run's file without parsing the others. It relies on how `encode_entry` spells them."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tpunb.run_log.entries import encode_entry
from tpunb.run_log.history import entries

_WORD = 8  # bytes that are compared at once
_CHUNK_BYTES = 120_000  # which stay in the processor's cache
_LINE_START = b'{"type":'


def _positions_after(byte: bytes, data: bytes) -> np.ndarray:
    text, firsts = np.frombuffer(data, np.uint8), range(0, len(data), _CHUNK_BYTES)
    return np.concatenate([(text[n : n + _CHUNK_BYTES] == byte[0]).nonzero()[0] + (n + 1) for n in firsts])


def _as_word(text: bytes) -> np.uint64:
    return np.uint64(int.from_bytes(text, "little"))


def _respelled(data: bytes, on_damage: Callable[[bytes], object]) -> bytes:
    header, *lines = data.split(b"\n")[:-1]
    ranked = (({"type": ""} | entry, entry.get("rank", 0)) for entry in entries(lines, on_damage))
    reordered = ({name: entry[name] for name in entry if name != "rank"} | {"rank": rank} for entry, rank in ranked)
    return b"".join([header, b"\n", *map(encode_entry, reordered)])


class LineIndex:
    """Lines are numbered from the first one after the header. An unfinished last line has no number."""

    def __init__(self, data: bytes) -> None:
        self._read(data)
        damaged: list[bytes] = []
        if len(self._ending_with(_LINE_START, self._starts + len(_LINE_START))) < len(
            self._starts
        ):  # another program has written some
            self._read(_respelled(data, damaged.append))
        # Without parsing, this finds the lines that were cut or zeroed, which is what crashes and bad copies leave.
        closed = sum(len(self._ending_with(end, self._ends)) for end in (b"}\n", b"}\r\n"))
        self.is_damaged = bool(damaged) or closed < len(self._ends) or b"\0" in data
        self._parsed: dict[int, dict[str, Any] | None] = {}

    def _read(self, data: bytes) -> None:
        self._data = data.ljust(_WORD)
        self._words = np.ndarray((len(self._data) - _WORD + 1,), "<u8", self._data, strides=(1,))  # at each byte
        bounds = _positions_after(b"\n", self._data)
        self._starts, self._ends = bounds[:-1], bounds[1:]
        self._types = self._word_before(self._starts + len(_LINE_START) + _WORD)  # as far as a word holds them

    def _word_before(self, ends: np.ndarray) -> np.ndarray:
        return self._words[np.minimum(np.maximum(ends - _WORD, 0), len(self._words) - 1)]

    def _ending_with(self, text: bytes, ends: np.ndarray, last_words: np.ndarray | None = None) -> np.ndarray:
        """The indices of those `ends` that `text` comes before. `last_words` may be known already."""
        found, words = np.arange(len(ends)), self._word_before(ends) if last_words is None else last_words
        for back in range(0, len(text), _WORD):
            piece = text[: len(text) - back][-_WORD:]
            words = self._word_before(ends[found] - back) if back else words
            found = found[words >> np.uint64(8 * (_WORD - len(piece))) == _as_word(piece)]
        return found

    def of_type(self, kind: str, rank: int | None = None) -> np.ndarray:
        text = f'"{kind}"'.encode()
        head = text[:_WORD]
        lines = np.flatnonzero(self._types & np.uint64(256 ** len(head) - 1) == _as_word(head))
        if text != head:
            lines = lines[self._ending_with(text[_WORD:], self._starts[lines] + len(_LINE_START + text))]
        return lines if rank is None else lines[self._ending_with(b'"rank":%d}\n' % rank, self._ends[lines])]

    def marked(self, flag: str) -> np.ndarray:
        """For each line, whether it has this field, and that is true."""
        places = np.array([found.start() for found in re.finditer(f'"{flag}":true'.encode(), self._data)], int)
        return np.searchsorted(places, self._starts) < np.searchsorted(places, self._ends)

    def by_column(self, kind: str) -> Iterator[tuple[str, np.ndarray]]:
        """The name of each column that lines of this type have, with those lines. A name may come twice."""
        ends, lines = _positions_after(b"[", self._data), self.of_type(kind)
        firsts, stops = np.searchsorted(ends, self._starts[lines]), np.searchsorted(ends, self._ends[lines])
        counts = stops - firsts
        ends = ends[np.arange(counts.sum()) + np.repeat(stops - counts.cumsum(), counts)]  # only those in `lines`
        lines, words = np.repeat(lines, counts), self._word_before(ends)
        is_left = words >> np.uint64(40) == _as_word(b'":[')
        while is_left.any():
            first = is_left.argmax()
            line_start, end = int(self._starts[lines[first]]), int(ends[first])
            key = self._data[max(self._data.rfind(sign, line_start, end - 3) for sign in (b'{"', b',"')) : end]
            same = self._ending_with(key, ends, words)
            same = same[is_left[same]]
            is_left[same] = False
            try:
                name = json.loads(key[1:-2])
            except ValueError:  # a reported text that only looks like a column
                continue
            yield name, lines[same]

    def backwards(self, lines: np.ndarray) -> Iterator[tuple[int, dict[str, Any]]]:
        """The entries of these lines with their numbers, the last first, without those that are damaged."""
        for number in map(int, lines[::-1]):
            if number not in self._parsed:
                self._parsed[number] = next(entries([self._data[self._starts[number] : self._ends[number]]]), None)
            if entry := self._parsed[number]:
                yield number, entry
