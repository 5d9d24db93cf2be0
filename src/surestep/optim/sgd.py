"""Stochastic gradient descent."""

from __future__ import annotations

from torch import Tensor
from torch.optim.optimizer import ParamsT

from surestep.kernels.rules.sgd import MOMENT_KINDS, sgd
from surestep.optim.fused import Fused, Group, check_range


class SGD(Fused):
    """`torch.optim.SGD` in one pass over memory, with fp32 masters and momentum for half parameters.

    `foreach`, `fused` and `capturable` choose among torch's implementations, and change nothing here.
    """

    moment_kinds = MOMENT_KINDS
    update = staticmethod(sgd)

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
