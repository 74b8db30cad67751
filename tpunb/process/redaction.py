"""Hides secrets in code and in settings, and leaves the rest as it is. In training, most tokens and keys are none."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable, Iterator

HIDDEN = "[hidden]"
SHORTEST_SECRET = 8  # hiding every "1" or "true" would spoil the text
KNOWN_SHAPES = r"""
    -----BEGIN[A-Z ]*PRIVATE[ ]KEY-----[\s\S]*?(?:-----END[A-Z ]*-----|\Z)
    | \b(?:ya29\.|github_pat_|glpat-|xox[abp]-|wandb_v1_|sk-(?=[\w-]*\d)|AIza|AKIA)[\w.-]{12,}
    | \b(?:hf|gh[opsu])_[A-Za-z0-9]{16,}
"""
_SHAPES = re.compile(
    KNOWN_SHAPES
    + r"""
    | (?P<login>://)[^/\s"']+(?=@)
    | (?P<query>[?&](?:key|sig|[\w-]{0,20}(?:[Ss]ignature|[Tt]oken|Credential))=)[^\s&"'{]+
    | (?P<header>\b(?:Bearer|Authorization:[ ]*Basic)[ ]+)[\w.+/=~-]{8,}
    """,
    re.VERBOSE,
)
_HINT = re.compile("(?<!tik)token(?!i[sz])|key|secret|pass|pwd|cred|auth|login|cookie|webhook")
_LINES_AFTER_HINT = 4
_SECRET = re.compile(
    r"""
    (?:^|_)(?:passwd|passphrase|pwd|credentials?|auth|authorization|cookies?|webhook(?:_url)?)$
    | (?:password|secret)s?$
    | (?:api|access|secret|private|wandb|auth|account|license|app|hf|openai|comet)_?keys?(?:_id)?$
    """,
    re.VERBOSE,
)
_AMBIGUOUS = re.compile(r"(?:token|(?:^|_)pass)$")
_HARMLESS = re.compile(  # of name=value. An access token is generated, so it is no number and no short word
    r"""
    (?:^|_)(?:eos|bos|eot|pad|unk|sep|cls|class|mask|start|end|stop|next|last|first|special|per|image|forward|backward
    |low|high|single|one|two|multi)_(?:token|pass)= | token=(?:[\d.-]{1,9}|\D{1,7})$ | (?:pass|auth)=[\d.]{1,5}$
    """,
    re.VERBOSE,
)
_PLACEHOLDER = re.compile(  # the last may be a tokenizer's
    r"\W{0,2}|(?i:true|false|none|null)|\$\{?[A-Z_]+\}?|[A-Z]+(?:_[A-Z]+)+|<[^>]*>.*"
)
_WORD = re.compile(r"[\w+/.~-]{16,}")
_NAMES_A_VERSION = re.compile(r"(?:^|_)(?:rev|revision|commit|git|sha\d*|md5|checksum|digest)(?:_hash|_id|_str)*$")
_FOLDER = re.compile(r"(?:^[a-z_.-]{3,}|/[a-z_.-]+)/")

_NAME = re.compile(r"(?<![\w-])[\w-]{1,64}(?![\w-])")
_QUOTED = r"""[rbf]?(?P<quote>"{3}|["'])(?P<quoted>(?:(?!(?P=quote)).)*)(?P=quote)"""
_ANNOTATION = r":[\w.| ]{1,60}(?:\[(?:[^][\n]|\[[^][\n]{0,60}\]){0,80}\][\w.| ]{0,40})?=(?!=)|"
_GIVEN = r"""
    (?: (?P<sets> ["']?\]?[ ]*(?:ANNOTATION =(?!=)|:) (?:[ ]*[\w.]{1,40}\([^()]{0,200}?default[ ]*=)?
                | ["'],[^()\]]{0,200}?default[ ]*= | ["']\)\s*or\b | ["']?,?\s+["']?value["']?: )
      | (?P<comma>["']?,\s*) | [ ] )
    [ ]* (?: QUOTED | (?P<group>[(\[{]) | (?P<bare>[^\s"'$=][^\s"']{0,200}) )
""".replace("QUOTED", _QUOTED)
_GIVEN_IN_PYTHON = re.compile(_GIVEN.replace("ANNOTATION", _ANNOTATION), re.VERBOSE)
_GIVEN_ELSEWHERE = re.compile(_GIVEN.replace("ANNOTATION", ""), re.VERBOSE)
_REST_OF_BARE = re.compile(r"""[^\s"']*""")
_BLOCK = re.compile(  # what YAML indents under a name, or a section of TOML
    r"(?P<indent>[ ]*)(?P<name>[\w-]+):(?P<yaml>.*(?:[\r\n]*\n(?P=indent)[ -].*)*)"
    r"|\[(?P<title>[\w.-]+)\](?P<toml>(?:[\r\n]*\n[^\[\n].*)*)"
)
_PART = re.compile(
    rf"""
    (?<!\S)\#.* | \$\{{[^{{}}\n]*\}} | (?<=\w)\[["']\w*["']\]  # a comment, a reference and a lookup hold no value
    | (?P<opens>[(\[{{]) | (?P<closes>[)\]}}])
    | (?:{_QUOTED} | (?P<bare>(?:[^\s"'()\[\]{{}},:=]|[:=](?=[^\s"']))+)) (?P<is_name>:|[ ]+=)?
    """,
    re.VERBOSE,
)
_LONGEST_GROUP = 10_000  # a bracket in a comment may never close
Span = tuple[int, int]


@functools.lru_cache(maxsize=4096)
def _in_words(name: str) -> str:
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", name).lower().strip("_")


def _looks_random(value: str) -> bool:
    """Whether it has a long stretch in which letters and digits alternate, other than a name such as Wav2Vec2Model."""
    return any(
        len(re.findall(r"\d[A-Za-z]", stretch)) >= 2 and 3 * len(re.sub("[A-Z][a-z]{2,}", "", stretch)) > len(stretch)
        for stretch in re.findall(r"[A-Za-z0-9]{16,}", value)
    )


def may_be_key(word: str, before: str) -> bool:
    """Whether a word looks generated, and is neither a path nor a version, by the text before it."""
    if not (_WORD.fullmatch(word.rstrip("=")) and _looks_random(word)):
        return False
    is_path = _FOLDER.search(word) and "hook" not in word  # a webhook's URL is its key
    return not (is_path or _NAMES_A_VERSION.search(_in_words(before)))


@functools.lru_cache(maxsize=4096)
def _is_secret_name(name: str) -> bool:
    """All that is inside a secret is secret, as `secrets.db` is."""
    parts = [name, *name.split(".")]
    return any(_SECRET.search(_in_words(part)) for part in parts) or bool(_AMBIGUOUS.search(_in_words(name)))


def is_secret(name: str, value: str) -> bool:
    """Whether a setting of this name with this value could be a secret."""
    words = _in_words(name)
    if not _HINT.search(words) or _PLACEHOLDER.fullmatch(value):
        return False
    if _is_secret_name(name) and not _HARMLESS.search(f"{words}={value}"):
        return True
    return any(may_be_key(word, name) for word in _WORD.findall(value))


def hide_value(name: str, value: str) -> str:
    return HIDDEN if is_secret(name, value) else hide(value)


def hide(text: str, is_python: bool = False) -> str:
    """Each line keeps its number. In Python a password needs quotes, as a bare word is an expression."""
    own = (value for name, value in os.environ.items() if len(value) >= SHORTEST_SECRET and _names_secret(name, value))
    for secret in sorted(own, key=len, reverse=True):
        text = text.replace(secret, _in_place_of(secret))
    return _hide_by_form(text, is_python)


def _in_place_of(secret: str) -> str:
    return "\n".join([HIDDEN] * (secret.count("\n") + 1))


@functools.lru_cache(maxsize=1024)
def _names_secret(variable: str, value: str) -> bool:
    return not value.startswith("/") and (is_secret(variable, value) or variable.upper().endswith("_KEY"))


@functools.lru_cache(maxsize=512)
def _hide_by_form(text: str, is_python: bool) -> str:
    spans = [
        (match.end(match.lastgroup) if match.lastgroup else match.start(), match.end())
        for match in _SHAPES.finditer(text)
    ]
    pieces, done = [], 0
    for start, end in sorted([*spans, *_near_hints(text, is_python)]):
        if start >= done:
            pieces += [text[done:start], _in_place_of(text[start:end])]
        else:
            pieces.append(f"\n{HIDDEN}" * text.count("\n", done, end))
        done = max(done, end)
    return "".join([*pieces, text[done:]])


def _near_hints(text: str, is_python: bool) -> Iterator[Span]:
    """Two rules: any generated word near a hint, and whatever a secret name is given. Each reads a place only once."""
    end, last_near, value_end, group_end = -1, -1, 0, 0
    for number, line in enumerate(text.split("\n")):
        start, end = end + 1, end + 1 + len(line)
        if has_hint := _HINT.search(line.lower()):
            last_near = number + _LINES_AFTER_HINT
        if number <= last_near:
            for word in _WORD.finditer(text, start, end):
                if may_be_key(word[0], text[max(start, word.start() - 40) : word.start()]):
                    yield word.span()
        if not has_hint:
            continue
        head = not is_python and start >= group_end and _BLOCK.match(line)
        if head and _is_secret_name(owner := head["name"] or head["title"]) and (block := _BLOCK.match(text, start)):
            group_end = block.end()
            parts = _PART.finditer(text, block.start("yaml" if head["name"] else "toml"), group_end)
            yield from _values_among(parts, owner, is_python)
        for name in _NAME.finditer(text, start, end):
            if name.start() < value_end or not _is_secret_name(name[0]) or not (given := _given_to(name, is_python)):
                continue
            if not given["group"]:
                kind = "bare" if given["bare"] else "quoted"
                if is_secret(name[0], given[kind]):
                    rest = _REST_OF_BARE.match(text, given.end()) if given["bare"] else None
                    value_end = rest.end() - (text[rest.end() - 1] == "}") if rest else given.end(kind)
                    yield given.start(kind), value_end
            elif given.start("group") >= group_end:
                group = _group_at(text, given.start("group"))
                group_end = group[-1].end()
                yield from _values_among(group, name[0], is_python)


def _given_to(name: re.Match[str], is_python: bool) -> re.Match[str] | None:
    """The value after a name, unless that is an expression, or just the next word of a list or of a sentence."""
    given = (_GIVEN_IN_PYTHON if is_python else _GIVEN_ELSEWHERE).match(name.string, name.end())
    if not given or (value := given["quoted"] or given["bare"] or "")[:1] in (" ", ",", ")", "#"):
        return None
    before, is_flag = name.string[max(0, name.start() - 4) : name.start()], name[0].startswith("--")
    if given["sets"]:
        # A capital name with no spaces is that of a shell's line, as in !A=b cmd.
        is_of_shell = given[0] == f"={value}" and (is_flag or (name[0].isupper() and not re.search(r"[.(\[]", value)))
        is_given = not (is_python and given["bare"]) or is_of_shell
    elif given["group"] or value.startswith("-"):
        is_given = False
    elif given["comma"] and given["quoted"]:
        is_given = is_flag or name[0].isupper() or bool(re.search(r"""\w\(["']$""", before))
    else:
        is_given = before in ("env ", "env:") or (is_flag and not given["comma"])
    return given if is_given else None


def _group_at(text: str, start: int) -> list[re.Match[str]]:
    parts, depth = [], 0
    for part in _PART.finditer(text, start, start + _LONGEST_GROUP):
        parts.append(part)
        if not (depth := depth + bool(part["opens"]) - bool(part["closes"])):
            break
    return parts


def _values_among(parts: Iterable[re.Match[str]], name: str, is_python: bool) -> Iterator[Span]:
    for part in parts:
        kind = "quoted" if is_python or part["quoted"] else "bare"
        if part[kind] and not part["is_name"] and is_secret(name, part[kind]):
            yield part.span(kind)
