"""Compiling a program, and launching it on a device's current stream.

Triton's own launcher inspects every argument at every launch, which doubles the host's time, and compiles
anew for an integer that happens to be 1 or a multiple of 16. Here a kernel depends only on its constants and
the types of its arguments, so the one that the tests compile ahead of time is the one that runs.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor
from triton.compiler import ASTSource
from triton.runtime import driver

from surestep.kernels.gpu import common

# Triton settles this when a program is defined, whatever TRITON_INTERPRET says later.
INTERPRETED = not isinstance(common.number, triton.JITFunction)

Argument = Tensor | float | None

POINTERS = {torch.int64: "*i64", torch.float32: "*fp32", torch.float64: "*fp64"}
_DOUBLE, _BITS = struct.Struct("d"), struct.Struct("q")


def stream_of(device: torch.device) -> int:
    return driver.active.get_current_stream(device.index) if device.type == "cuda" else 0


def _packed(argument: Argument) -> Tensor | int | None:
    """A float goes as its bits, for `common.number`: Triton would round it to fp32."""
    return _BITS.unpack(_DOUBLE.pack(argument))[0] if isinstance(argument, float) else argument


def _type(argument: Argument) -> str:
    if isinstance(argument, Tensor):
        return POINTERS[argument.dtype]
    return "constexpr" if argument is None else "i64"


class Kernel:
    """A program, with the values of the constants that end its list of arguments."""

    def __init__(self, program: Any, *constants: object, warps: int = 4, fma: bool = False) -> None:
        self.program, self.constants = program, constants
        # With no fused multiply-add, a GPU rounds as the interpreter and the CPU do.
        self._options = {"num_warps": warps, "enable_fp_fusion": fma}
        self._loaded: dict[tuple[object, ...], Any] = {}

    def compile(self, arguments: Sequence[Argument], target: Any = None) -> Any:
        """For these kinds of arguments, and the current device unless a target is given."""
        types = [*map(_type, arguments), *["constexpr"] * len(self.constants)]
        signature = dict(zip(self.program.arg_names, types, strict=True))
        values = zip(signature, [*arguments, *self.constants], strict=True)
        constants = {name: value for name, value in values if signature[name] == "constexpr"}
        return triton.compile(ASTSource(self.program, signature, constants), target, self._options)

    def launch(self, device: torch.device, programs: int, *arguments: Argument) -> None:
        if not programs:
            return
        values = *map(_packed, arguments), *self.constants
        if INTERPRETED:
            with np.errstate(all="ignore"):
                self.program[programs,](*values)
            return
        key = device.index, *map(_type, arguments)
        with torch.cuda.device(device.index):
            if key not in self._loaded:
                self._loaded[key] = self.compile(arguments)
            self._loaded[key][programs, 1, 1](*values)
