"""The hosts' logs."""

from __future__ import annotations

from tpunb.model.hosts import SliceInfo
from tpunb.output.merge import line_item, merge
from tpunb.views.pages import pieces

_SHOWN_LINES = 8000


class LogsView(dict[int, str]):
    """Maps each host to its text. It shows as the end of the logs, merged as a cell's output is."""

    def __init__(self, info: SliceInfo, logs: dict[int, str]) -> None:
        super().__init__(logs)
        self._info = info

    def __repr__(self) -> str:
        limit = max(10, _SHOWN_LINES // len(self))
        tails = {host: text.rsplit("\n", limit + 1)[-limit - 1 : -1] for host, text in self.items()}
        # A row that was rewritten, as a progress bar is, shows as it was left.
        items = {
            host: [line_item("stdout", line.rstrip("\r").rpartition("\r")[2][:2000]) for line in lines]
            for host, lines in tails.items()
        }
        lines = [text for _, text in pieces(merge(items), len(self._info.hosts) > 1)]
        if any(text.count("\n") > limit for text in self.values()):
            lines.insert(0, f"… showing the last {limit:,} lines of each host; %tpu_logs --save DIR has all …")
        return "\n".join([f"Logs  [{self._info.title}]", *(lines or ["Nothing was printed."])])

    def _repr_pretty_(self, printer: object, cycle: bool) -> None:
        printer.text(repr(self))  # type: ignore[attr-defined]


class InternalLogsView(dict[str, str]):
    """Maps `notebook`, `controller` and each `host N` to tpunb's own log there."""

    def __repr__(self) -> str:
        return "\n\n".join(f"── {name} ──\n{text.rstrip() or 'Nothing was logged.'}" for name, text in self.items())

    def _repr_pretty_(self, printer: object, cycle: bool) -> None:
        printer.text(repr(self))  # type: ignore[attr-defined]
