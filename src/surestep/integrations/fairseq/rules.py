"""fairseq's optimizers as variants of ours, inside the wrapper that fairseq puts around each."""

from __future__ import annotations

import ast
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from surestep import SGD, AdamW
from surestep.host_api import Group
from surestep.integrations.fairseq import options
from surestep.integrations.fairseq.options import listed, option


class Adam(AdamW):
    """Decay is decoupled, and eps is added before the bias correction."""

    def _rule_options(self, groups: list[Group]) -> list[Group]:
        return [group | {"early_eps": True} for group in groups]


class NAG(SGD):
    """Nesterov's momentum with decoupled decay.

    fairseq stores the momentum times -lr, and corrects it whenever the rate changes. This stores it plain.
    """

    def _rule_options(self, groups: list[Group]) -> list[Group]:
        return [group | {"nesterov": True, "decay_after_momentum": True} for group in groups]


class Configured:
    """A torch optimizer with the members that fairseq's own have around it."""

    def __init__(self, optimizer: Optimizer, config: dict[str, Any]) -> None:
        self.optimizer, self.optimizer_config = optimizer, config

    def get_lr(self) -> Any:
        return self.optimizer.param_groups[0]["lr"]

    def set_lr(self, lr: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = lr


_FUSED = {"adam": Adam, "sgd": SGD, "nag": NAG}


def build(args: Any, params: list[Tensor]) -> Any:
    """The optimizer that `args` names: a fused one, or else any that is registered with fairseq."""
    name = option(args, "optimizer")
    if name not in _FUSED:
        registered = options.optim.OPTIMIZER_REGISTRY if options.optim else {}
        if options.optim is None or name not in registered:
            known = ", ".join(sorted({*_FUSED, *registered}))
            others = "" if options.optim else "; any other needs fairseq, which cannot be imported"
            raise ValueError(f"optimizer={name!r}: not one of {known}{others}")
        return options.optim.build_optimizer(args.optimizer if options.is_nested(args) else args, params)
    config = {"lr": listed(args, "lr")[0], "weight_decay": option(args, "weight_decay")}
    if name == "adam":
        config |= {"betas": _betas(option(args, "adam_betas")), "eps": option(args, "adam_eps")}
    else:
        config["momentum"] = option(args, "momentum")
    return Configured(_FUSED[name](params, **config), config)


def _betas(given: Any) -> tuple[float, float]:
    try:
        first, second = ast.literal_eval(given.strip()) if isinstance(given, str) else given
        return float(first), float(second)
    except (ValueError, TypeError, SyntaxError):
        raise ValueError(f"adam_betas={given!r}: must be two plain numbers, such as '(0.9, 0.98)'") from None
