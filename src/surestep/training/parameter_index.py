"""Which parameters a stepper trains, under which names, and whether that still holds."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from itertools import chain
from operator import attrgetter, is_, methodcaller
from typing import Any

import torch
from torch import Tensor, nn

from surestep.common.names import optimizer_names, parameter_names
from surestep.common.torch_private import registries
from surestep.errors import listing
from surestep.kernels.choice import backend_for
from surestep.kernels.table import device_of
from surestep.optim.adapters import Adapter
from surestep.optim.base import refuse_shared

_values, _parameters = methodcaller("values"), methodcaller("parameters")
_traits = attrgetter("dtype", "device", "requires_grad")


class ParameterIndex:
    """The parameters of a model and of its optimizers, and a cheap check that they are still the same."""

    def __init__(
        self, model: nn.Module, adapters: Sequence[Adapter], previous: ParameterIndex | None = None
    ) -> None:
        self.name_of = parameter_names(model)
        self.everything = list(self.name_of)
        self.optimized = [param for adapter in adapters for param in adapter.parameters()]
        self._refuse_strangers(adapters, previous)
        self.names = [self.name_of[param] for param in self.optimized]
        refuse_shared(self.optimized, lambda: self.names)

        self.updated = False  # whether an update has been made with this index
        self._trainable = {param for param in self.everything if param.requires_grad}
        self._trained_before: set[Tensor] = (
            previous.trained().intersection(self.everything) if previous else set()
        )

        claimed = set(self.optimized)
        self.unclaimed = [
            n for param, n in self.name_of.items() if param.requires_grad and param not in claimed
        ]
        known = set(previous.unclaimed if previous else ())
        if new := [name for name in self.unclaimed if name not in known]:
            message = f"{listing(new)}: trainable but in no optimizer, so never updated; add or freeze them"
            warnings.warn(message, stacklevel=4)

        devices = list(dict.fromkeys(param.device for param in self.everything))
        self.device_types = list(dict.fromkeys(device.type for device in devices))
        self.autocast_types = list(filter(torch.amp.is_autocast_available, self.device_types))
        deferring = [d for d in dict.fromkeys(map(device_of, self.optimized)) if backend_for(d).defers]
        self.defers = bool(deferring)
        self.home = deferring[0] if deferring else torch.device("cpu")  # of the loss scale and the tallies

        found = [registry for module in model.modules() for registry in registries(module)]
        self._registries = [registry for registry in found if registry]
        self._empty = [registry for registry in found if not registry]  # most are; they are quick to check
        self._renamable = [each for each in self._registries if isinstance(each, dict)]  # not TorchScript's
        self._members = self._members_now(adapters)
        self._traits = self._traits_now()

    @property
    def graphable(self) -> bool:
        """Whether gradients may come from a device that replays graphs."""
        return self.defers or self.device_types != ["cpu"]

    def trained(self) -> set[Tensor]:
        """The parameters that were trainable at some update of this stepper."""
        return self._trained_before | self._trainable if self.updated else self._trained_before

    def is_current(self, adapters: Sequence[Adapter]) -> bool:
        members = self._members_now(adapters)
        same = len(members) == len(self._members) and all(map(is_, members, self._members))
        return same and not any(self._empty) and self._traits == self._traits_now()

    def _members_now(self, adapters: Sequence[Adapter]) -> list[Any]:
        return list(chain(*map(_values, self._registries), *map(_parameters, adapters)))

    def _traits_now(self) -> list[list[Any]]:
        keys = list(map(tuple, self._renamable))  # pruning renames a parameter, and may keep its place
        return [keys, list(map(_traits, self.everything))]

    def _refuse_strangers(self, adapters: Sequence[Adapter], previous: ParameterIndex | None) -> None:
        strangers = [at for at, param in enumerate(self.optimized) if param not in self.name_of]
        if not strangers:
            return
        before: Mapping[Tensor, str] = previous.name_of if previous else {}
        if replaced := [before[self.optimized[at]] for at in strangers if self.optimized[at] in before]:
            raise RuntimeError(
                f"{listing(replaced)}: the model has replaced these parameters (load_state_dict with "
                "assign=True, or a new layer), so the optimizer would train the old ones; load in place, or "
                "build the optimizer and the stepper afterwards"
            )
        names = optimizer_names([adapter.optimizer.param_groups for adapter in adapters])
        raise ValueError(
            f"{listing([names[at] for at in strangers])}: in the optimizer but not in the model; pass every "
            "trained module in an nn.ModuleDict, and build the optimizer after any load with assign=True"
        )
