"""The global random generators: Python's, NumPy's, torch's and the accelerator's."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch


def state() -> dict[str, Any]:
    # An accelerator that has not been started has drawn nothing, and asking it would start it.
    devices = {
        name: module.get_rng_state(torch.device(name))
        for name, module in _devices().items()
        if getattr(module, "is_initialized", lambda: True)()
    }
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
        "devices": devices,
    }


def load(saved: dict[str, Any]) -> None:
    """Devices that this machine lacks are passed over: a run may go on elsewhere, though not bit for bit."""
    random.setstate(saved["python"])
    np.random.set_state(saved["numpy"])
    torch.set_rng_state(saved["torch"])
    for name, module in _devices().items():
        if name in saved["devices"]:
            module.set_rng_state(saved["devices"][name], torch.device(name))


def _devices() -> dict[str, Any]:
    """Each device of the accelerator, with the module of torch's that drives it."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return {}
    module = torch.get_device_module(accelerator)
    return {f"{accelerator.type}:{index}": module for index in range(module.device_count())}
