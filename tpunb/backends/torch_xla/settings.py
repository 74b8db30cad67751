"""The options of torch that bear on its numbers. This module is the backend's `settings`."""

from __future__ import annotations

from typing import Any

import torch
import torch_xla.backends

_OPTIONS: tuple[tuple[Any, Any], ...] = (
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_default_device, torch.set_default_device),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    (torch_xla.backends.get_mat_mul_precision, torch_xla.backends.set_mat_mul_precision),
)


def get_state() -> list[Any]:
    return [get() for get, _ in _OPTIONS]


def set_state(state: list[Any]) -> None:
    for (get, put), value in zip(_OPTIONS, state):
        if get() != value:
            put(value)
