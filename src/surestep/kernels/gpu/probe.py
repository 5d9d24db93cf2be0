"""Finding out whether Triton can serve this machine's cards, before a first update depends on it."""

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from surestep.common.torch_private import cards_in_use
from surestep.kernels.gpu import common
from surestep.kernels.gpu.launcher import Kernel

OLDEST = 7, 5  # compute capability


@triton.jit
def echo(result: tl.tensor, value: tl.tensor) -> None:
    tl.store(result, common.number(value))


def _targets() -> set[GPUTarget]:
    if torch.version.hip:
        return {driver.active.get_current_target()}
    capabilities = set(map(torch.cuda.get_device_capability, range(torch.cuda.device_count())))
    if min(capabilities) < OLDEST:
        raise ImportError("a visible GPU has a compute capability below {}.{}".format(*OLDEST))
    return {GPUTarget("cuda", 10 * major + minor, 32) for major, minor in capabilities}


def check_cards() -> None:
    """Raise an `ImportError` unless a kernel compiles for every visible card, and starts on those in use."""
    kernel, targets = Kernel(echo), set[GPUTarget]()
    try:
        targets = _targets()
        driver.active.get_current_target()  # Triton builds its driver now, for which it needs a C compiler
        for target in targets:  # a card may be newer than Triton's assembler
            kernel.compile([torch.empty(0, dtype=torch.float64, device="cpu"), 1.0], target)
        for index in cards_in_use():  # and the assembler newer than the driver
            device = torch.device("cuda", index)
            kernel.launch(device, 1, torch.empty(1, dtype=torch.float64, device=device), 1.0)
    except ImportError:
        raise
    except Exception as error:
        cards = ", ".join(sorted(str(target.arch) for target in targets)) or "unknown"
        raise ImportError(
            f"Triton cannot run a kernel on this machine (architecture {cards}): {error}"
        ) from error
