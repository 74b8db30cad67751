"""Widgets that redraw a static view. The view is an ordinary display, so it is saved and exported as one."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from typing import Any

from tpunb.views.view import View

Options = Sequence[tuple[str, Any]]  # the entries of a dropdown, as (label, value)


def widgets_wanted() -> bool:
    """Returns whether this code runs in a Jupyter kernel, and the user has not turned widgets off."""
    from IPython import get_ipython

    in_kernel = hasattr(getattr(get_ipython(), "display_pub", None), "session")
    return in_kernel and os.getenv("TPUNB_WIDGETS") != "0"


def widget_bundle(widget: Any) -> dict[str, Any]:
    """Returns the display data for a widget. The text is empty, so a front end without widgets shows nothing."""
    view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
    return {"application/vnd.jupyter.widget-view+json": view, "text/plain": ""}


def show_controls(*controls: Any) -> None:
    """Displays widgets side by side."""
    import ipywidgets
    from IPython.display import display

    box = ipywidgets.HBox(controls, layout={"flex_flow": "row wrap"})
    display(widget_bundle(box), raw=True)


class ExplorableView(View):
    """A view with dropdowns below it. Choosing a value sets an attribute of the view and redraws the view."""

    def choices(self) -> dict[str, Options]:
        """Returns the options of each dropdown, by the name of the attribute that the dropdown sets."""
        raise NotImplementedError

    def _ipython_display_(self) -> None:
        from IPython.display import display

        choices = {name: options for name, options in self.choices().items() if len(options) > 1}
        if not (choices and widgets_wanted()):
            display(self.bundle(), raw=True)
            return
        import ipywidgets

        drawing = threading.Lock()  # JupyterLab sends widget events on another thread

        def control(name: str, options: Options) -> Any:
            def redraw(change: Any) -> None:
                with drawing:
                    setattr(self, name, change.new)
                    handle.update(self.bundle(), raw=True)

            dropdown = ipywidgets.Dropdown(
                options=options,
                value=getattr(self, name),
                description=name.capitalize(),
                style={"description_width": "initial"},
                layout={"width": "auto", "max_width": "420px", "margin": "2px 18px 2px 0"},
            )
            dropdown.observe(redraw, "value")
            return dropdown

        handle = display(self.bundle(), raw=True, display_id=True)
        show_controls(*(control(name, options) for name, options in choices.items()))
