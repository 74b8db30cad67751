"""The cluster's token. It travels only in files and on standard input."""

from __future__ import annotations

import os
import secrets
import tempfile
from pathlib import Path

from tpunb.model.errors import ConnectError


def default_path() -> Path:
    return Path.home() / ".ray" / "auth_token"


def find() -> str | None:
    """Returns the token, or None if there is none. It looks in the same places as Ray, in the same order."""
    if token := os.getenv("RAY_AUTH_TOKEN", "").strip():
        return token
    named = os.getenv("RAY_AUTH_TOKEN_PATH")
    try:
        return Path(named or default_path()).read_text(encoding="utf-8-sig").strip() or None
    except (OSError, UnicodeError) as error:
        if named:
            raise ConnectError(
                f"Can't read the token in {named} ({type(error).__name__}). Correct RAY_AUTH_TOKEN_PATH."
            ) from None
        return None


def create() -> str:
    """Stores a new token where Ray will find it, and returns the token that is now in effect.

    An existing file is never replaced, so hosts that share a home directory all get the token that was stored first.
    """
    default_path().parent.mkdir(mode=0o700, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=default_path().parent) as file:
        print(secrets.token_hex(32), end="", file=file, flush=True)
        if not default_path().exists():
            os.link(file.name, default_path())
    if token := find():
        return token
    raise ConnectError(f"The token's file is empty. Remove {default_path()}, and unset RAY_AUTH_TOKEN_PATH.")
