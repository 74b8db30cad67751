"""Hides secrets in code and in settings, and leaves the rest as it is. In training, most tokens and keys are none."""

from __future__ import annotations

import functools
import os
import re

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
_HINT = re.compile("token|key|secret|pass|pwd|cred|auth|login|cookie|webhook")  # only such lines are looked at closely
_SETTING = re.compile(
    r"""
    (?<![\w-])(?P<name>[\w-]{1,64})
    (?: ["']?\]?[ ]*(?::[ ]*str[ ]*=|=(?!=)|:)(?:[ ]*\((?=\n))?
      | ["'],(?:[^()\n]{0,80}?default[ ]*=)? | \( | (?P<space>[ ]) )
    (?=\s*(?: [rbf]?(?P<quote>["'])(?P<quoted>[^"'\n]+)(?P=quote) | (?P<bare>[^\s"'{}\[$=][^\s"']*) ))
    """,
    re.VERBOSE,
)
_SECRET = re.compile(
    r"""
    (?:^|_)(?:secrets?|password|passwd|passphrase|pwd|pass|credentials?|auth|authorization|cookie|webhook(?:_url)?)$
    | (?:token|password|secret)$
    | (?:api|access|secret|private|wandb|auth|account|license|app|hf|openai|comet)_?key(?:_id)?$
    """,
    re.VERBOSE,
)
_HARMLESS = re.compile(
    r"(?:^|_)(?:eos|bos|eot|pad|unk|sep|cls|mask|start|end|stop|next|last|first|special|per|image|forward|backward"
    r"|low|high|single|one|two|multi)_(?:token|pass)$"
)
_PLACEHOLDER = re.compile(r"|(?i:true|false|none|null)|\$\{?[A-Z_]+\}?|<.*>.*")  # the last may be a tokenizer's


def _in_words(name: str) -> str:
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", name).lower().strip("_")


def looks_random(value: str) -> bool:
    """Whether it has a long stretch in which letters and digits alternate, as a generated secret has."""
    stretches = re.findall(r"[A-Za-z0-9]{16,}", value)
    return any(len(re.findall(r"\d[A-Za-z]", stretch)) >= 2 for stretch in stretches)


def is_secret(name: str, value: str) -> bool:
    """Whether a setting of this name with this value could be a secret."""
    name = _in_words(name)
    if not _HINT.search(name) or _PLACEHOLDER.fullmatch(value):
        return False
    return looks_random(value) or bool(_SECRET.search(name) and not _HARMLESS.search(name))


def hide_value(name: str, value: str) -> str:
    return HIDDEN if is_secret(name, value) else hide(value)


def hide(text: str, is_python: bool = False) -> str:
    """In Python only a literal string can be a secret. Elsewhere a value needs no quotes."""
    own = (value for name, value in os.environ.items() if len(value) >= SHORTEST_SECRET and _names_secret(name, value))
    for secret in sorted(own, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return _hide_by_form(text, is_python)


@functools.lru_cache(maxsize=1024)
def _names_secret(variable: str, value: str) -> bool:
    return not value.startswith("/") and (is_secret(variable, value) or variable.upper().endswith("_KEY"))


@functools.lru_cache(maxsize=512)
def _hide_by_form(text: str, is_python: bool) -> str:
    text = _SHAPES.sub(lambda match: (match[match.lastgroup] if match.lastgroup else "") + HIDDEN, text)
    lines = text.split("\n")
    for number, line in enumerate(lines):
        if _HINT.search(line.lower()):
            # A formatter may have moved the value to the next line.
            count = 2 if line.rstrip().endswith(("(", ",")) else 1
            both = _hide_settings("\n".join(lines[number : number + count]), is_python)
            lines[number : number + count] = both.split("\n")
    return "\n".join(lines)


def _hide_settings(text: str, is_python: bool) -> str:
    for match in reversed(list(_SETTING.finditer(text))):
        name, group = match["name"], "quoted" if match["quoted"] else "bare"
        is_flag, value, after_name = name.startswith("--"), match[group], match[0][len(name) :]
        if group == "bare" and is_flag:
            is_given = after_name in (" ", "=") and not value.startswith("-")
        elif group == "bare":
            # It may be an expression. But a capital name with no spaces is that of a shell's line, as in !A=b cmd.
            is_plain = not is_python or (name.isupper() and after_name == "=" and not re.search(r"[.(\[]", value))
            is_given = is_plain and after_name[-1] in "=:"
        elif after_name == "(" or (after_name[1:] == "," and not (is_flag or name.isupper())):
            is_given = looks_random(value)  # or it is any call, or a list of words
        else:
            is_given = not value.startswith("-") if is_flag else not match["space"]
        if is_given and is_secret(name, value):
            text = text[: match.start(group)] + HIDDEN + text[match.end(group) :]
    return text
