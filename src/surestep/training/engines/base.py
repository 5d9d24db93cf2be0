"""What a stepper asks of an engine, with the answers of one process."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn

from surestep.common.torch_private import reset_reducer
from surestep.optim.adapters import Adapter
from surestep.parallel.ranks import Ranks
from surestep.training.parameter_index import ParameterIndex
from surestep.training.window import Window


class Engine:
    """A group of one, which may still be wrapped in DDP. `shared.py` has what several ranks need besides.

    Attributes:
        ranks: All that train the model. They share one norm and one decision, and save together.
        replicas: Those of them that this rank averages its gradients with. Each has batches of its own, so
            `replicas.size` is how many micro-batches run at once.
        partners: The numbers in `ranks` of those that see this rank's batches, as under tensor parallelism.
            It is one of them. A count that is summed over `ranks` comes only from the one that `leads`.
    """

    name = "none"
    shards = False  # whether each rank holds only a part of each parameter
    uses_fp16 = False  # whatever the dtypes of the parameters are

    def __init__(self, wrappers: Sequence[nn.parallel.DistributedDataParallel] = ()) -> None:
        self.ranks = self.replicas = Ranks()
        self.wrappers = wrappers

    @property
    def partners(self) -> list[int]:
        return [self.ranks.rank]

    @property
    def leads(self) -> bool:
        """Whether this rank is the first of its partners."""
        return self.ranks.rank == self.partners[0]

    def window(self) -> Window:
        return Window()

    def admit(self, index: ParameterIndex) -> None:
        """Refuse parameters that the engine cannot train."""

    def align(self, index: ParameterIndex, adapters: Sequence[Adapter]) -> None:
        """Make the replicas equal, once, when the stepper is built."""

    def forward(self, last: bool) -> Sequence[AbstractContextManager[None]]:
        """The contexts for a forward pass. `last` says that its micro-batch ends the window."""
        return ()

    def in_graph(self, inputs: Any) -> Any:
        """The `inputs=` of a backward pass, as autograd knows them."""
        return inputs

    def keeps_apart(self, params: Sequence[Tensor]) -> bool:
        """Whether the window holds the whole gradient of this rank's micro-batches, and of no others."""
        return True

    def may_take(self, params: Sequence[Tensor]) -> Sequence[Tensor]:
        """Those whose gradient the engine does not need in `.grad` during the backward pass to come."""
        return () if self.wrappers else params  # on one rank DDP syncs every pass

    def at_rest(self) -> bool:
        """Whether the model holds its own parameters, and not stand-ins for a pass."""
        return True

    def rest(self) -> None:
        """Make it hold them."""

    def recover(self) -> None:
        """Make the model usable again after a backward pass that raised."""
        for wrapper in self.wrappers:
            reset_reducer(wrapper)
