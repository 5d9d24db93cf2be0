"""`export`: a model's weights as one safetensors file.

The file is a JSON header and the tensors' bytes, and is written here. The library needs all tensors in
memory at once, and writes through a temporary file of its own, which a kill leaves behind.
"""

from __future__ import annotations

import json
import sys
from collections import deque
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from surestep.checkpoint.atomic import replacing
from surestep.checkpoint.spread import differing
from surestep.checkpoint.state import dtype_name
from surestep.common.dtypes import HALF
from surestep.errors import listing
from surestep.optim.overlap import is_plain
from surestep.parallel.shards import local, whole
from surestep.training.core import Core
from surestep.training.weight_access import read_weights

_FLOATS = *HALF, torch.float32, torch.float64
_CODES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}


def export(path: Path, core: Core, ema: bool, frozen: bool, dtype: torch.dtype) -> None:
    if dtype not in _FLOATS:
        raise ValueError(f"dtype={dtype!r}: must be one of {', '.join(map(str, _FLOATS))}")
    if sys.byteorder != "little":
        raise RuntimeError("export needs a little-endian machine; give fp32_weights() to safetensors")
    core.status.refuse_if_torn()
    weights, ranks = read_weights(core, ema, frozen), core.engine.ranks
    tensors = _untied(_storable(weights.state))
    _refuse_own_parameters(core, tensors)
    dtypes = {
        name: dtype if tensor.dtype in _FLOATS and tensor not in weights.quantized else tensor.dtype
        for name, tensor in tensors.items()
    }
    names = sorted(tensors, key=lambda name: -dtypes[name].itemsize)  # which keeps every tensor aligned
    values = (whole(weights.read(tensors[name])) for name in names)
    with ranks.together():
        try:
            if ranks.rank == 0:
                with replacing(path) as file:
                    file.write(_header((name, tensors[name], dtypes[name]) for name in names))
                    for name in names:
                        file.write(_bytes(name, next(values), dtypes[name], tensors[name]))
        finally:
            if ranks.size > 1:  # every rank takes part in every gather, even once rank 0 has failed to write
                deque(values, maxlen=0)


def _refuse_own_parameters(core: Core, tensors: Mapping[str, Tensor]) -> None:
    params = {name: each for name, each in tensors.items() if isinstance(each, nn.Parameter)}
    unequal = core.engine.ranks.values(differing(core, params, params))
    if names := sorted(set().union(*unequal)):
        raise ValueError(
            f"{listing(names)}: each rank has its own, and one file would hold only those of rank 0; keep "
            "them with surestep.save, or give each rank's fp32_weights() to torch.save"
        )


def _storable(state: Mapping[str, Any]) -> Mapping[str, Tensor]:
    def fits(value: Any) -> bool:
        if not isinstance(value, Tensor) or dtype_name(value.dtype) not in _CODES:
            return False
        wraps_others = hasattr(local(value), "__tensor_flatten__")
        return value.layout == torch.strided and not wraps_others

    if others := [name for name, value in state.items() if not fits(value)]:
        raise ValueError(
            f"{listing(others)}: in the model's state dict, but safetensors holds only plain, dense tensors; "
            "leave a frozen one out with frozen=False, or give fp32_weights() to torch.save"
        )
    return state


def _untied(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Each tensor under its first name. Two parameters over the same memory are tied too."""
    first: dict[object, str] = {}
    for name, each in state.items():
        in_memory = is_plain(each) and each.data_ptr()
        # On MPS the address is a handle plus the offset, so it tells two tensors apart only with the offset.
        where = (each.device, each.data_ptr(), each.storage_offset()) if in_memory else None
        place = (where, each.dtype, each.shape, each.stride()) if in_memory else id(each)
        first.setdefault(place if each.numel() else name, name)
    return {name: state[name] for name in first.values()}


def _header(entries: Iterable[tuple[str, Tensor, torch.dtype]]) -> bytes:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}  # which Transformers asks for
    end = 0
    for name, tensor, dtype in entries:
        start, end = end, end + tensor.numel() * dtype.itemsize
        header[name] = {
            "dtype": _CODES[dtype_name(dtype)],
            "shape": tensor.shape,
            "data_offsets": (start, end),
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _bytes(name: str, value: Tensor, dtype: torch.dtype, original: Tensor) -> memoryview:
    stored = value.to("cpu", dtype).resolve_conj().resolve_neg()
    # A buffer far below zero is an attention mask, which works as well with -inf.
    infinite = torch.isinf if isinstance(original, nn.Parameter) else torch.isposinf
    if dtype == torch.float16 and infinite(stored).sum() > infinite(value).sum().cpu():
        raise ValueError(
            f"{listing([name])}: values beyond 65504 would be infinite in fp16; use bf16 or fp32"
        )
    flat = stored.contiguous().as_strided([stored.numel()], [1])
    return flat.view(torch.uint8).numpy().data
