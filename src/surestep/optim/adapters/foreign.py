"""Anyone else's optimizer. It gets true gradients in `.grad`, and masters once it has half parameters."""

from __future__ import annotations

from surestep.optim.adapters.base import Adapter
from surestep.optim.adapters.masters import MasterWeightsAdapter
from surestep.optim.base import Changes, any_half
from surestep.optim.foreign import refuse_per_sample, states
from surestep.optim.interception import own_method
from surestep.optim.masters import MasterWeights
from surestep.optim.stand_ins import drop_masters


class ForeignAdapter(Adapter):
    def with_masters(self, changes: Changes) -> Adapter:
        if not any_half(self.parameters(), changes):
            return self
        refuse_per_sample(self.optimizer, "half parameters")
        adapter = MasterWeightsAdapter(MasterWeights(self.optimizer))
        adapter.wrapper, adapter.second_order = self.wrapper, self.second_order
        if self.wrapper:
            self.wrapper.hold(adapter.optimizer)
        return adapter


class BareAdapter(Adapter):
    """Under `foreign_masters=False`: the optimizer works on the half parameters themselves."""

    needs_masters = False

    def fit_state(self, changes: Changes) -> None:
        """Only the optimizer knows which of its state follows a parameter's dtype, and its load says so."""
        had_masters = drop_masters(self.optimizer)
        if had_masters or any(state.get(param) for state in states(self.optimizer) for param in changes):
            own_method(self.optimizer, "load_state_dict")(own_method(self.optimizer, "state_dict")())
