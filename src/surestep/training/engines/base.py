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
        leaders: For each of `ranks`, the first that sees the same batches, as under tensor parallelism. A
            count that is summed over `ranks` comes only from those.
    """

    name = "none"
    shards = False  # whether each rank holds only a part of each parameter
    uses_fp16 = False  # whatever the dtypes of the parameters are

    def __init__(self, wrappers: Sequence[nn.parallel.DistributedDataParallel] = ()) -> None:
        self.ranks = self.replicas = Ranks()
        self.leaders, self.wrappers = [0], wrappers

    @property
    def partners(self) -> list[int]:
        """Those of `ranks` that see this rank's batches, itself included. Their leader comes first."""
        leader = self.leaders[self.ranks.rank]
        return [leader, *(rank for rank, its in enumerate(self.leaders) if its == leader != rank)]

    @property
    def leads(self) -> bool:
        return self.leaders[self.ranks.rank] == self.ranks.rank

    def window(self) -> Window:
        return Window()

    def admit(self, index: ParameterIndex) -> None:
        """Refuse parameters that the engine cannot train."""

    def check_replicas(self, index: ParameterIndex) -> None:
        """Refuse what `align` would destroy: once, before the model is changed. It is a collective."""

    def align(self, index: ParameterIndex, adapters: Sequence[Adapter]) -> None:
        """Make the replicas equal, once, when the stepper is built."""

    def unmanaged(self, params: Sequence[Tensor]) -> list[Tensor]:
        """The trainable ones that torch's engine does not know of."""
        return [param for param in params if param.requires_grad]

    def kept_equal(self, index: ParameterIndex) -> set[Tensor]:
        """The parameters that are not one rank's own. Any other may be, as an expert is."""
        return {param for param in index.optimized if param.requires_grad}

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
