"""Looks for a script that only the hosts can have, before it becomes a run."""

from __future__ import annotations

import importlib.util
import os
import sys
from importlib.machinery import PathFinder

from tpunb.model.errors import TpunbError


def not_found(target: str, is_module: bool) -> TpunbError:
    if is_module:
        return TpunbError(f"The hosts have no module {target}. Sync its package with %tpu_sync, or connect with --pip.")
    return TpunbError(
        f"There is no {target} on the notebook's machine, and none on the hosts. To run a module, write "
        "%tpu_run -m NAME."
    )


def is_here(target: str, is_module: bool) -> bool:
    if is_module:
        return _has_files(target) or _may_be_imported(target)
    path = os.path.expanduser(target)
    return os.path.isfile(path) or os.path.isfile(os.path.join(path, "__main__.py"))


def _has_files(module: str) -> bool:
    """It imports none of the packages that the module is in, which is for the script's own start to do."""
    importlib.invalidate_caches()
    top, *inner = module.split(".")
    spec = PathFinder.find_spec(top, [os.getcwd(), *sys.path]) or importlib.util.find_spec(top)
    for name in inner:
        spec = spec and PathFinder.find_spec(name, list(spec.submodule_search_locations or ()))
    return spec is not None


def _may_be_imported(module: str) -> bool:
    """A package may offer a module that is no file of its own."""
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError as error:
        return not f"{module}.".startswith(f"{error.name}.")
    except Exception:  # the run shows it
        return True
