"""Muon, with AdamW for the groups that are not matrices."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from surestep.common.names import group_names
from surestep.kernels.newton_schulz import Triple, Workspace
from surestep.kernels.records import Decision, Options
from surestep.kernels.rules import adam, muon
from surestep.kernels.tracing.rule import Rule, Variant
from surestep.optim.adam import check_betas
from surestep.optim.averaging import Averaging
from surestep.optim.base import parameters
from surestep.optim.fused import Fused, Group, check_range
from surestep.optim.gradients import Held
from surestep.optim.muon.options import Settings
from surestep.optim.muon.passes import Part, Schedule
from surestep.optim.plan import Prepared
from surestep.optim.storage import State
from surestep.parallel.ranks import ALONE, Ranks

_ADAMW = {"amsgrad": False, "maximize": False, "decoupled_weight_decay": True}


class _RuleByGroup(Rule):
    """Muon's first pass, or the rule of `AdamW` itself, so that both optimizers share its kernels."""

    def __init__(self) -> None:
        super().__init__(muon.muon_direction, muon.MOMENT_KINDS)
        self._adamw = Rule(adam.adam, adam.MOMENT_KINDS)

    def variants(self, groups: Sequence[Options]) -> list[Variant]:
        return [Rule.variants(self if group["use_muon"] else self._adamw, [group])[0] for group in groups]


class Muon(Fused):
    """`torch.optim.Muon` for a whole model: batched, shared among the ranks, and with AdamW groups.

    docs/muon.md has the options that torch's lacks. Each may also be set for one group.
    """

    moment_kinds = muon.MOMENT_KINDS | adam.MOMENT_KINDS
    update = staticmethod(muon.muon_direction)

    _signature_option = "ns_steps"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Triple | Sequence[Triple] | str = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        use_muon: bool = True,
        adam_betas: tuple[float, float] = (0.9, 0.95),
        adam_eps: float = 1e-8,
        split: int | Sequence[int] | None = None,
        stacked: bool = False,
        ns_dtype: torch.dtype | str | None = None,
        master: str = "fp32",
        moments: str = "fp32",
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
            "use_muon": use_muon,
            "adam_betas": adam_betas,
            "adam_eps": adam_eps,
            "split": split,
            "stacked": stacked,
            "ns_dtype": ns_dtype,
            "master": master,
            "moments": moments,
        }
        super().__init__(params, defaults)

    def _reset(self) -> None:
        super()._reset()
        self._rule, self._descent = _RuleByGroup(), Rule(muon.muon_descent, {})
        self._schedule: Schedule | None = None
        self._workspace = Workspace()

    def _rule_options(self, groups: list[Group]) -> list[Group]:
        return [group if group["use_muon"] else _as_adamw(group) for group in groups]

    def _check(self, group: Group) -> None:
        super()._check(group)
        check_range("momentum", group["momentum"])
        check_range("adam_eps", group["adam_eps"])
        check_betas("adam_betas", group["adam_betas"])
        Settings.of(group)
        if "betas" in group:
            raise ValueError(
                f"betas={group['betas']!r}: Muon has momentum, and adam_betas for its AdamW groups"
            )
        for option in "maximize", "amsgrad":
            if group.get(option):
                raise ValueError(f"{option}=True: Muon has no such option; leave it out")

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        added, names = self.param_groups[-1], group_names(self.param_groups)
        names = names[len(names) - len(added["params"]) :]
        try:
            if settings := _settings(added):
                for name, param in zip(names, added["params"], strict=True):
                    settings.matrices(name, param)
            elif added["eps"] != self.defaults["eps"]:
                raise ValueError(
                    f"eps={added['eps']!r}: it is the iteration's, and this is an AdamW group; set adam_eps"
                )
        except ValueError:
            self.param_groups.pop()
            raise

    def _imported(self, name: str, param: Tensor, group: Group, saved: State, was_split: bool) -> State:
        if "momentum_buffer" in saved:  # torch's counts no steps
            saved = {"step": 1, **saved}
        return super()._imported(name, param, group, saved, was_split)

    def _prepare(self, held: Held, whole: Optimizer | None = None) -> Prepared:
        prepared, settings = super()._prepare(held, whole), list(map(_settings, self.param_groups))
        if self._schedule is None or not self._schedule.fits(prepared, settings):
            self._schedule = None  # frees its scratch memory, and stays so if the next line raises
            self._schedule = Schedule(prepared, settings, self.param_groups)
        return prepared

    def _apply(
        self,
        prepared: Prepared,
        decision: Tensor,
        averaging: Averaging | None = None,
        replicas: Ranks = ALONE,
    ) -> None:
        assert self._schedule is not None
        steps = [self.state[param]["step"] for param in compress(parameters(self), prepared.present)]
        unscaled = _unscaled(decision)
        for each, passes in self._schedule.rounds(prepared, self.param_groups, replicas):
            super()._apply(_only(prepared, [own.first(prepared, steps) for own in passes]), decision)
            each.orthogonalize(self._workspace)
            parts = [own.second(prepared, self._descent, self.param_groups) for own in passes]
            super()._apply(_only(prepared, parts), unscaled, averaging)
        parts = [(*pair, groups) for pair, groups in zip(prepared.tables, prepared.groups, strict=True)]
        adamw = [part for part in parts if part[1].formula.update is adam.adam]
        super()._apply(_only(prepared, adamw), decision, averaging)


def _only(prepared: Prepared, parts: list[Part]) -> Prepared:
    return prepared._replace(tables=[part[:2] for part in parts], groups=[part[2] for part in parts])


def _as_adamw(group: Group) -> Group:
    return group | _ADAMW | {"betas": group["adam_betas"], "eps": group["adam_eps"]}


def _settings(group: Group) -> Settings | None:
    return Settings.of(group) if group["use_muon"] else None


def _unscaled(decision: Tensor) -> Tensor:
    """The same decision to apply or skip, for a pass that neither unscales nor clips."""
    plain = decision.clone()
    for field in "multiplier", "limit":
        plain[Decision._fields.index(field)].fill_(getattr(Decision(), field))
    return plain
