"""Taking gradients out of the static buffers of CUDA graphs.

A graphed model returns aliases of buffers that its next replay overwrites, forward or backward. Where `.grad`
is None, autograd adopts such an alias. So a gradient that has to outlast its micro-batch is copied.
"""

from __future__ import annotations

from collections.abc import Iterable
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from surestep.common.torch_private import compiles_cuda_graphs, is_alias
from surestep.kernels.memory import is_plain

_copies: WeakValueDictionary[int, Tensor] = WeakValueDictionary()  # that were made here, by their `id`


def own_gradients(params: Iterable[Tensor]) -> bool:
    """Copy each `.grad` whose memory someone else may write to. Returns whether there was one."""
    unseen = compiles_cuda_graphs()  # the compiler's graphs keep their buffers without holding a reference
    borrowed = [
        (param, gradient)
        for param in params
        if (gradient := param.grad) is not None
        and is_plain(gradient)
        and (is_alias(gradient) or (unseen and not gradient.is_cpu))
        and _copies.get(id(gradient)) is not gradient
    ]
    if not borrowed:
        return False
    with torch.no_grad():
        copies = [torch.empty_like(gradient) for _, gradient in borrowed]
        torch._foreach_copy_(copies, [gradient for _, gradient in borrowed])
    for (param, _), copy in zip(borrowed, copies, strict=True):
        param.grad = _copies[id(copy)] = copy
    return True
