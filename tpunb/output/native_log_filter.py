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
    """Filters one stream of native output.

    Gloo's threads write each message piece by piece, so several messages can be mixed together. The filter therefore
    removes pieces, and counts the messages that are not finished.
    """

    def __init__(self) -> None:
        self._open = 0  # how many Gloo messages have started and not yet ended

    def strip(self, text: str) -> str:
        """Returns the next chunk of the stream, `text`, without the start-up messages."""
        kept, position = [], 0
        while position < len(text):
            if not self._open:
                start = text.find(_GLOO_START, position)
                if start < 0:
                    kept.append(text[position:])
                    break
                kept.append(text[position:start])
                position = start
            if piece := _GLOO_PIECE.match(text, position):
                if piece[0] == _GLOO_START:
                    self._open += 1
                elif piece[0] == "\n":
                    self._open -= 1
                position = piece.end()
            else:
                newline = text.find("\n", position)
                end = newline + 1 if newline >= 0 else len(text)
                kept.append(text[position:end])
                position = end
        return _NOISE.sub("", "".join(kept))
