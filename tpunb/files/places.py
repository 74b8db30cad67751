"""Messages about the places that users name, which are paths on a disk or URLs of a bucket."""

from __future__ import annotations

import os

from tpunb.model.errors import TpunbError


def refuse_url(place: str | os.PathLike[str], taker: str) -> None:
    """Raises if `place` is a URL. Taken for a path, it would make a directory called `gs:`."""
    if "://" in os.fspath(place):
        raise TpunbError(
            f"{taker} takes a path on a disk, and {os.fspath(place)} is a URL. Give a path, and copy the files to or "
            "from the bucket with `gcloud storage cp`."
        )


def describe_failed_write(place: str, error: Exception) -> str:
    if "://" not in place:
        return f"Can't write to {place}: {error}. Choose another directory."
    return (
        f"Can't write to {place}. Check that the bucket exists, and that the hosts' service account may write to it. "
        f"The client says: {type(error).__name__}: {str(error)[:500]}"
    )
