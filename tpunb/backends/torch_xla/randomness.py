"""The state of torch's random numbers, on the host and on the device. This module is the backend's `randomness`."""

from __future__ import annotations

import torch
import torch_xla.core.xla_model as xm


def get_state() -> tuple[bytes, int]:
    return torch.get_rng_state().numpy().tobytes(), xm.get_rng_state()


def set_state(state: tuple[bytes, int]) -> None:
    on_host, on_device = state
    torch.set_rng_state(torch.frombuffer(bytearray(on_host), dtype=torch.uint8))
    xm.set_rng_state(on_device)
