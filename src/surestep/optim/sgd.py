"""Stochastic gradient descent."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor
from torch.optim.optimizer import ParamsT

from surestep.optim.fused import Fused, Group, check_range


class SGD(Fused):
    """`torch.optim.SGD` in one pass over memory, with fp32 masters and momentum for half parameters.

    `foreach`, `fused` and `capturable` choose among torch's implementations, and change nothing here.
    """

    _rule = "sgd"
    _signature_option = "nesterov"
    _takes_sparse = True
    _saves_step = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        capturable: bool = False,
        master: str = "fp32",
        moments: str = "fp32",
    ) -> None:
        if nesterov and (not momentum or dampening):
            raise ValueError(
                f"nesterov=True with momentum={momentum!r} and dampening={dampening!r}: "
                "Nesterov's form needs a momentum, and no dampening"
            )
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
            "foreach": foreach,
            "differentiable": differentiable,
            "fused": fused,
            "master": master,
            "moments": moments,
        }
        super().__init__(params, defaults)

    def _check(self, group: Group) -> None:
        super()._check(group)
        check_range("momentum", group["momentum"])
        check_range("dampening", group["dampening"])

    def _moments(self, group: Group) -> tuple[str, ...]:
        return ("momentum_buffer",) if group["momentum"] else ()

    def _row(self, group: Group) -> Sequence[float]:
        momentum = group["momentum"]
        intake = 1 - group["dampening"] if momentum else 1.0
        of_gradient, of_momentum = (1.0, momentum) if group["nesterov"] else (0.0, 1.0)
        sign = -1.0 if group["maximize"] else 1.0
        return group["lr"], sign, group["weight_decay"], 0.0, momentum, 1.0, intake, of_gradient, of_momentum
