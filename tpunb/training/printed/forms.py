"""Says what the numbers in a line stand for. That is worked out once for all lines that differ only in numbers."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from tpunb.run_log.names import PHASES, is_step_name, words_of

# A date, a clock time or a version is matched whole, and is then no float. Digits in a name, as in `top-5`, are left.
NUMBER = re.compile(
    r"(?=[-+.\dnNiI])(?<![\w.@])(?<![A-Za-z][-/])"
    r"([-+]?(?:\d++(?:[-.]\d++|:\d\d(?![\d.]\d*+[^:\s,\]])|[,_]\d{3}(?!\d))*+(?:\.(?=[)\],]))?+(?:[eE][-+]?\d++)?+"
    r"|\.\d++|(?i:nan|inf(?:inity)?)\b(?![:=])))"
)
_PLAIN = re.compile(r"[-+]?(?:[\d,_]*+\.?\d*+(?:e[-+]?\d++)?|nan|inf|infinity)", re.I)
_NEAR = 100  # a name is looked for in this many characters before its number, which bounds the time for that
_WORD = r"[^\W\d][\w/.@-]*+"
_NAME = re.compile(rf"(?<![\w/.@-])(?:{_WORD} ){{0,4}}{_WORD}(?: ?\(\w++\))?$")
_OPENING = re.compile(r"(?i)(?:\b[\w.]{0,20}?(?:array|tensor|float|int)\d*+\()?[\[(]*+['\"#]?$")
_CLOSING = re.compile(r"\.?['\"]?(?:[\])]|, ?[a-z_]++=|/| ?%)")
_DETAILS = re.compile(r"\b(?:dtype|weak_type|device|grad_fn|requires_grad)=[^\s,)]*+")
_UNIT = re.compile(
    r"(?:[^\W\d_]| ?(?i:[kmgtp]i?b|bytes?|[mµun]?s|secs?|seconds?|mins?|minutes?|h|hrs?|hours?|\w++/(?:s|sec|it|step))"
    r"(?![\w/])(?!\s*+[:=]))[\w/]*+"
)
_THINGS = re.compile(r" [a-z]++(?<=s)(?:[,.]|$)")  # as in `320 samples`
_ROW = re.compile(r"(?i)(?:^\|[^|]++|loss )\|$")  # of a table, as in `| loss | 0.3 |`
_OF = re.compile(r"\s*+(?:/|of|out of)\s*+")
_BETWEEN_ITEMS = re.compile(r"\.?(?:,\s*+|\s++)")
_PHASE = "|".join(sorted(PHASES))
_PAIR = re.compile(rf"(?i)\b({_PHASE}) ?/ ?({_PHASE})( [\w ]{{1,40}}+[:=]? *+)$")  # as in `train / test loss: `
# A field that holds text, as in `file=a.txt`, `'task': 'sums'` or `task: sums |`. A phase is more than that.
_TEXT_FIELD = re.compile(
    rf"(?<!\w)(\w++)['\"]?(?:=|: ?)(?!['\"]?(?i:{_PHASE})['\"]?(?![\w./-]| \w++['\"]))"
    r"('[^']*+'|\"[^\"]*+\"|(?<==)[\w./-]++(?=[\s,;|])|(?<= )[\w./-]++(?= ?[,;|]))"
)
_BEST = re.compile(r"(?i)\bbest\b[\w ]{0,40}+: ?$")  # as in `best so far: loss=0.3`
_MOMENT = re.compile(r"(?i)(?:.*[\W_])?(?:start|end)[ _]time|.*ed_at")

_STEPS = frozenset({"step", "iter", "iteration", "itr", "it"})
# These count as the step only if they are seen to rise, as `batch=32` is a setting.
_COUNTS = frozenset({"steps", "iters", "iterations", "batch", "batches", "update", "updates", "timesteps", "i", "t"})
_EPOCHS = frozenset({"epoch", "epochs", "ep", "episode", "round", "generation"})
_NO_METRIC = re.compile(
    r"(?i)(?:.*[\W_])?(?:id|pid|port|seed|line|version|v_num|shape|size|bytes|timestamp|date|eta|elapsed|remaining)"
    r"|(?:.* )?(?:time|rank|host|process|worker|device|\(m?s\))"
)
_VERBS = frozenset({"is", "was", "of", "at", "after", "on", "for", "reached"})
_FILLERS = _VERBS | {"in", "to", "from", "by", "with", "and", "the", "a", "took", "info", "debug", "warning"}
_OUTCOMES = frozenset({"acc", "accuracy", "reward", "return", "perplexity", "ppl"})
# What has such a word in its name is kept from an earlier step, and begins as infinity.
KEPT = frozenset({"best", "min", "max", "lowest", "highest", "prev", "previous", "last", "old"})


class Counter(NamedTuple):
    place: int
    is_step: bool  # it says so itself
    has_total: bool  # which is the next number


class Form(NamedTuple):
    """Each number is given by its place among those of the line."""

    label: tuple[str, ...]  # the words that tell it from other lines with the same names
    names: tuple[str, ...]
    places: tuple[int, ...]  # of the values with those names
    bare: frozenset[int]  # those places that have no `:` or `=` before them, and so may be prose
    counters: tuple[Counter, ...]
    epoch: int | None
    indices: tuple[tuple[str, int], ...]  # whole numbers that may say what the line is about, as in `layer 3`
    texts: tuple[str, ...]  # fields that may do so too, as in `task=sums`
    vectors: tuple[tuple[int, int], ...]  # which of the values are followed by more items, and where those end


@functools.lru_cache(maxsize=4096)
def is_outcome(name: str) -> bool:
    """Whether nobody would give this name to a setting."""
    last = "".join([word for word in words_of(name) if word not in PHASES][-1:])
    return last in _OUTCOMES or last.endswith("loss")


class _Lead(NamedTuple):
    """The text before a number."""

    before: str
    words: list[str]  # those next to the number
    sign: str  # what is between them and it: ":", "=" or nothing
    opening: str  # such as `Array(`

    @classmethod
    def of(cls, text: str) -> _Lead:
        text = _TEXT_FIELD.sub(";", re.sub(r"\s+", " ", _DETAILS.sub("", text))).rstrip()
        far, text = text[:-_NEAR], text[-_NEAR:]
        opening = _OPENING.search(text)
        assert opening
        text, sign = text[: opening.start()].rstrip(), ""
        if text.endswith((":", "=")) or _ROW.search(text):
            text, sign = text[:-1].rstrip().rstrip("'\""), text[-1].replace("|", ":")
        text = text.removesuffix("...")
        name = _NAME.search(text)
        if not name or name[0].endswith("."):
            return cls(far + text, [], sign, opening[0])
        return cls(far + text[: name.start()], name[0].split(), sign, opening[0])

    def split(self) -> tuple[list[str], str]:
        """The words before the name, and the name."""
        words = self.words
        if len(words) > 1 and words[-1].lower() in _VERBS and is_outcome(words[-2]):  # as in `the loss is 0.3`
            words = words[:-1] if words[-1].lower() in ("is", "was", "of", "reached") else words
        start = len(words)
        while start and len(words) - start < 3 and (words[start - 1].lower() not in _FILLERS or start == len(words)):
            if (
                self.sign == "="
                and start < len(words)
                and words[start - 1].lower() not in PHASES | KEPT
                and "(" not in words[start]
            ):
                break
            start -= 1
        return _label_words(self.before) + words[:start], " ".join(words[start:])


def _label_words(text: str) -> list[str]:
    return [word for word in re.findall(r"[\w./-]+", text) if word.replace("-", "").replace("_", "").isalpha()]


def form_of(texts: Sequence[str], numbers: Sequence[str]) -> Form:
    """`texts` are the parts of a line around its `numbers`."""
    return _Reading(texts, numbers).form()


class _Reading:
    def __init__(self, texts: Sequence[str], numbers: Sequence[str]) -> None:
        self._texts, self._numbers = list(texts), numbers
        self._label: list[str] = []
        self._values: dict[str, int] = {}
        self._bare: list[int] = []
        self._counters: list[Counter] = []
        self._qualified: list[int] = []  # the places of counters such as `warmup_step`, which yield to a plain one
        self._vectors: list[tuple[int, int]] = []
        self._is_event = False  # the line says when something began or ended
        self._epoch: int | None = None
        self._indices: list[tuple[str, int]] = []
        self._group = ""  # the latest word between the values. It tells a name from its namesake earlier in the line
        self._is_over_all = False  # it stands over all later names, as in `lr 0.1 | eval: loss 0.3, acc 0.9`
        self._subject = ""  # the name in `loss at step 5: 0.3`

    def form(self) -> Form:
        for place in range(len(self._numbers)):
            self._part_pair(place)
            self._read(place)
        if self._values and not PHASES.intersection(self._label):
            last = _label_words(_TEXT_FIELD.sub(";", self._texts[-1] + " "))
            self._label += [word.lower() for word in last if word.lower() in PHASES and len(last) < 4]
        if self._is_event and not any(map(is_outcome, self._values)):
            self._values = {}
        counters = sorted(self._counters, key=lambda one: (not one.is_step, one.place in self._qualified))
        texts = self._texts if self._values else ()
        fields = [field for text in texts for field in _TEXT_FIELD.findall(_DETAILS.sub("", text))]
        return Form(
            label=tuple(self._label),
            names=tuple(self._values),
            places=tuple(self._values.values()),
            bare=frozenset(self._bare),
            counters=tuple(counters),
            epoch=self._epoch,
            indices=tuple(self._indices),
            texts=tuple(" ".join([name, *words_of(text)]) for name, text in fields),
            vectors=tuple(self._vectors),
        )

    def _part_pair(self, place: int) -> None:
        """Makes `train loss: 1, test loss: 2` of `train / test loss: 1 / 2`."""
        text, after = self._texts[place : place + 2]
        if after.strip() == "/" and (pair := _PAIR.search(text)):
            self._texts[place : place + 2] = text[: pair.start()] + pair[1] + pair[3], f", {pair[2]}{pair[3]}"

    def _end_of_items(self, place: int) -> int:
        end = place + 1
        while end < len(self._numbers) and _BETWEEN_ITEMS.fullmatch(self._texts[end]):
            end += 1
        return end

    def _read(self, place: int) -> None:
        number, text, after = self._numbers[place], self._texts[place], self._texts[place + 1]
        is_last = place + 1 == len(self._numbers)
        has_total = not is_last and bool(_OF.fullmatch(after))
        is_whole = number.replace(",", "").replace("_", "").isdigit()
        # In `loss 0.3 seconds 12`, what looks like a unit is the next name.
        unit = _UNIT.match(after) if is_last or not re.fullmatch(r" \S++ ++", after) else None
        if unit:
            self._texts[place + 1] = after[unit.end() :]
        if place and _OF.fullmatch(text):
            return
        lead = _Lead.of(text)
        others, name = lead.split()
        if not _PLAIN.fullmatch(number):  # a log's prefix ends with its time
            self._label = [word for word in (*self._label, *map(str.lower, others + name.split())) if word in PHASES]
            return
        last = "".join(words_of(name)[-1:])
        following = "".join(after.lower().split()[:1]).rstrip(":,")
        is_next_name = not is_last and bool(re.fullmatch(r" \w++[ =]++", after))
        if is_whole and not (lead.sign or is_next_name) and last in _VERBS | {""} and following in _COUNTS | _EPOCHS:
            lead, last = lead._replace(words=[*lead.words, following]), following  # as in `after 100 steps`
            self._texts[place + 1], unit = after.lstrip()[len(following) :], None
        is_counter = last in _STEPS | _COUNTS | _EPOCHS and not (unit or _is_about_steps(name))
        if is_counter and (is_whole or last in _EPOCHS or name in ("step", "global_step")):
            self._count(place, lead, last, has_total)
        elif is_whole and name.lower() in PHASES and not self._values:  # as in `Train: 3 [10/500]`
            self._note([*others, name])
        elif is_whole and not (unit or name or self._values or after.startswith(",")) and _leads(text, place):
            self._counters.append(Counter(place, False, has_total))  # as in `[100] loss=0.3`
        else:
            name = name or (self._subject if lead.sign else "")
            self._subject = ""
            self._note(others)
            if _BEST.search(lead.before):
                self._group, self._is_over_all = "best", True
            end = self._end_of_items(place) if lead.opening.endswith("[") and is_outcome(name) else place + 1
            is_scalar = not (unit or has_total) and (not lead.opening.strip("'\"") or bool(_CLOSING.match(after)))
            if not (name and (is_scalar or end > place + 1)) or "(" in lead.opening[:1]:
                return
            if _MOMENT.fullmatch(name):
                self._is_event = True
            elif is_whole and not is_outcome(name) and (_THINGS.match(after) or not self._is_a_field(lead, text)):
                self._note(name.split())
                self._indices.append((name, place))
            elif is_outcome(name) or not (_NO_METRIC.fullmatch(name) or (last in _FILLERS and not lead.sign)):
                self._add(name, place, end)
                self._bare += [] if lead.sign else [place]

    def _is_a_field(self, lead: _Lead, text: str) -> bool:
        """Whether a whole number is a value. In `layer 3`, `cuda:0` and `train.py:12` it isn't."""
        if lead.sign == ":":
            return not re.search(r"\w:$", text)
        return bool(lead.sign or (self._values and len(lead.words) == 1 and lead.before.strip() in ("|", ",")))

    def _count(self, place: int, lead: _Lead, word: str, has_total: bool) -> None:
        *words, name = lead.words
        if is_outcome(subject := lead._replace(words=[word for word in words if word not in _VERBS]).split()[1]):
            self._subject = subject
        self._note([*_label_words(lead.before), *words, *words_of(name)])
        if word not in _EPOCHS:
            self._counters.append(Counter(place, word in _STEPS, has_total))
            self._qualified += [] if name.lower() == word or is_step_name(name) else [place]
        elif self._epoch is None:
            self._epoch = place

    def _note(self, words: list[str]) -> None:
        words = [word.lower() for word in words if word.lower() not in _FILLERS]
        phases = [word for word in words if word in PHASES]
        if not self._values:
            self._label += words
        elif phases or (words and self._group != "best"):
            self._group, self._is_over_all = (phases or words)[-1], bool(phases)

    def _add(self, name: str, place: int, end: int) -> None:
        if self._group != "best" and (phases := [word for word in words_of(name) if word in PHASES]):
            self._group, self._is_over_all = phases[0], False
        elif self._is_over_all or (self._group and name in self._values):
            name = f"{self._group}/{name}"
        if name not in self._values:
            self._vectors += [(len(self._values), end)] if end > place + 1 else []
            self._values[name] = place


def _is_about_steps(name: str) -> bool:
    """Whether a name that ends like a counter's is none, as `tokens/step`, `tokens per step` and `best_step` are."""
    words, last = words_of(name), name.lower().rpartition(" ")[2]
    is_rate = re.search(r"/[a-z]++(?<!s)$", last) and PHASES.isdisjoint(words_of(last)) and not is_step_name(last)
    return bool(is_rate) or "per" in words or not KEPT.isdisjoint(words[-2:-1])


def _leads(text: str, place: int) -> bool:
    """Whether a number is the first thing in its line, or in brackets after a log's prefix."""
    return (not place and not text.strip("[( \t")) or text.endswith(("] [", "]  ["))
