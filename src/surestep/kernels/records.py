"""The small records that travel between the stages of an update and the back ends."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from surestep.kernels.tracing.formula import Formula

Options = Mapping[str, Any]  # of one parameter group
Moments = dict[str, Tensor]  # of one parameter, in at least fp32

# An update rule: `update(weight, gradient, state, group, step)` sets the moments, and returns the new weight.
Update = Callable[[Tensor, Tensor, Moments, Options, float], Tensor]

# The dtypes that kernels read and write, by the name of the format that stores them as they are.
PLAIN = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
SUMS = {torch.float32: "fp32", torch.bfloat16: "bf16_stochastic"}  # the formats of a window's sums


# What the back ends must agree on, and checkpoints depend on. `formats.py` defines how each is used.
SCALED = 32  # elements in a block, which share one scale and one hash
RANGE = (31, 15)  # binades below the largest value of a block, for unsigned and for signed codes
LARGEST_CODED = 0x7F70  # the top 16 bits at which an 8-bit moment saturates
MIX = (0x85EBCA6B, 0xC2B2AE35)  # the multipliers of MurmurHash3's finalizer
STRIDE = 0x9E3779BA  # even, and near 2**32 over the golden ratio: it spreads one hash over a block
LAST_STEP = 2**24  # an fp32 count stops here. From then on each update moves the seed instead
SEED_STRIDE, SEED_MASK = 0x3C6EF35F, 0x7FFFFFFF  # odd, so a seed comes back only after 2**31 updates
STOCHASTIC = frozenset({"bf16_stochastic", "int8", "uint8"})  # the formats that round with noise
MASTERED = "fp16_master", "bf16_master"  # those whose second tensor holds the value in fp32


class Layout(NamedTuple):
    """An update rule, and the formats in which its operands are stored. One kernel serves one layout."""

    formula: Formula
    gradient: str
    weight: str
    moments: tuple[str, ...]
    averaged: bool = False  # its tables end with a column of averages, which follow the new weights

    @property
    def stochastic(self) -> bool:
        """Whether its tables have a column of seeds."""
        return not STOCHASTIC.isdisjoint((self.weight, *self.moments))


# The columns of a table to apply. A format takes two: its values, and what else it needs (a master, a
# residue or scales).
GRADIENT, STEP, SEED, WEIGHT, MOMENTS = 0, 1, 2, 3, 5


class Clip(NamedTuple):
    """How to clip the true gradient. A bound that is not set is infinite."""

    norm: float = math.inf
    norm_type: float = 2.0
    value: float = math.inf


class SpikeLimit(NamedTuple):
    """The norm above which a finite gradient is a spike.

    The decision works out its `value`, since the last two fields may be known only to a device.
    """

    norm: float = math.inf  # of the mean gradient of a full window
    full: float = 1.0  # micro-batches in a full window, on all ranks
    counted: float | Tensor = 1.0  # micro-batches of positive weight in this one
    weight: float | Tensor = 1.0  # the true gradient over the mean gradient

    def value(self) -> float:
        """A short window is noisier, so its limit is larger. Waits for the device."""
        return self.norm * float(self.weight) * math.sqrt(max(1.0, self.full / max(1.0, float(self.counted))))


NO_LIMIT = SpikeLimit()


class Reason(IntEnum):
    """Why an update is skipped."""

    NONE = 0
    GRADIENT = 1
    LOSS = 2
    EMPTY = 3
    SPIKE = 4


class Decision(NamedTuple):
    """The fields of a decision, which lives on the device as one float64 tensor.

    The update uses `clamp(g, -limit, limit) * multiplier` for a gradient g as it is held.
    """

    reason: float = Reason.NONE
    multiplier: float = 1.0
    limit: float = math.inf
    norm: float = math.nan

    @classmethod
    def read(cls, decision: Tensor) -> Decision:
        """Waits for the device."""
        return cls(*decision.tolist())
