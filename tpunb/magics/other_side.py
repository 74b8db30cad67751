"""Explains a NameError for a variable that the other side has: the notebook, or the hosts. It never asks the hosts."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

from tpunb.model.errors import RemoteError
from tpunb.protocol.setup_cells import names_in

# Only a cell's code sees what is pushed. A script or a module has variables of its own.
_MISSING_IN_CELL = re.compile(r"""File "<cell [^\n]*\n(?:  +(?!File )\S.*\n)*NameError: name '(\w+)' is not defined""")


def advise(error: BaseException, variables: Mapping[str, Any], sent_code: Iterable[str]) -> str | None:
    """`variables` are the user's in the notebook, and `sent_code` is what this notebook has run on the hosts."""
    if isinstance(error, RemoteError):
        name = next((name for name in _MISSING_IN_CELL.findall(str(error)) if name in variables), None)
        if name and isinstance(variables[name], ModuleType):
            return f"`{name}` is imported only in the notebook. Import it in a %%tpu cell too."
        return name and f"`{name}` is a variable of the notebook. To copy it to the hosts, run:\n    %tpu_push {name}"
    if type(error) is not NameError or not error.name or error.name in variables:
        return None
    name = error.name
    code = next((code for code in sent_code if name in code and name in names_in(code)[0]), None)
    if code and re.search(rf"(?m)(^|;)\s*(from \S+ )?import [^;#\n]*\b{name}\b", code):
        return f"`{name}` was imported on the hosts, and this cell ran in the notebook. Import it here, or add %%tpu."
    return code and (
        f"`{name}` was assigned on the hosts, and this cell ran in the notebook. Start the cell with %%tpu, or copy "
        f"the value here:\n    {name} = %tpu_pull {name}"
    )
