"""Has `tqdm.notebook` draw a text bar wherever nobody would see its widget."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from tpunb.process.patches import Patches


def fall_back_on_text(widget_bar: Any, can_show_widget: Callable[[], bool], patches: Patches) -> None:
    """Each bar decides when it is made. A text bar then skips all methods of `widget_bar`, for those of its base."""
    text_bar = widget_bar.__base__

    def begin(original: Callable[..., None], bar: Any, *args: Any, **options: Any) -> None:
        bar._is_text = not can_show_widget()
        if bar._is_text:
            options.pop("display", None)
            original, bar.status_printer = text_bar.__init__, text_bar.status_printer
        original(bar, *args, **options)

    def call(name: str, original: Callable[..., Any], bar: Any, *args: Any, **options: Any) -> Any:
        return (getattr(text_bar, name) if getattr(bar, "_is_text", False) else original)(bar, *args, **options)

    for name, method in list(vars(widget_bar).items()):
        if inspect.isfunction(method) and hasattr(text_bar, name):
            patches.wrap(widget_bar, name, begin if name == "__init__" else functools.partial(call, name))
