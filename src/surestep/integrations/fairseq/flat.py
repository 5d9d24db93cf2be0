"""fairseq keeps the masters and each moment as one flat tensor. Ours are kept for each parameter."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from surestep import MasterWeights
from surestep.host_api import HALF, adapter_for, laid_out_like, refuse_shared
from surestep.integrations.fairseq.rules import NAG, Adam


def _trainable(params: Sequence[Tensor]) -> list[Tensor]:
    return [param for param in params if param.requires_grad]


def _size(params: Sequence[Tensor]) -> int:
    return sum(map(Tensor.numel, params))


def _starts(params: Sequence[Tensor]) -> Iterator[tuple[Tensor, int]]:
    start = 0
    for param in params:
        yield param, start
        start += param.numel()


def _part(flat: Tensor, param: Tensor, start: int) -> Tensor:
    return flat.detach()[start : start + param.numel()].view(param.shape)


def _entry(flat_state: Mapping[str, Any], param: Tensor, start: int) -> dict[str, Any]:
    """One parameter's share of the state: views of the flat tensors, and its own copy of all else."""
    return {
        key: _part(value, param, start) if _is_flat(key, value) else deepcopy(value)
        for key, value in flat_state.items()
    }


def _is_flat(key: str, value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim == 1 and key != "step"


def flattened(params: Sequence[Tensor]) -> nn.Parameter:
    """The trainable parameters, as one fp32 parameter."""
    if not (trainable := _trainable(params)):
        raise ValueError("params: none requires grad, so there is nothing to optimize")
    flat = torch.empty(_size(trainable), dtype=torch.float32, device=trainable[0].device)
    for param, start in _starts(trainable):
        _part(flat, param, start).copy_(param.detach())
    return nn.Parameter(flat)


class Masters:
    """Turns an optimizer of one flat parameter into one of the model's, whose masters lie in the flat one."""

    def __init__(self, optimizer: Optimizer, flat: Tensor, params: list[Tensor]) -> None:
        refuse_shared(params, lambda: [f"parameter {at}" for at in range(len(params))])
        members = params if flat.numel() == _size(params) else _trainable(params)
        if (flat.dtype, flat.shape) != (torch.float32, (_size(members),)):
            raise ValueError(
                f"fp32_params: got a {flat.dtype} tensor of shape {tuple(flat.shape)}; give the "
                f"{_size(members)} elements of params as one flat fp32 parameter"
            )
        if [list(map(id, group["params"])) for group in optimizer.param_groups] != [[id(flat)]]:
            raise ValueError("fp32_optimizer: must be built on [fp32_params] alone, and be used only once")
        self._flat, self._places = flat, list(_starts(members))
        group, state = optimizer.param_groups[0], optimizer.state.pop(flat, None)
        group["params"] = list(params)
        group.pop("param_names", None)
        for param, start in self._places if state else ():  # Adagrad, for one, starts with state
            optimizer.state[param] = {
                key: laid_out_like(param, value, copy=True) if _is_flat(key, state[key]) else value
                for key, value in _entry(state, param, start).items()
            }
        self.optimizer = optimizer if adapter_for(optimizer).keeps_masters else MasterWeights(optimizer)
        self._adopt()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "keeper" in state:  # its name in pickles of release 0.1.0
            self.optimizer = vars(self).pop("keeper")

    def _adopt(self) -> None:
        adapter = adapter_for(self.optimizer)
        for param, start in self._places:
            if param.dtype in HALF and param.requires_grad:
                adapter.set_master(param, laid_out_like(param, _part(self._flat, param, start)))

    def refresh(self) -> None:
        """Copy in the values that cannot lie in the flat parameter, such as fp32 or channels_last ones."""
        adapter, base = adapter_for(self.optimizer), self._flat.data_ptr()
        for param, start in self._places:
            master = adapter.master(param)
            if master is None or master.data_ptr() != base + 4 * start:
                _part(self._flat, param, start).copy_((param if master is None else master).detach())

    def load(self, packed: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(packed)
        self.refresh()
        self._adopt()


def from_fairseq(saved: Mapping[str, Any], optimizer: Optimizer) -> dict[str, Any]:
    """A state that fairseq wrote, as one of `optimizer`, with an entry for each trainable parameter."""
    params = adapter_for(optimizer).parameters()
    state, group = _entries(saved, params), {**saved["param_groups"][0], "params": list(range(len(params)))}
    if isinstance(optimizer, Adam):
        if any("exp_avg_scale" in entry for entry in state.values()):
            raise ValueError("state_dict: --fp16-adam-stats has scaled its moments; reset the optimizer")
        if (step := group.pop("step", None)) is not None:  # with Apex installed, fairseq's adam counts there
            state = {at: {**entry, "step": step} for at, entry in state.items() if entry}
    if isinstance(optimizer, NAG):
        if "lr_old" not in group:
            raise ValueError(
                "state_dict: it has no 'lr_old', so nag did not save it; use the optimizer that did"
            )
        rate, group["nesterov"] = group.pop("lr_old"), False
        for entry in state.values():
            if rate and "momentum_buffer" in entry:
                entry["momentum_buffer"] = entry["momentum_buffer"].float() / -rate
    return {"state": state, "param_groups": [group]}


def _entries(saved: Mapping[str, Any], params: list[Tensor]) -> dict[int, dict[str, Any]]:
    """The state of each trainable parameter, by its position."""
    groups, trainable = saved["param_groups"], _trainable(params)
    if (lengths := [len(group["params"]) for group in groups]) not in ([1], [len(params)]):
        raise ValueError(
            f"state_dict: its groups have {lengths} parameters, so it is not this FP16Optimizer's state, "
            f"which has one flat parameter, or {len(params)} if they are not flattened; reset the optimizer"
        )
    found = [saved["state"].get(key, {}) for key in groups[0]["params"]]
    if len(found) > 1:  # --fp16-no-flatten-grads, or --bf16
        return {at: {**found[at]} for at, param in enumerate(params) if param.requires_grad}
    for key, value in found[0].items():
        # Given frozen parameters, fairseq makes room for them, but packs the others to the front.
        if _is_flat(key, value) and len(value) not in (_size(trainable), _size(params)):
            raise ValueError(
                f"state_dict: its {key} has {len(value)} elements, but the trainable parameters have "
                f"{_size(trainable)}; it is of another model, or other parameters were frozen"
            )
    positions = {id(param): at for at, param in enumerate(params)}
    return {positions[id(param)]: _entry(found[0], param, start) for param, start in _starts(trainable)}
