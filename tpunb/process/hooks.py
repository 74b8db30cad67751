"""Every patch of another library, and every use of a private name. `patches.py` says how to install one.

`make reference` writes docs/hooks.md from this file, which therefore imports none of those libraries.
"""

from __future__ import annotations

from tpunb.process.patches import Hook

# JAX: launches, compilation and the guard

# JAX: everything else

# Libraries that scripts use

GIN = Hook(
    "gin's registry",
    "gin",
    ("gin:enter_interactive_mode", "gin:clear_config"),
    "A script that uses gin can't run a second time until the workers restart.",
)

ALL = tuple(value for value in tuple(globals().values()) if isinstance(value, Hook))
