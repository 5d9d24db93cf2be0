"""What the rest of surestep may ask of an optimizer, with the answers for a plain `torch.optim` one."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from surestep.common.dtypes import HALF
from surestep.common.names import group_names, parameter_names
from surestep.common.torch_private import mark_stepped, sparse_values
from surestep.errors import log_once
from surestep.kernels.batched import widened
from surestep.kernels.choice import shapes
from surestep.kernels.records import Clip, Decision
from surestep.kernels.table import Table
from surestep.optim.adapters.parts import Part
from surestep.optim.adapters.saved import Saved, load, save
from surestep.optim.adapters.wrappers import Wrapper
from surestep.optim.averaging import Averaging, Stored
from surestep.optim.base import MASTER, Changes, innermost, parameters
from surestep.optim.foreign import averages_for_itself, family, refuse_per_sample, snapshot, widen_state
from surestep.optim.gradients import Held, gradients_of, multiply_gradients
from surestep.optim.interception import own_method
from surestep.optim.plan import Prepared
from surestep.optim.storage import RESIDUE
from surestep.parallel import shards
from surestep.parallel.ranks import ALONE, Ranks


class GradientTables(NamedTuple):
    """An optimizer's gradients, sorted into tables for the kernels."""

    adapter: Adapter
    held: Held
    present: list[bool]  # which parameters have a gradient; the tables' members count only those
    columns: list[Table]
    sharded: bool
    fused: bool = False  # our kernels will unscale, clip and skip, so the host need not read the decision
    prepared: Prepared | None = None  # the update's own tables, if no other code will run before it
    averaging: Averaging | None = None  # the weight average, which our kernels move as they write the weights
    freed: bool = False  # the gradients were measured and freed during backward, so `held` has none


def placed(params: list[Tensor]) -> bool:
    """Cut each sharded gradient as its parameter is cut. Returns whether any parameter is sharded."""
    if sharded := shards.any_sharded(params):
        shards.place_gradients(params)
    return sharded


class Adapter:
    checks_repeats = False  # whether the optimizer itself refuses a parameter that is listed twice
    copies_on_load = False  # whether its `load_state_dict` copies the tensors that it is given
    keeps_masters = False
    masters_are_outside = False  # in a `MasterWeights`, of which the optimizer itself knows nothing
    needs_masters = True  # for half parameters, unless its user has said otherwise
    partitions: int | None = None  # the number of ranks that its state is divided among, if it is
    second_order = False  # whether its `step` differentiates the gradients
    per_sample = False  # whether its `step` ignores `.grad`, and uses what backward left beside it
    storage_options: Collection[str] = ()  # of its groups: those that a load leaves as they are
    wrapper: Wrapper | None = None  # the trainer's, if it is in one
    replicas = ALONE  # the ranks whose plain parameters get the same gradients. A stepper's engine sets it

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer

    @property
    def outer(self) -> Optimizer:
        """The optimizer as its user holds it: inside the trainer's wrapper, if there is one."""
        return self.wrapper.outer if self.wrapper else self.optimizer

    @property
    def kind(self) -> str:
        """Its name in a checkpoint. Ours have the names of torch's, so each loads what the other saved."""
        return type(innermost(self.optimizer)).__name__

    def parameters(self) -> list[Tensor]:
        return parameters(self.optimizer)

    def owned(self) -> list[Tensor]:
        """The parameters whose state this rank keeps."""
        return self.parameters()

    def has_updated(self, param: Tensor) -> bool:
        """Whether this rank has state that an update made for the parameter. A cast makes only a master."""
        return bool(self.optimizer.state.get(param, {}).keys() - {MASTER, RESIDUE})

    def names(self, model: nn.Module) -> list[str]:
        """A name for each parameter: the model's, or else its place in the groups."""
        known, places = parameter_names(model), group_names(self.optimizer.param_groups)
        return [known.get(param, place) for param, place in zip(self.parameters(), places, strict=True)]

    def stands_for(self, optimizer: Optimizer) -> bool:
        """Whether `optimizer` has this one's groups and state: it is the same, or was given masters."""
        return optimizer is self.optimizer

    def attribute(self, name: str, default: Any) -> Any:
        """An option that the optimizer which makes the update keeps on itself, and not in its groups."""
        return getattr(self.optimizer, name, default)

    def needs_whole_tensors(self) -> bool:
        """Whether one element's update is known to depend on the other elements of its tensor."""
        return False

    def talks_to_other_ranks(self) -> bool:
        """Whether its `step` is a collective of its own, over ranks that it does not name."""
        return self.partitions is None and averages_for_itself(self.optimizer)

    # Updating

    def gather(self, held: Held) -> GradientTables:
        """Find each gradient, in `held` or else in `.grad`."""
        params = self.parameters()
        sharded, found = placed(params), gradients_of(params, held)
        gradients = [shards.local(gradient) for gradient in found if gradient is not None]
        columns = [Table(shape, [shape.pick(gradients)]) for shape in shapes(gradients)]
        return GradientTables(self, held, [each is not None for each in found], columns, sharded)

    def obstacle_to_parts(self) -> str | None:
        """Why it cannot update a few parameters at a time, while the others have no gradient yet."""
        return f"{type(innermost(self.optimizer)).__name__} is not one of surestep's optimizers"

    def part(self) -> Part:
        """What does that, if there is no obstacle."""
        raise NotImplementedError

    def mark_stepped(self) -> None:
        """Keep schedulers from warning that `step()` was forgotten, when an update is skipped."""
        for each in family(self.outer):
            mark_stepped(each)

    def check_graphs(self, held: Held, factor: float | Tensor) -> None:
        """For a second-order optimizer: raise unless each `.grad` has the graph of the true gradient."""
        params = self.parameters()
        found = [each for each in gradients_of(params, held) if each is not None]
        changed = factor != 1 or held or (self.keeps_masters and any(p.dtype in HALF for p in params))
        if found and (changed or not any(each.requires_grad for each in found)):
            raise ValueError(
                f"optimizer: {self.kind} differentiates the gradients, so they must reach it as backward "
                "made them; use create_graph=True, fp32 parameters, no loss scale and no sample weights"
            )

    def refuse_edits(self, what: str) -> None:
        """Raise if `what`, which changes `.grad` after the backward pass, would not reach the update."""
        if self.per_sample:
            refuse_per_sample(self.optimizer, what)

    def check_unedited(self, factor: float | Tensor, clip: Clip) -> None:
        """For a per-sample optimizer: raise unless the backward pass has made the true gradient."""
        if factor != 1:
            self.refuse_edits("a loss scale, accumulation or sample weights")
        if min(clip.norm, clip.value) < math.inf:
            self.refuse_edits("clip_norm or clip_value")
        if self.keeps_masters and any(param.dtype in HALF for param in self.parameters()):
            self.refuse_edits("half parameters")

    def apply(self, gradients: GradientTables, decision: Tensor) -> None:
        """Update the weights. Unless `gradients.fused`, the caller has seen that the decision is to apply."""
        read, params = Decision.read(decision), self.parameters()
        found = zip(params, gradients_of(params, gradients.held), strict=True)
        narrow = {id(p): each for p, each in found if each is not None and each.dtype in HALF}
        held = self._true_gradients(gradients.held, read, without=narrow)
        unchanged = read.multiplier == 1 and read.limit == math.inf
        for param in params:
            if param.dtype in HALF and id(param) in held and id(param) not in narrow:
                _round_into_grad(param, held[id(param)], read)
            elif id(param) in narrow and not (unchanged and narrow[id(param)] is param.grad):
                true = widened(narrow[id(param)].detach())  # one at a time, since it is an fp32 copy
                multiply_gradients([param], {id(param): true}, read.multiplier, read.limit)
                _round_into_grad(param, true, read)
        self.optimizer.step()

    @torch.no_grad()
    def _true_gradients(self, held: Held, decision: Decision, without: Collection[int] = ()) -> Held:
        """Unscale and clip, in `.grad`. The fp32 gradients of half parameters are in what is returned."""
        held = {key: total.coalesce() if total.is_sparse else total for key, total in held.items()}
        params = [param for param in self.parameters() if id(param) not in without]
        for param in params:
            if id(param) in held and param.dtype not in HALF:
                param.grad = held[id(param)]
        multiply_gradients(params, held, decision.multiplier, decision.limit)
        return held

    # Masters

    def with_masters(self, changes: Changes) -> Adapter:
        """An adapter that can train these parameters once they have the dtypes in `changes`."""
        return self

    def master(self, param: Tensor) -> Tensor | None:
        """The master in fp32. It is stale wherever the weight has been edited since."""
        return None

    def set_master(self, param: Tensor, master: Tensor | None) -> None:
        """Take `master` itself, or as much of it as the layout stores. None drops the master."""

    def store_masters(self, wanted: bool) -> None:
        """Choose whether half parameters have masters, if the optimizer can update them without."""

    def drop_working_masters(self) -> None:
        """Drop the masters of an optimizer that cannot. Its next update makes new ones from the weights."""

    def adopt_loaded_masters(self) -> None:
        """After someone else's cast: take over the masters of a state dict that was loaded before it."""

    def full_value(self, param: Tensor) -> Tensor:
        """What the next update starts from: the master, and the weight where that has been edited."""
        return param.detach()

    def stored(self, param: Tensor) -> Stored | None:
        """How a kernel reads `full_value`. None if that is the weight itself."""
        return None

    def check_cast(self, changes: Changes, names: Mapping[Tensor, str]) -> None:
        """Raise if a parameter could not be trained after the cast."""

    def cast(self, changes: Changes) -> None:
        """Cast those of its parameters that need a master, or have one. The caller casts the others."""

    def fit_state(self, changes: Changes) -> None:
        """After a cast: bring the state that the parameters already have into line with their new dtypes."""
        widen_state(self.optimizer, changes)

    def align_masters(self, ranks: Ranks) -> None:
        """Give every rank the masters of rank 0. DDP does that for the weights only."""

    # Saving and restoring

    def save(self) -> Saved:
        """The state that this rank keeps. Its tensors are the live ones."""
        return save(self.optimizer, own_method(self.optimizer, "state_dict")())

    def restore(self, saved: Saved, names: Mapping[Tensor, str], recast: Collection[Tensor]) -> None:
        """Load a state, whose groups are in the optimizer's order. `recast` were saved in another dtype."""
        load(self.optimizer, saved.as_torch_stores_it(names), keep_dtypes=set(self.parameters()) - {*recast})

    def start_restoring(
        self, saved: Saved, names: Mapping[Tensor, str], recast: Collection[Tensor]
    ) -> list[Callable[[], None]]:
        """`restore`, as far as it could be refused. Returns the rest, to call once the old state is freed."""
        self.restore(saved, names, recast)
        return []

    def snapshot(self) -> Callable[[], None]:
        """Returns a function that undoes a `restore`. Loading writes to no tensor, so none is copied."""
        return snapshot(self.optimizer)


@torch.no_grad()
def _round_into_grad(param: Tensor, true: Tensor, decision: Decision) -> None:
    """Give a half parameter without a master its true gradient, rounded once."""
    if decision.norm > (largest := torch.finfo(param.dtype).max):
        entries = sparse_values(true) if true.is_sparse else shards.local(true)
        if (entries.abs() > largest).any():
            log_once(f"a true gradient was cut to {largest:g} to fit {param.dtype}; clip it, or use masters")
            entries.clamp_(-largest, largest)
    param.grad = true.to(param.dtype)


def copy_options(groups: list[dict[str, Any]], optimizer: Optimizer) -> None:
    for source, target in zip(groups, optimizer.param_groups, strict=True):
        target.update({key: value for key, value in source.items() if key not in ("params", "param_names")})
