"""What the name of a metric says, however a script spells it."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable

TRAINING = frozenset({"train", "training"})
HELD_OUT = frozenset({"eval", "evaluation", "evaluating", "val", "valid", "validation", "validating", "dev"})
TESTING = frozenset({"test", "testing"})
PHASES = TRAINING | HELD_OUT | TESTING
_STEP = re.compile(rf"(?:(?:{'|'.join(sorted(PHASES))}|trainer)/)?(?:step|iter|iteration)|(?:.*/)?global_step")
_SHORT = {"accuracy": "acc", "learningrate": "lr", "perplexity": "ppl"}


def words_of(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def is_step_name(name: str) -> bool:
    """`train/step` is one, and `tokens/step` is a rate."""
    return _STEP.fullmatch(name.lower()) is not None


@functools.lru_cache(maxsize=4096)
def _meaning(name: str) -> tuple[tuple[bool, bool, str], frozenset[str]]:
    """Which data the metric is measured on and what it measures; and the groups that it is filed under."""
    words = set(words_of(name))
    parts = ["".join(word for word in words_of(part) if word not in PHASES) for part in name.split("/")]
    *groups, last = [part for part in parts if part] or [name]
    return (bool(words & HELD_OUT), bool(words & TESTING), _SHORT.get(last, last)), frozenset(groups)


def is_among(printed: str, names: Iterable[str]) -> bool:
    """Whether a printed name stands for one of these. `Loss` does for `learning/loss`, and not for `eval/loss`."""
    what, groups = _meaning(printed)
    return any(what == other and groups <= its_groups for other, its_groups in map(_meaning, names))
