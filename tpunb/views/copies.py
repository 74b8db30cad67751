"""The view of the copies in the hosts' memory."""

from __future__ import annotations

from collections.abc import Sequence

from tpunb.model.hosts import SliceInfo
from tpunb.model.units import format_bytes, list_some
from tpunb.protection.catalog import Catalog, Copy, Protected
from tpunb.protection.wording import age, origin
from tpunb.views.view import ALARM, Table, View, code, element, line, muted

_NONE = "Nothing is protected. %tpu_protect VAR keeps copies of a variable that outlive a crash or a restart."


def _name(variable: Protected, is_checkpoint: bool = False) -> object:
    scope = muted(f" of {variable.scope.title}") if variable.scope else ""
    return element("span", "", muted("checkpoints in ") if is_checkpoint else "", code(variable.name), scope)


def table_of(catalog: Catalog) -> Table:
    def row(copy: Copy) -> list[object]:
        is_newest = catalog.newest(copy.variable) is copy
        name = _name(copy.variable, copy.is_checkpoint) if is_newest else ""
        nans = element("span", f"color:{ALARM}", "has NaNs") if copy.has_nan else ""
        figures = age(copy.seconds_old), format_bytes(copy.nbytes)
        return [name, "newest" if is_newest else "earlier", origin(copy), *figures, nans]

    rows = list(map(row, sorted(catalog.copies, key=lambda copy: (copy.is_checkpoint, copy.variable.title))))
    rows += [[_name(one), "none yet", "", "", "", ""] for one in catalog.protected if not catalog.newest(one)]
    return Table(("Variable", "Copy", "From", "Age", "Per host", ""), rows, numeric=(3, 4))


class CopiesView(View):
    """The protected variables, and the copies of them and of checkpoints that are in the hosts' memory.

    Attributes:
        names: The names of the protected variables.
        copies: Each whole copy, with `.name` (of a variable or a directory), `.seconds_old`, `.step`, `.has_nan`, its
            `.source` (such as "cell 3") and its `.nbytes` on one host. Of each name, the newest comes first.
        nbytes: What all copies take on the fullest host. Arrays that are equal in several are held once.
    """

    def __init__(self, info: SliceInfo, catalog: Catalog) -> None:
        self.info, self._catalog = info, catalog
        self.names, self.copies, self.nbytes = [one.name for one in catalog.protected], catalog.copies, catalog.nbytes

    def title(self) -> str:
        return "Copies in the hosts' memory"

    def _lead(self) -> str:
        if not self.names:
            return ""
        titles = list_some([one.title.replace("`", "") for one in self._catalog.protected], 8)
        verb, name = ("is", self.names[0]) if len(self.names) == 1 else ("are", "NAME")
        return f"{titles} {verb} protected. After a change, %tpu_undo {name} goes back to the earlier value."

    def _total(self) -> str:
        return (
            f"Together they take {format_bytes(self.nbytes)} per host, as equal arrays are held once. They outlive a "
            "restart, but not the loss of a machine."
        )

    def body_text(self) -> str:
        lines = self._lead(), table_of(self._catalog).text(), self._total()
        return "\n".join(filter(None, lines)) if self.names or self.copies else _NONE

    def body_html(self) -> Sequence[object]:
        if not (self.names or self.copies):
            return [line(_NONE)]
        lead = [line(self._lead())] if self.names else []
        return [*lead, table_of(self._catalog).html(), line(muted(self._total()))]
