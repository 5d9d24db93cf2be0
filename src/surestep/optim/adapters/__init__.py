"""One interface to every kind of optimizer. Nothing outside this package asks what kind one is.

`base.py` defines the interface. An adapter holds nothing but its optimizer, so it is cheap to make.

| adapter | for |
|---|---|
| `ForeignAdapter` | anyone else's optimizer |
| `MasterWeightsAdapter` | a foreign optimizer inside `MasterWeights` |
| `FusedAdapter` | ours |
| `ZeroAdapter` | `ZeroRedundancyOptimizer`, around the adapter of this rank's partition |
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from surestep.optim.adapters.base import Adapter, GradientTables
from surestep.optim.adapters.foreign import ForeignAdapter
from surestep.optim.adapters.fused import FusedAdapter
from surestep.optim.adapters.masters import MasterWeightsAdapter
from surestep.optim.adapters.saved import Saved, SavedGroup
from surestep.optim.adapters.zero import ZeroAdapter, zero_class
from surestep.optim.base import optimizer_list
from surestep.optim.fused import Fused
from surestep.optim.masters import MasterWeights

__all__ = ["Adapter", "GradientTables", "Saved", "SavedGroup", "adapt", "adapt_all", "adapter_by_parameter"]


def adapt(optimizer: Optimizer) -> Adapter:
    if isinstance(optimizer, Fused):
        return FusedAdapter(optimizer)
    if isinstance(optimizer, MasterWeights):
        return MasterWeightsAdapter(optimizer)
    if (zero := zero_class()) and isinstance(optimizer, zero):
        return ZeroAdapter(optimizer, adapt)
    return ForeignAdapter(optimizer)


def adapt_all(optimizer: Optimizer | Sequence[Optimizer]) -> list[Adapter]:
    """The adapters for an `optimizer` argument, which is one optimizer or several."""
    return list(map(adapt, optimizer_list(optimizer)))


def adapter_by_parameter(adapters: Sequence[Adapter]) -> dict[Tensor, Adapter]:
    """The adapter that keeps each parameter's state on this rank."""
    return {param: adapter for adapter in adapters for param in adapter.owned()}
