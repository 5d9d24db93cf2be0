"""At O1 a forward hook may take a half tensor out of `forward`, to an fp32 layer that is not under autocast.

Such layers get a pre-hook that widens it. Only a model that runs with forward hooks gets these, since they
would be in the way of scripting, quantizing and pickling the layers of any other.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from surestep.host_api import HALF, has_forward_hooks, map_leaves
from surestep.integrations.apex._casts import widened

# The layers that refuse a half input while their weights are fp32.
_STRICT = (
    *(nn.Linear, nn.Bilinear, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase),
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    *(nn.LayerNorm, nn.GroupNorm, nn.PReLU),
)
_BEFORE_SCRIPTING = "__prepare_scriptable__"  # `torch.jit.script` calls it, and scripts what it returns


def accept_hooked_outputs(model: nn.Module) -> None:
    if torch.compiler.is_compiling() or not has_forward_hooks(model):
        return
    for layer in model.modules():
        if isinstance(layer, _STRICT) and _BEFORE_SCRIPTING not in vars(layer):
            handle = layer.register_forward_pre_hook(_widen_inputs, with_kwargs=True)
            vars(layer)[_BEFORE_SCRIPTING] = partial(_remove_hook, layer, handle)


def _widen_inputs(layer: nn.Module, *inputs: Any) -> Any:
    """`inputs` are the arguments and the keywords. torch's quantization moves hooks, and omits the latter."""
    args, kwargs = inputs if len(inputs) == 2 else (*inputs, {})
    for given in (*args, *kwargs.values()):
        if isinstance(given, Tensor) and given.dtype in HALF:
            if torch.is_autocast_enabled(given.device.type):
                return None
            if getattr(next(layer.parameters(), None), "dtype", None) == torch.float32:
                return map_leaves(inputs if len(inputs) == 2 else args, widened)
    return None


def _remove_hook(layer: nn.Module, handle: Any) -> Any:
    handle.remove()
    vars(layer).pop(_BEFORE_SCRIPTING, None)
    return getattr(layer, _BEFORE_SCRIPTING, lambda: layer)()
