"""The global random generators: Python's, NumPy's, torch's and the accelerator's."""

from __future__ import annotations

import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch


def state(used: Iterable[torch.device] = ()) -> dict[str, Any]:
    """`used` are the devices that the run is on, so that `load` can follow it to others."""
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
        **({"used": names} if (names := _names(used)) else {}),
    }


def load(saved: dict[str, Any], used: Iterable[torch.device] = ()) -> None:
    """Devices that this machine lacks are passed over: a run may go on elsewhere, though not bit for bit."""
    random.setstate(saved["python"])
    np.random.set_state(saved["numpy"])
    torch.set_rng_state(saved["torch"])
    before = saved.get("used", [*saved["devices"]] if len(saved["devices"]) == 1 else [])
    moves = zip(_names(used), before, strict=False)
    sources = {new: old for new, old in moves if torch.device(new).type == torch.device(old).type}
    for name, module in _devices().items():
        if (found := saved["devices"].get(sources.get(name, name))) is not None:
            module.set_rng_state(found, torch.device(name))


def _names(devices: Iterable[torch.device]) -> list[str]:
    return [str(device) for device in dict.fromkeys(devices) if device.index is not None]


def _devices() -> dict[str, Any]:
    """Each device of the accelerator, with the module of torch's that drives it."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return {}
    module = torch.get_device_module(accelerator)
    return {f"{accelerator.type}:{index}": module for index in range(module.device_count())}
