"""Takes tokens and credentials out of a text that is to be shared."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from tpunb.cluster import tokens
from tpunb.cluster.local.local_cluster import LocalCluster
from tpunb.model.errors import ConnectError
from tpunb.process.redaction import HIDDEN, KNOWN_SHAPES, SHORTEST_SECRET

_SECRET_WORD = "token|secret|passw|credential|api.?key|access.?key|private.?key"
_SECRET_NAME = rf"(?:{_SECRET_WORD}|signature|_key)\w{{0,8}}"
_SECRETS = re.compile(
    rf"""
    {KNOWN_SHAPES}
    | \b(?:hf_|ghp_)[\w.-]{{12,}}
    | (?P<in_url>://)[^/\s]+(?=@)
    | (?P<in_header>\b(?:Bearer|Authorization:[ ]*Basic)[ ]+)\S+
    | (?P<after_flag>(?<!\S)--[\w-]{{0,40}}(?:{_SECRET_WORD}|key)\w{{0,8}}[ =])[^\s`]+
    | (?P<in_quotes>{_SECRET_NAME}["']?[ ]*[=:][ ]*["'])[^"'\n]+
    | (?P<after_equals>{_SECRET_NAME}(?:=|[ ]=[ ]|["']:[ ]*))[^\s"'&`=][^\s"'&`]*
    | (?P<after_colon>{_SECRET_NAME}:[ ]*)[^\s"'`]{{{SHORTEST_SECRET},}}  # a shorter word may begin a sentence
    """,
    re.IGNORECASE | re.VERBOSE,
)


def known_secrets() -> list[str]:
    """The tokens of this machine's clusters, and the values of the environment variables that are named as secrets."""
    found = [value for name, value in os.environ.items() if re.search(f"(?i)({_SECRET_WORD}|_key)(?!.*_path$)", name)]
    for cluster in (*LocalCluster.running(), LocalCluster.brought_up()):
        if cluster.token_path.exists():
            found.append(cluster.token_path.read_text())
    try:
        return [*found, tokens.find() or ""]
    except ConnectError:  # its file can't be read, so it is in no text either
        return found


def redact(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted((secret.strip() for secret in secrets), key=len, reverse=True):
        if len(secret) >= SHORTEST_SECRET:
            text = text.replace(secret, HIDDEN)
    return _SECRETS.sub(lambda match: (match[match.lastgroup] if match.lastgroup else "") + HIDDEN, text)
