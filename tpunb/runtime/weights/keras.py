"""Keras takes the weights out of a model while it fits, evaluates or predicts."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tpunb.process.references.statements import Level
from tpunb.runtime.frame_variables import locals_of


def give_models_their_weights(stack: Sequence[Level]) -> None:
    """Does what a callback of Keras's does to see them. The loop then takes them out again, with any changes."""
    for level, inner in itertools.zip_longest(stack, stack[1:]):
        is_between_steps = inner is None or _module_of(inner).startswith("keras.src.callbacks")
        if _module_of(level) == "keras.src.backend.jax.trainer" and is_between_steps:
            model = locals_of(level.frame).get("self")
            if sync := getattr(model, "jax_state_sync", None):
                sync()


def _module_of(level: Level) -> str:
    return str(level.frame.f_globals.get("__name__"))
