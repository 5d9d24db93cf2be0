"""Anyone else's optimizer. It gets true gradients in `.grad`, and masters once it has half parameters."""

from __future__ import annotations

from surestep.optim.adapters.base import Adapter
from surestep.optim.adapters.masters import MasterWeightsAdapter
from surestep.optim.base import Changes, any_half
from surestep.optim.masters import MasterWeights


class ForeignAdapter(Adapter):
    def with_masters(self, changes: Changes) -> Adapter:
        if not any_half(self.parameters(), changes):
            return self
        return MasterWeightsAdapter(MasterWeights(self.optimizer))
