"""Triton's real launch path, down to the driver's door. Run as a script, this file makes the checks."""

import logging
import re
import shutil
import struct
import sys
from itertools import product
from unittest import mock

import pytest
import torch
from torch import nn

import surestep
from surestep.common import transfer
from surestep.errors import log_once
from surestep.kernels import choice
from tests.support import fake_gpu
from tests.support.processes import python
from tests.support.stub_driver import STREAMS, Cards

PROGRAMS = {
    "measure",
    "decide",
    "prepare",
    "apply",
    "average",
    "add",
    "restore",
    "work_out",
    "add_up",
    "compute",
}


def launches():
    """One of each program and each kind of arguments, as steppers give them."""
    arrival = mock.patch.object(transfer.Readback, "arrival", lambda self: torch.zeros(self._values.shape))
    with fake_gpu.recording_launches("cpu") as launched, arrival:
        for kind, weight in (surestep.AdamW, 3), (surestep.LAMB, torch.tensor(3)):
            model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
            options = {"precision": "fp16-true", "accumulate": 2, "clip_norm": 0.1, "ema": 0.9}
            stepper = surestep.Stepper(model, kind(model.parameters()), **options)
            for _ in range(2):
                with stepper.forward():
                    loss = model(torch.randn(3, 2).half()).float().sum()
                stepper.step(loss, weight)
    kinds = {(kernel.program.__name__, *map(type, given)): (kernel, given) for kernel, given in launched}
    assert {name for name, *_ in kinds} >= PROGRAMS
    return kinds.values()


def as_the_kernel_reads_it(argument):
    if isinstance(argument, torch.Tensor):
        return argument.data_ptr()
    return struct.unpack("q", struct.pack("d", argument))[0] if isinstance(argument, float) else argument


def check_launches(cards):
    functions = []
    for (kernel, arguments), card in product(launches(), (1, 0, 1)):
        ptx = kernel.compile(arguments).asm["ptx"]
        widths = re.findall(r"\.param \.[a-z]+(\d+)", re.search(r"\.entry (.*?)\)", ptx, re.DOTALL)[1])
        assert set(widths) == {"64"}
        cards.wanted.value = len(widths)
        kernel.launch(torch.device("cuda", card), 2**20 + 1, *arguments)
        given = [as_the_kernel_reads_it(each) for each in arguments if each is not None]
        scratch = [0] * (len(widths) - len(given))  # Triton's own pointers, which no kernel of ours needs
        assert cards.last.parameters[: len(widths)] == given + scratch, kernel.program.__name__
        assert len(scratch) <= 2
        assert list(cards.last.grid) == [2**20 + 1, 1, 1]
        assert list(cards.last.block) == [int(re.search(r"\.reqntid (\d+)", ptx)[1]), 1, 1]
        assert (cards.last.stream, cards.current) == (STREAMS[card], 0)
        functions.append(cards.last.function)
    for first, other, again in zip(functions[::3], functions[1::3], functions[2::3], strict=True):
        assert first == again != other  # loaded once for each card


def check_choices(cards):
    from surestep.kernels.gpu import probe

    def chosen(capability=(9, 0), load_error=0):
        cards.capabilities[1], cards.load_error.value = capability, load_error
        choice._load.cache_clear(), log_once.cache_clear()
        with mock.patch.object(logging.getLogger("surestep"), "handle") as said:
            name = surestep.backend("cuda")
        return name, "".join(call.args[0].getMessage() for call in said.call_args_list)

    empty = torch.empty
    cards.wanted.value = 0
    torch.cuda.is_available, torch.cuda.device_count, probe.cards_in_use = (
        lambda: True,
        lambda: 2,
        lambda: [1],
    )
    torch.empty = lambda *size, **options: empty(*size, **options | {"device": "cpu"})
    assert chosen() == ("gpu", "")
    for fault, reason in [
        ({"capability": (7, 0)}, "below 7.5"),
        ({"capability": (9, 9)}, "architecture 90, 99"),  # unknown to Triton's assembler
        ({"load_error": 200}, "kernel image is invalid"),  # a driver that is older than the assembler
    ]:
        name, message = chosen(**fault)
        assert name == "reference" and reason in message, message


@pytest.mark.slow
def test_each_launch_reaches_the_driver_whole_and_a_card_that_cannot_run_one_falls_back(tmp_path):
    pytest.importorskip("triton")
    if torch.cuda.is_available() or not shutil.which("cc"):
        pytest.skip("needs a C compiler, and a machine without a real driver")
    python("-m", __name__, tmp_path, TRITON_INTERPRET="0", SURESTEP_BACKEND="")


if __name__ == "__main__":
    both = Cards(sys.argv[1])
    check_launches(both)
    check_choices(both)
