"""One interface to every kind of optimizer. Nothing outside this package asks what kind one is.

`base.py` defines the interface. An adapter holds only its optimizer and its ranks, so it is cheap to make.

| adapter | for |
|---|---|
| `ForeignAdapter` | anyone else's optimizer |
| `BareAdapter` | the same, with `foreign_masters=False` |
| `MasterWeightsAdapter` | a foreign optimizer inside `MasterWeights` |
| `FusedAdapter` | ours |
| `ZeroAdapter` | `ZeroRedundancyOptimizer`, around the adapter of this rank's partition |

An optimizer in Accelerate's or Fabric's wrapper gets the adapter of what is inside, with a `wrapper`.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from torch import Tensor
from torch.optim import Optimizer

from surestep.optim.adapters.base import Adapter, GradientTables
from surestep.optim.adapters.foreign import BareAdapter, ForeignAdapter
from surestep.optim.adapters.fused import FusedAdapter
from surestep.optim.adapters.masters import MasterWeightsAdapter
from surestep.optim.adapters.parts import Part
from surestep.optim.adapters.saved import WHOLE, Saved, SavedGroup
from surestep.optim.adapters.wrappers import refuse_buried, wrapper_of
from surestep.optim.adapters.zero import ZeroAdapter, zero_class
from surestep.optim.base import optimizer_list
from surestep.optim.foreign import is_per_sample, is_second_order, refuse_unguardable
from surestep.optim.fused import Fused
from surestep.optim.masters import MasterWeights

__all__ = [
    "WHOLE",
    "Adapter",
    "GradientTables",
    "Part",
    "Saved",
    "SavedGroup",
    "adapt",
    "adapt_all",
    "adapter_by_parameter",
]


def adapt(optimizer: Optimizer, foreign_masters: bool = True) -> Adapter:
    if wrapper := wrapper_of(optimizer):
        adapter = adapt(optimizer_list(wrapper.inner)[0], foreign_masters)
        adapter.wrapper = wrapper
        return adapter
    if isinstance(optimizer, Fused):
        return FusedAdapter(optimizer)
    if isinstance(optimizer, MasterWeights):
        return MasterWeightsAdapter(optimizer)
    if (zero := zero_class()) and isinstance(optimizer, zero):
        return ZeroAdapter(optimizer, partial(adapt, foreign_masters=foreign_masters))
    return ForeignAdapter(optimizer) if foreign_masters else BareAdapter(optimizer)


def adapt_all(optimizer: Optimizer | Sequence[Optimizer], foreign_masters: bool = True) -> list[Adapter]:
    """The adapters for an `optimizer` argument, which is one optimizer or several, if they can be guarded."""
    if not isinstance(foreign_masters, bool):
        raise ValueError(f"foreign_masters={foreign_masters!r}: must be True or False")
    adapters = [adapt(each, foreign_masters) for each in optimizer_list(optimizer)]
    for adapter in adapters:
        if not (isinstance(adapter, FusedAdapter) and adapter.takes_requests()):  # the plain path stays short
            refuse_unguardable(adapter.optimizer)
            refuse_buried(adapter.optimizer)
            adapter.second_order = is_second_order(adapter.optimizer)
            adapter.per_sample = is_per_sample(adapter.optimizer)
    return adapters


def adapter_by_parameter(adapters: Sequence[Adapter]) -> dict[Tensor, Adapter]:
    """The adapter that keeps each parameter's state on this rank."""
    return {param: adapter for adapter in adapters for param in adapter.owned()}
