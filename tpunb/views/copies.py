"""The view of the copies in the hosts' memory."""

from __future__ import annotations

from collections.abc import Sequence

from tpunb.model.hosts import SliceInfo
from tpunb.model.units import format_bytes
from tpunb.protection.catalog import Catalog, Copy
from tpunb.protection.wording import age
from tpunb.views.view import ALARM, Table, View, code, element, line, muted

_NONE = "Nothing is protected. %tpu_protect VAR keeps copies of a variable that outlive a crash or a restart."


def table_of(catalog: Catalog) -> Table:
    def row(copy: Copy) -> list[object]:
        is_newest = catalog.newest(copy.name) is copy
        name = element("span", "", muted("checkpoints in ") if copy.is_checkpoint else "", code(copy.name))
        step = "" if copy.step is None else f"{copy.step:,}"
        nans = element("span", f"color:{ALARM}", "has NaNs") if copy.has_nan else ""
        figures = age(copy.seconds_old), step, format_bytes(copy.nbytes)
        return [name if is_newest else "", "newest" if is_newest else "earlier", *figures, nans]

    rows = list(map(row, sorted(catalog.copies, key=lambda copy: (copy.is_checkpoint, copy.name))))
    rows += [[code(name), "none yet", "", "", "", ""] for name in catalog.protected if not catalog.newest(name)]
    has_steps = any(copy.step is not None for copy in catalog.copies)
    return Table(("Of", "Copy", "Age", "Step" * has_steps, "Per host", ""), rows, numeric=(2, 3, 4))


class CopiesView(View):
    """The protected variables, and the copies of them and of checkpoints that are in the hosts' memory.

    Attributes:
        names: The names of the protected variables.
        copies: Each whole copy, with `.name` (of a variable or a directory), `.seconds_old`, `.step`, `.has_nan`, and
            its `.nbytes` on one host. Of each name, the newest comes first.
        nbytes: What all copies take on the fullest host. Arrays that are equal in several are held once.
    """

    def __init__(self, info: SliceInfo, catalog: Catalog) -> None:
        self.info, self._catalog = info, catalog
        self.names, self.copies, self.nbytes = list(catalog.protected), catalog.copies, catalog.nbytes

    def title(self) -> str:
        return "Copies in the hosts' memory"

    def _total(self) -> str:
        return f"They take {format_bytes(self.nbytes)} per host. They outlive a restart, but not the loss of a machine."

    def body_text(self) -> str:
        return f"{table_of(self._catalog).text()}\n{self._total()}" if self.names or self.copies else _NONE

    def body_html(self) -> Sequence[object]:
        return (
            [table_of(self._catalog).html(), line(muted(self._total()))] if self.names or self.copies else [line(_NONE)]
        )
