"""Formats in torch operations: the definition of every bit that is stored. Checkpoints depend on it.

docs/reference/layout-bits.md says the same in words. Bits are held in int32, whose arithmetic wraps around.
`noise` is 32 random bits for each element, of which a format adds the top ones to those that it drops.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from surestep.common.dtypes import HALF
from surestep.kernels.records import LARGEST_CODED, MIX, RANGE, SCALED, STRIDE

_SIGN = -0x80000000


def _bits(x: Tensor) -> Tensor:
    return x.float().view(torch.int32)


def _floats(bits: Tensor) -> Tensor:
    return bits.view(torch.float32)


def _top(bits: Tensor, count: int) -> Tensor:
    return (bits >> (32 - count)) & ((1 << count) - 1)


def order_of(tensor: Tensor) -> list[int]:
    """The dimensions as they lie in memory, outermost first. Blocks and noise follow this order."""
    long = [dim for dim, size in enumerate(tensor.shape) if size > 1 and tensor.numel()]
    long.sort(key=tensor.stride().__getitem__, reverse=True)
    return [dim for dim in range(tensor.ndim) if dim not in long] + long


def in_order(flat: Tensor, shape: Sequence[int], order: Sequence[int]) -> Tensor:
    """A view of flat memory as a tensor whose dimensions lie in that order."""
    return flat.view([shape[dim] for dim in order]).permute([order.index(dim) for dim in range(len(order))])


def _blocks(x: Tensor, like: Tensor) -> Tensor:
    flat = x.permute(order_of(like)).reshape(-1)
    return torch.nn.functional.pad(flat, (0, -len(flat) % SCALED)).view(-1, SCALED)


def _unblocked(blocks: Tensor, like: Tensor) -> Tensor:
    return in_order(blocks.view(-1)[: like.numel()], like.shape, order_of(like))


def _mix(x: Tensor) -> Tensor:
    x = (x ^ _top(x, 16)) * (MIX[0] - 2**32)
    x = (x ^ _top(x, 19)) * (MIX[1] - 2**32)
    return x ^ _top(x, 16)


def noise_for(param: Tensor, seed: Tensor, step: Tensor) -> Tensor:
    """Random bits: one hash for each block, times a different odd number for each element."""
    key = _mix(_mix(seed) + step.int())
    blocks, places = (torch.arange(n, device=param.device) for n in (-(-param.numel() // SCALED), SCALED))
    return _unblocked(_mix(blocks.int() ^ key)[:, None] * (1 + places * STRIDE).int(), param)


def healed(master: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
    """The full value of a half weight: its master, or the weight itself where that has been edited."""
    return torch.where(master.to(weight.dtype) == weight, master, weight.to(master.dtype), out=out)


def _bf16(x: Tensor, carry: Tensor | int) -> Tensor:
    """Add `carry` to the bits and keep the top half. NaNs are kept apart, or some would become numbers."""
    return torch.where(x == x, (_bits(x) + carry) >> 16, 0x7FC0).short().view(torch.bfloat16)


def split(master: Tensor) -> tuple[Tensor, Tensor]:
    """A weight and its residue. Ties round away from zero, since a residue of +2**15 would not fit."""
    return _bf16(master, 0x8000), _bits(master).short()


def joined(weight: Tensor, residue: Tensor) -> Tensor:
    """The fp32 master. A weight set to 0 or infinity can give NaN with its old residue, and is used alone."""
    master = _floats(_bits(weight) + residue)
    return torch.where(master == master, master, weight.float())


def _decoded(codes: Tensor, scales: Tensor) -> Tensor:
    bits, base = _blocks(codes.int(), codes), scales.int()[:, None] << 23
    if not codes.dtype.is_signed:
        return _unblocked(_floats((bits << 20) + base), codes)
    size = (bits & 0x7F) << 20
    return _unblocked(_floats(torch.where(size > 0, size + base, 0) | (bits & _SIGN)), codes)


def _encode(x: Tensor, codes: Tensor, scales: Tensor, noise: Tensor) -> None:
    signed = codes.dtype.is_signed
    rounded = _blocks((_bits(x) + _top(noise, 20)) >> 16, codes)
    size = (rounded & 0x7FFF).clamp_(max=LARGEST_CODED)
    # From the values as rounded, so that encoding what was decoded gives the same bytes again.
    scale = ((size.amax(1, keepdim=True) >> 7) - RANGE[signed]).clamp_(min=0)
    code = (size - (scale << 7)).clamp_(min=0) >> 4
    codes.copy_(_unblocked(code | ((rounded >> 15) << 7) if signed else code, codes))
    scales.copy_(scale[:, 0])


def load(name: str, values: Tensor, extra: Tensor | None) -> Tensor:
    """The values in at least fp32: the stored tensor itself, where one holds them so."""
    if extra is None:
        return values.float() if values.dtype in HALF else values
    if name == "bf16_split":
        return joined(values, extra)
    if name in ("int8", "uint8"):
        return _decoded(values, extra)
    return healed(extra, values, out=extra)


def store(name: str, x: Tensor, values: Tensor, extra: Tensor | None, noise: Tensor | None) -> None:
    """Store `x`, which `load` returned and the rule has updated in place."""
    if name == "bf16_split":
        assert extra is not None
        weight, residue = split(x)
        values.copy_(weight)
        extra.copy_(residue)
    elif name == "bf16_stochastic":
        assert noise is not None
        values.copy_(_bf16(x, _top(noise, 16)))
    elif name in ("int8", "uint8"):
        assert extra is not None and noise is not None
        _encode(x, values, extra, noise)
    elif x is not values:
        values.copy_(x)
