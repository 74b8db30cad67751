"""Removes the start-up messages that native libraries print. The logs keep them."""

from __future__ import annotations

import re

_GLOO_START = "[Gloo] Rank "
_GLOO_PIECE = re.compile(
    r"\[Gloo\] Rank | is connected to | peer ranks\. |Expected number of connected peer ranks is : |\d+|\n"
)
_NOISE = re.compile(
    r"^(?:WARNING: (?:All log messages before absl::InitializeLog|Logging before InitGoogle)"
    r"|.{0,90}sharding_propagation\.cc:\d+\] GSPMD sharding propagation is going to be deprecated"
    r"|I\d{4} \d\d:\d\d:[\d.]+ +\d+ \S+\.(?:cc|h):\d+\] ).*\n",
    re.MULTILINE,
)


class NativeLogFilter:
    """For one native stream. Gloo's threads write a message piece by piece, so messages interleave."""

    def __init__(self) -> None:
        self._open = 0

    def strip(self, text: str) -> str:
        kept, position = [], 0
        while position < len(text):
            if not self._open:
                start = text.find(_GLOO_START, position)
                kept.append(text[position : start if start >= 0 else None])
                if start < 0:
                    break
                position = start
            if piece := _GLOO_PIECE.match(text, position):
                self._open += (piece[0] == _GLOO_START) - (piece[0] == "\n")
                position = piece.end()
            else:
                end = text.find("\n", position) + 1 or len(text)
                kept.append(text[position:end])
                position = end
        return _NOISE.sub("", "".join(kept))
