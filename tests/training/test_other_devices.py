"""Other cards than the first, ROCm and MPS, as far as they can be shown on a CPU."""

import pytest
import torch
from torch import nn

import surestep
from surestep.insight.tracing import tracer
from surestep.insight.tracing.tensors import Bad
from surestep.kernels import choice
from surestep.optim import overlap
from surestep.stepper import core_of
from tests.support import fake_gpu
from tests.support.steppers import point


@pytest.mark.parametrize(("saved_on", "loaded_on"), [(0, 1), (1, 0), (1, 1)])
def test_a_run_takes_its_generator_along_to_another_card(tmp_path, saved_on, loaded_on):
    steppers = [point()[1], point()[1]]
    for stepper, card in zip(steppers, (saved_on, loaded_on), strict=True):
        core_of(stepper).engine.ranks.device = torch.device("cuda", card)
    with fake_gpu.generators() as generators:
        surestep.save(tmp_path / "run.pt", steppers[0])
        expected = torch.rand(3, generator=generators[saved_on])
        surestep.load(tmp_path / "run.pt", steppers[1])
    assert torch.equal(torch.rand(3, generator=generators[loaded_on]), expected)


def test_tensors_whose_addresses_are_handles_overlap_only_in_one_storage(monkeypatch):
    """As on MPS, where `data_ptr()` is the address of a small object plus the tensor's offset."""
    first, second = torch.empty(100, device="meta"), torch.empty(100, device="meta")
    handles = {id(first): 4096, id(second): 4096 + 64}

    def address_of(tensor):
        return handles[id(tensor if tensor._base is None else tensor._base)] + 4 * tensor.storage_offset()

    monkeypatch.setattr(overlap, "address_of", address_of)
    assert overlap.overlapping([first, second]) == set()
    assert overlap.overlapping([first[:16], first[16:], second]) == set()
    assert overlap.overlapping([first[:17], second, first[16:]]) == {0, 2}


class WithoutFloat64(torch.Tensor):
    def double(self):
        raise TypeError("the MPS framework doesn't support float64")

    def cpu(self):
        return self.as_subclass(torch.Tensor)


def test_a_diagnosis_tells_an_overflow_from_a_pole_on_a_device_without_float64():
    x = torch.tensor([2.0**100]).as_subclass(WithoutFloat64)
    assert tracer._cause(torch.ops.aten.mul.Tensor, (x, x), {}, {}, "mul", Bad.INF) == ("overflow", 2.0**200)
    assert tracer._cause(torch.ops.aten.div.Tensor, (x, x * 0), {}, {}, "div", Bad.INF) == ("undefined", None)


@pytest.mark.slow
def test_rocm_gets_the_kernels_only_on_request_and_they_compile_for_it(monkeypatch):
    triton = pytest.importorskip("triton")
    from surestep.kernels import gpu
    from surestep.kernels.gpu import probe

    if gpu.INTERPRETED:
        pytest.skip("TRITON_INTERPRET is set")
    target = triton.backends.compiler.GPUTarget("hip", "gfx942", 64)
    with fake_gpu.recording_launches("cpu") as launched:
        layer = nn.Linear(2, 2).bfloat16()
        layer(torch.ones(2).bfloat16()).sum().backward()
        surestep.guarded_step(surestep.AdamW(layer.parameters()), clip_norm=1.0)
    assert all(kernel.compile(arguments, target).asm["hsaco"] for kernel, arguments in launched)

    class Driver:
        get_current_target = staticmethod(lambda: target)

    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(probe, "driver", type("Config", (), {"active": Driver}))
    monkeypatch.setattr(probe, "cards_in_use", list)
    monkeypatch.setattr(choice, "_load", choice._load.__wrapped__)
    for wanted, name in ("", "reference"), ("gpu", "gpu"):
        monkeypatch.setenv("SURESTEP_BACKEND", wanted)
        assert surestep.backend("cuda") == name
