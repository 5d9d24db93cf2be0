"""`apex.parallel.LARC`: layer-wise adaptive rates, around any optimizer."""

from __future__ import annotations

from typing import Any

import torch
from torch.optim import Optimizer

from surestep.host_api import adapter_for, positive

__all__ = ["LARC"]


def shared(inner: str, name: str) -> Any:
    """A property for an attribute of a wrapper's inner optimizer, which loading a state replaces."""
    return property(
        lambda self: getattr(getattr(self, inner), name),
        lambda self, value: setattr(getattr(self, inner), name, value),
    )


class LARC(Optimizer):
    """Decays each gradient, then multiplies it by `trust_coefficient * |w| / (|g| + decay * |w| + eps)`.

    With `clip` that ratio caps the learning rate instead. A tensor whose weight or gradient is all zero gets
    neither the decay nor the ratio.
    """

    param_groups, state, defaults = (shared("optim", name) for name in ("param_groups", "state", "defaults"))

    def __init__(
        self, optimizer: Optimizer, trust_coefficient: float = 0.02, clip: bool = True, eps: float = 1e-8
    ) -> None:
        self.optim = adapter_for(optimizer).optimizer
        self.trust_coefficient, self.clip, self.eps = (
            positive("trust_coefficient", trust_coefficient),
            clip,
            eps,
        )
        self.__setstate__({})  # makes the hooks; `Optimizer.__init__` would make groups as well

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("optim", "trust_coefficient", "clip", "eps")}

    def state_dict(self) -> dict[str, Any]:
        return self.optim.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optim.load_state_dict(state_dict)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self.optim.zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optim.add_param_group(param_group)

    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        decays = [(group, group["weight_decay"]) for group in self.param_groups if "weight_decay" in group]
        for group in self.param_groups:
            self._adapt(group)
        try:
            for group, _ in decays:
                group["weight_decay"] = 0
            self.optim.step()
        finally:
            for group, decay in decays:
                group["weight_decay"] = decay
        return loss

    @torch.no_grad()
    def _adapt(self, group: dict[str, Any]) -> None:
        decay = group.get("weight_decay", 0)
        for param in group["params"]:
            if param.grad is None:
                continue
            size, slope = param.norm(), param.grad.norm()
            ratio = self.trust_coefficient * size / (slope + decay * size + self.eps)
            ratio = (ratio / group["lr"]).clamp(max=1) if self.clip else ratio
            adapts = (size != 0) & (slope != 0)  # kept as a tensor, so that the host does not wait
            param.grad.addcmul_(param, adapts * decay).mul_(ratio.where(adapts, 1))
