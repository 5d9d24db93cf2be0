"""How a parameter's state is stored, and how it gets from one way of storing it to another.

Stored state describes itself. A master is fp32 under `master`, or int16 under `residue`. A moment's dtype is
its format, and 8-bit codes have their scales beside them. The bits are defined in `kernels/formats.py`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from surestep.common.dtypes import HALF, wide
from surestep.kernels import formats
from surestep.kernels.formats import order_of
from surestep.kernels.records import PLAIN, SCALED, STOCHASTIC
from surestep.optim.base import MASTER, laid_out_like

State = dict[str, Any]

OPTIONS = {"master": ("fp32", "split", "none"), "moments": ("fp32", "bf16", "int8")}
RESIDUE, SEED, SCALES, ORDER = "residue", "seed", "_scales", "_order"  # the last two follow a moment's key

_LEAN = {torch.bfloat16: "bf16_stochastic", torch.int8: "int8", torch.uint8: "uint8"}
_CODES = torch.int8, torch.uint8
_PIECE = 1 << 20  # elements


def check_options(group: Mapping[str, Any]) -> None:
    for option, values in OPTIONS.items():
        if group[option] not in values:
            raise ValueError(f"{option}={group[option]!r}: unknown; use {' or '.join(map(repr, values))}")


def check_keys(moments: Iterable[str]) -> None:
    for key in moments:
        if key in ("step", MASTER, RESIDUE, SEED) or key.endswith((SCALES, ORDER)):
            raise ValueError(
                f"moment_kinds has {key!r}, a key that the state already uses; rename the moment"
            )


def check_fits(name: str, dtype: torch.dtype, master: str, moments: str) -> None:
    """Refuse options that cannot serve a parameter of that dtype."""
    if master == "split" and dtype == torch.float16:
        raise ValueError(
            f"master='split': {name} is fp16, and only bf16 is the top half of an fp32; "
            "train in bf16, or use master='fp32'"
        )
    if moments != "fp32" and dtype not in PLAIN:
        raise ValueError(
            f"moments={moments!r}: {name} is {dtype}, whose moments cannot be narrowed; "
            "put it in a group with moments='fp32'"
        )


def _blank(param: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(param, dtype=dtype)


def following(param: Tensor, tensor: Tensor) -> Tensor:
    """`tensor`, dense, on the parameter's device and in its order."""
    dense = tensor.permute(order_of(param)).is_contiguous()
    fits = dense and tensor.device == param.device and not tensor.is_neg()
    return tensor if fits else _blank(param, tensor.dtype).copy_(tensor)


# Masters


def master_of(param: Tensor, state: State, device: torch.device | str | None = None) -> Tensor | None:
    """The master in fp32. A split one is put together on `device`, or else on the parameter's."""
    if RESIDUE in state and param.dtype == torch.bfloat16 and state[RESIDUE].shape == param.shape:
        device = device or param.device
        return formats.joined(param.detach().to(device), state[RESIDUE].to(device))
    master: Tensor | None = state.get(MASTER)
    return master


def _pieces(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Matching views of tensors of one shape. Bit arithmetic takes several times a tensor's memory."""
    shape = tensors[0].shape
    if shape.numel() <= _PIECE:
        return iter([tensors])
    dim = shape.index(max(shape))
    step = max(_PIECE * shape[dim] // shape.numel(), 1)
    return zip(*(tensor.split(step, dim) for tensor in tensors), strict=True)


def split_weight(master: Tensor) -> Tensor:
    """The bf16 weight of a split master."""
    weight = torch.empty_like(master, dtype=torch.bfloat16)
    for out, piece in _pieces(weight, master):
        out.copy_(formats.split(piece.float())[0])
    return weight


def residue_of(master: Tensor, weight: Tensor) -> Tensor:
    """What a weight lacks of its master, or 0 if it was written since. A tie may lose its last bit."""
    residue = torch.empty_like(weight, dtype=torch.int16)
    for out, *pair in _pieces(residue, master, weight):
        out.copy_(_residue(*pair))
    return residue


def _residue(master: Tensor, weight: Tensor) -> Tensor:
    live = (master.to(torch.bfloat16) == weight) | (formats.split(master)[0] == weight)
    gap = master.view(torch.int32) - weight.float().view(torch.int32)
    return torch.where(live & (gap.abs() <= 0x8000), gap.clamp(max=0x7FFF), 0).short()


def untied(master: Tensor, away: bool = True) -> Tensor:
    """A master moved by its last bit off any tie where rounding to even and a split would differ."""
    bits = master.view(torch.int32)
    return (bits + (bits & 0x1FFFF == 0x8000).int() * (1 if away else -1)).view(torch.float32)


def put_master(param: Tensor, state: State, master: Tensor | None, option: str) -> None:
    """Keep as much of a master as the option says. At a tie, a split one moves its weight to stay exact."""
    state.pop(MASTER, None)
    state.pop(RESIDUE, None)
    if master is not None and option == "fp32":
        state[MASTER] = master
    elif master is not None and option == "split":
        weight, master = param.data, master.detach().to(param.device)
        for half, full in _pieces(weight, master):
            half.copy_(torch.where(full.to(half.dtype) == half, formats.split(full)[0], half))
        state[RESIDUE] = following(param, residue_of(master, weight))


def load_master(param: Tensor, state: State, master: Tensor, was_split: bool, option: str) -> None:
    """Keep a copy of a saved master. Its weight may not be loaded yet, so it is worked out here."""
    master = master.detach()
    if option == "fp32":
        state[MASTER] = laid_out_like(param, untied(master.float()) if was_split else master, copy=True)
    elif option == "split" and param.dtype == torch.bfloat16:
        master = master.float()
        weight = split_weight(master) if was_split else master.to(torch.bfloat16)
        state[RESIDUE] = following(param, residue_of(master, weight))


def _complete_master(param: Tensor, state: State, option: str) -> tuple[str, str | None]:
    """Returns the weight's format, and the key of what else that needs."""
    name = PLAIN.get(param.dtype, str(param.dtype))
    if param.dtype not in HALF or option == "none":
        put_master(param, state, None, option)
        return "bf16_stochastic" if name == "bf16" else name, None
    if option == "fp32":
        if MASTER not in state:
            master = master_of(param, state)
            state[MASTER] = param if master is None else untied(master)
        state.pop(RESIDUE, None)
        state[MASTER] = laid_out_like(param, state[MASTER])
        return f"{name}_master", MASTER
    if MASTER in state:
        state[RESIDUE] = residue_of(laid_out_like(param, state.pop(MASTER)), param.detach())
    elif RESIDUE not in state or state[RESIDUE].dtype != torch.int16:
        state[RESIDUE] = _blank(param, torch.int16)
    state[RESIDUE] = following(param, state[RESIDUE])
    return "bf16_split", RESIDUE


# Moments


def moment_dtype(param: Tensor, kind: str, option: str) -> torch.dtype:
    if option == "int8":
        return torch.int8 if kind == "signed" else torch.uint8
    return torch.bfloat16 if option == "bf16" else wide(param.dtype)


def _scale_count(codes: Tensor) -> int:
    return -(-codes.numel() // SCALED)


def _coded(name: str, state: State, key: str) -> tuple[Tensor, Tensor]:
    """A moment's codes, in the order that its blocks follow, and its scales."""
    codes, scales, order = state[key], state.get(key + SCALES), state.get(key + ORDER)
    count = _scale_count(codes)
    if not isinstance(scales, Tensor) or (scales.dtype, scales.shape) != (torch.uint8, (count,)):
        raise ValueError(
            f"the {key} of {name} is {codes.dtype}, but has no {key + SCALES} of {count} bytes; "
            "keep the two together, or give the moment in fp32"
        )
    if order is not None:
        if sorted(order) != list(range(codes.ndim)):
            raise ValueError(f"the {key + ORDER} of {name} is {order}; it must list each dimension once")
        codes = formats.in_order(codes.permute(order).contiguous().view(-1), codes.shape, order)
    return codes, scales


def moment_of(name: str, state: State, key: str, device: torch.device | str) -> Tensor:
    """A moment in at least fp32. A narrow one is decoded on `device`; any other is returned as it is."""
    stored: Tensor = state[key]
    if stored.dtype not in _CODES:
        return stored.to(device).float() if stored.dtype in HALF else stored
    codes, scales = _coded(name, state, key)
    return formats.load(_LEAN[codes.dtype], codes.to(device), scales.to(device))


def converted(name: str, param: Tensor, state: State, key: str, dtype: torch.dtype, copy: bool) -> State:
    """The entries that store a moment of `state` in `dtype`, for this parameter. Rounds to nearest."""
    stored = state[key].detach() if copy else state[key]
    if dtype not in _LEAN:
        return {key: laid_out_like(param, moment_of(name, state, key, stored.device), copy)}
    if stored.dtype == dtype:
        entries = {key: stored}
        if dtype in _CODES:
            entries[key], scales = _coded(name, state, key)
            entries[key + SCALES] = scales.to(param.device).contiguous()
        if dtype not in _CODES or order_of(entries[key]) == order_of(param):
            entries[key] = following(param, entries[key])
            return {key: value.clone() if copy else value for key, value in entries.items()}
    # Where the state lies, so that loading from the CPU takes no room on a GPU.
    value = moment_of(name, state, key, stored.device).detach().to_dense().float()
    entries = _zeros(torch.empty_like(param, dtype=dtype, device=value.device), key, dtype)
    half = torch.tensor(-(2**31), dtype=torch.int32, device=value.device)
    formats.store(_LEAN[dtype], value, entries[key], entries.get(key + SCALES), half)
    return {key: value.to(param.device) for key, value in entries.items()}


def _zeros(param: Tensor, key: str, dtype: torch.dtype) -> State:
    entries = {key: _blank(param, dtype)}
    if dtype in _CODES:
        entries[key + SCALES] = torch.zeros(_scale_count(param), dtype=torch.uint8, device=param.device)
    return entries


def _coded_keys(state: State) -> list[str]:
    scaled = (key for key in state if isinstance(key, str) and key + SCALES in state)
    return [key for key in scaled if getattr(state[key], "dtype", None) in _CODES]


def decoded(name: str, state: State, moments: Iterable[str] | None = None) -> State:
    """A state whose narrow moments are fp32 tensors on the CPU.

    Where their keys are not known, the moments are the bf16 tensors, and the codes that have scales.
    """
    dtypes = {key: value.dtype for key, value in state.items() if isinstance(value, Tensor)}
    if moments is None:
        moments = [*_coded_keys(state), *(key for key in dtypes if dtypes[key] == torch.bfloat16)]
    narrow = [key for key in moments if dtypes.get(key) in _LEAN]
    beside = {key + suffix for key in narrow for suffix in (SCALES, ORDER)}
    return {
        key: moment_of(name, state, key, "cpu") if key in narrow else value
        for key, value in state.items()
        if key not in beside
    }


def portable(state: State) -> State:
    """A state that says which order its blocks follow, since not every way of saving it keeps strides."""
    return {key + ORDER: order_of(state[key]) for key in _coded_keys(state)} | state


def counter(param: Tensor, value: Any, dtype: torch.dtype) -> Tensor:
    """A step count or a seed as kernels read it. `value` itself, if it is that already."""
    if type(value) is Tensor and (value.dtype, value.device, value.numel()) == (dtype, param.device, 1):
        return value
    return torch.full(
        (), float(value) if dtype.is_floating_point else int(value), dtype=dtype, device=param.device
    )


def complete(
    name: str, seed: int, param: Tensor, state: State, kinds: Mapping[str, str], master: str, moments: str
) -> tuple[list[str], tuple[str | None, ...]]:
    """Make what the state lacks, and let the rest follow a parameter that has moved, or options that have.

    `kinds` has the kind of each moment that the parameter's group uses.
    Returns the formats of the weight and the moments, and the keys of the columns after the weight's.
    """
    keys = list(kinds)
    check_fits(name, param.dtype, master, moments if keys else "fp32")
    for key in (MASTER, RESIDUE, *keys) if param.dtype in HALF else keys:
        if key in state and state[key].shape != param.shape:
            raise RuntimeError(
                f"{name} has shape {tuple(param.shape)}, but its {key} has {tuple(state[key].shape)}; "
                "after resizing a parameter, delete optimizer.state[parameter]"
            )
    weight, extra = _complete_master(param, state, master)
    starting = bool(keys) and keys[0] not in state
    step = state.get("step", 1 if keys else 0)  # torch's SGD has a momentum but no count
    state["step"] = counter(param, 0 if starting else step, torch.float32)

    names, columns = [weight], [extra]
    for key, kind in kinds.items():
        dtype = moment_dtype(param, kind, moments)
        entries = (
            converted(name, param, state, key, dtype, False) if key in state else _zeros(param, key, dtype)
        )
        for stale in {key + SCALES, key + ORDER} - entries.keys():
            state.pop(stale, None)
        state.update(entries)
        names.append(_LEAN.get(dtype, "fp32"))
        columns += key, key + SCALES if dtype in _CODES else None
    if not STOCHASTIC.isdisjoint(names):
        state[SEED] = counter(param, state.get(SEED, seed), torch.int32)
    return names, tuple(columns)
