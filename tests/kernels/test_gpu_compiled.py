"""What Triton makes of each kernel, and when the gpu back end is chosen. None of it needs a GPU."""

import logging
import re
import subprocess
import sys
from itertools import product

import pytest
import torch
from packaging.version import Version

import surestep
from surestep.errors import log_once
from surestep.kernels import choice
from surestep.kernels.records import Clip, SpikeLimit
from surestep.loss_scale import Scaler
from surestep.optim.adapters import adapt
from surestep.optim.averaging import Average, Averaging
from surestep.optim.sums import NarrowSums, Sums
from surestep.training import tallies
from surestep.update import stages
from tests.kernels.toy_rules import OPERATIONS, FourMoments, NoMoment, OneMoment, rule_of
from tests.support import fake_gpu
from tests.support.layouts import LAYOUTS, LEAN, options
from tests.support.optimizers import ADAM, ADAMW, SGD
from tests.support.tensors import DTYPES, parameter

triton = pytest.importorskip("triton")
from surestep.kernels import gpu  # noqa: E402

compiling = pytest.mark.skipif(gpu.INTERPRETED, reason="TRITON_INTERPRET is set")


@pytest.fixture(scope="module")
def launches():
    """Each kernel with the arguments that the back end gives it, over every layout and norm."""
    with fake_gpu.recording_launches("cpu") as launched:
        kernels = choice.backend_for(torch.device("cpu"))
        number = torch.ones((), dtype=torch.float64)
        for dtype in DTYPES:
            param, sums = torch.nn.Parameter(torch.ones(3, dtype=dtype)), Sums()
            param.grad = torch.ones_like(param)
            for factor in 1.0, number:
                sums.add([param], factor)
                NarrowSums().add([param], factor)
            for kind, held in product([ADAMW, ADAM, SGD, SGD.variant()], ({}, sums.held)):
                sources = [adapt(kind.make([param])).gather(held)]
                stages.apply(sources, number.repeat(4), deferred=True)
            for norm, bound in product((1.0, 2.0, torch.inf), (1.0, torch.inf)):
                stages.measure([adapt(surestep.SGD([param])).gather({})], number, Clip(1, norm, bound))
        param = torch.nn.Parameter(torch.ones(3, dtype=torch.bfloat16))
        param.grad = torch.ones_like(param)
        for kind, layout in product([ADAMW, SGD], LEAN):
            sources = [adapt(kind.make([param], **options(layout))).gather({})]
            stages.apply(sources, number.repeat(4), deferred=True)
        for layout in LAYOUTS:  # the average as a stream of the update, then in a pass of its own
            adapter, averages = adapt(surestep.AdamW([param], **options(layout))), [Average(torch.ones(3))]
            sources = [adapter.gather({})._replace(averaging=Averaging([param], averages, 0.5))]
            stages.apply(sources, number.repeat(4), deferred=True)
            Averaging([param], averages, 0.5).finish(adapter.stored, number.repeat(4))
        other = parameter([1.0], param.dtype, grad=[1.0])  # with and without decay: two cases in one kernel
        surestep.SGD([{"params": [param], "weight_decay": 0.1}, {"params": [other]}], momentum=0.9).step()
        for norm, (factor, veto) in product((1.0, 2.0, 3.0, torch.inf), ((1.0, 0), (number, number.long()))):
            kernels.decide([], factor, veto, Clip(1.0, norm))
        for counted in 1.0, number:
            kernels.decide([], number, 0, Clip(), SpikeLimit(1.0, 4.0, counted, counted))
        for dtype in *DTYPES, torch.float64, torch.int64:
            kernels.restore([torch.ones(3, dtype=dtype)], [torch.ones(3, dtype=dtype)], number.repeat(4))
        for each in 2.0, number, number.float(), number.long():
            tallies.added(0.0, 0.0, 0.0, 0.0, number.float(), each, number.bool())
        tallies.usable(number.long())
        tallies.closed(number, number, 0.0, 1.0, number, True)
        scaler = Scaler("auto", fp16=True)
        scaler.move(torch.device("cpu"))
        scaler.follow(number.repeat(4))
    by_types = {(kernel, *(getattr(a, "dtype", type(a)) for a in given)): given for kernel, given in launched}
    return [(kernel, arguments) for (kernel, *_), arguments in by_types.items()]


def accesses(name):
    """How many 128-bit accesses move a thread's 8 elements in that format. 8-bit codes take 64 bits."""
    counts = {"fp32": 2, "fp16": 1, "bf16": 1, "bf16_stochastic": 1, "bf16_split": 2, "int8": 0, "uint8": 0}
    return counts.get(name, 3)


def promised(kernel, arguments):
    """128-bit loads and stores, and the most registers. More accesses would mean a hint in a masked path."""
    name, constants = kernel.program.__name__, kernel.constants
    if name == "apply":
        gradient, weight, moments = constants[:3]
        streams = (*moments, "fp32") if arguments[-1] is not None else moments  # an average is one more
        stores = sum(map(accesses, (weight, *streams)))
        return accesses(gradient) + stores, stores, 72 if len(streams) < 3 else 88
    if name == "average":
        return accesses(constants[0]) + 2, 2, 72
    if name == "measure":
        return accesses(constants[0]) * (8 if arguments[-1] is None else 2), 0, 80
    if name == "add":
        return accesses(constants[0]) + accesses(constants[1]), accesses(constants[1]), 72
    return 0, 0, 80


@compiling
@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    "program", ["measure", "decide", "prepare", "apply", "average", "add", "restore", "compute"]
)
def test_every_kernel_compiles_to_wide_accesses_and_few_registers(launches, tmp_path, program, capability):
    target, cubin = triton.backends.compiler.GPUTarget("cuda", capability, 32), tmp_path / "kernel.cubin"
    own = [(kernel, arguments) for kernel, arguments in launches if kernel.program.__name__ == program]
    assert own
    for kernel, arguments in own:
        code = kernel.compile(arguments, target).asm
        cubin.write_bytes(code["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
        registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
        loads, stores, most = promised(kernel, arguments)
        wide = [len(re.findall(rf"{verb}\.global\.v4\.b32", code["ptx"])) for verb in ("ld", "st")]
        assert (wide, stack) == ([loads, stores], 0), kernel.constants
        if Version(triton.__version__) >= Version("3.8"):  # the budgets are for its register allocator
            assert registers <= most, kernel.constants
        if program in ("apply", "average", "add"):  # or it would not round as the interpreter does
            assert not re.search(r"fma\.|\.ftz|\.approx|div\.full", code["ptx"]), kernel.constants


@compiling
@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
def test_any_rule_compiles_also_with_several_cases_and_with_every_operation(capability):
    kinds = NoMoment, OneMoment, FourMoments, *map(rule_of, OPERATIONS.values())
    with fake_gpu.recording_launches("cpu") as launched:
        for kind in kinds:
            groups = [{"params": [parameter([1.0], grad=[1.0])], "decay": decay} for decay in (0, 0.1)]
            kind(groups, a=1.5, b=-2).step()
    target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
    names = [kernel.compile(arguments, target).name for kernel, arguments in launched]
    assert names == ["prepare", "apply"] * len(kinds)


@pytest.fixture
def unchosen(monkeypatch):
    monkeypatch.delenv("SURESTEP_BACKEND", raising=False)
    for cached in choice._load, log_once:
        cached.cache_clear()
    yield
    choice._load.cache_clear()


def test_without_triton_cuda_falls_back_and_says_so_once(unchosen, monkeypatch, caplog):
    for name in [name for name in sys.modules if name.startswith(gpu.__name__)]:
        monkeypatch.delitem(sys.modules, name)
    for name in "triton", "triton.language":
        monkeypatch.setitem(sys.modules, name, None)
    with caplog.at_level(logging.WARNING, "surestep"):
        assert surestep.backend("cuda") == surestep.backend("cuda:1") == "reference"
    (message,) = caplog.messages
    assert "triton" in message
    monkeypatch.setenv("SURESTEP_BACKEND", "gpu")
    with pytest.raises(RuntimeError, match="SURESTEP_BACKEND=gpu"):
        surestep.backend("cuda")


@pytest.mark.parametrize(("interpreted", "device"), [(False, "cpu"), (True, "cuda")])
def test_kernels_never_get_addresses_that_they_cannot_reach(unchosen, monkeypatch, interpreted, device):
    monkeypatch.setattr(gpu, "INTERPRETED", interpreted)
    if not interpreted:
        monkeypatch.setenv("SURESTEP_BACKEND", "gpu")
    assert surestep.backend(device) == "reference"


def test_the_host_is_timed_without_a_gpu_and_leaves_the_back_ends_alone(unchosen):
    testing = pytest.importorskip("typer.testing")
    from surestep.cli import app

    before = surestep.backend()
    result = testing.CliRunner().invoke(app, ["bench", "--host", "--dtype", "bf16", "--rounds", "1"])
    assert "adamw bf16" in result.stdout
    assert surestep.backend() == before
    assert testing.CliRunner().invoke(app, ["bench", "--host", "--groups"]).exit_code == 2
