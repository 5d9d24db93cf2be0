"""Adam and AdamW."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from surestep.kernels.rules.adam import MOMENT_KINDS, adam
from surestep.optim.fused import Fused, Group, check_range


def check_betas(name: str, betas: Any) -> None:
    try:
        beta1, beta2 = betas
    except (TypeError, ValueError):
        raise ValueError(f"{name}={betas!r}: must be two numbers, such as (0.9, 0.999)") from None
    check_range(f"{name}[0]", beta1, below=1)
    check_range(f"{name}[1]", beta2, below=1)


class Adam(Fused):
    """`torch.optim.Adam` in one pass over memory, with fp32 masters and moments for half parameters.

    `foreach`, `fused` and `capturable` choose among torch's implementations, and change nothing here.
    """

    moment_kinds = MOMENT_KINDS
    update = staticmethod(adam)

    _signature_option = "betas"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        master: str = "fp32",
        moments: str = "fp32",
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": tuple(betas) if isinstance(betas, list) else betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": decoupled_weight_decay,
            "master": master,
            "moments": moments,
        }
        super().__init__(params, defaults)

    def _check(self, group: Group) -> None:
        super()._check(group)
        check_range("eps", group["eps"])
        check_betas("betas", group["betas"])


class AdamW(Adam):
    """`torch.optim.AdamW` in one pass over memory, with fp32 masters and moments for half parameters."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        master: str = "fp32",
        moments: str = "fp32",
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
            master=master,
            moments=moments,
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # as in torch, loading Adam's state does not turn AdamW into Adam
            group["decoupled_weight_decay"] = True
