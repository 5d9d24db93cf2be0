"""A cast leaves quantized weights and their scales as they are, whatever dtype they are packed in."""

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import surestep
from surestep.common.quantized import quantized
from surestep.integrations.apex import amp
from tests.support.apex import fresh_amp  # noqa: F401
from tests.support.steppers import as_input

FLOATS = [torch.bfloat16, torch.float16, torch.float32]


def frozen(tensor):
    return nn.Parameter(tensor, requires_grad=False)


def bits(tensor):
    return tensor.data.view(torch.uint8).clone()


@pytest.mark.parametrize("precision", ["fp32", "bf16-mixed", "bf16-true"])
@pytest.mark.parametrize("storage", FLOATS, ids=str)
@pytest.mark.parametrize("unwrapped", [False, True])
def test_nf4_weights_keep_their_bytes_and_the_layer_after_them_trains(storage, precision, unwrapped):
    bnb = pytest.importorskip("bitsandbytes")
    base = bnb.nn.Linear4bit(64, 64, bias=False, quant_type="nf4", quant_storage=storage).to("cpu")
    if unwrapped:  # as sharding leaves it
        base.weight = frozen(base.weight.data)
    model, packed = nn.Sequential(base, nn.Linear(64, 1)), bits(base.weight)
    stepper = surestep.Stepper(model, surestep.AdamW(model[1].parameters()), precision=precision)
    assert torch.equal(bits(stepper.fp32_weights()["0.weight"]), packed)
    (report,) = stepper.run([as_input(torch.randn(2, 64), precision)], lambda x: model(x).float().mean())
    assert report.applied and torch.equal(bits(base.weight), packed)


@pytest.mark.parametrize("codes", [torch.int8, torch.int32, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize(("precision", "dtype"), [("bf16-true", torch.bfloat16), ("fp32", torch.float32)])
def test_scales_keep_their_dtype_and_the_bias_and_an_adapter_follow_the_cast(codes, precision, dtype):
    layer = nn.Module()
    layer.weight, layer.scale = frozen(torch.ones(2, 2).to(codes)), frozen(torch.tensor([1.001]))
    layer.bias, layer.adapter = frozen(torch.ones(2).half()), nn.Parameter(torch.ones(2).half())
    layer.register_buffer("zeros", torch.ones(2).half())
    surestep.cast(layer, surestep.SGD([layer.adapter]), precision)
    dtypes = [tensor.dtype for tensor in layer.state_dict().values()]
    assert dtypes == [codes, torch.float32, dtype, dtype, torch.float16]


def test_a_tensor_class_is_judged_by_what_it_wraps():
    class Coded(torch.Tensor):
        def __tensor_flatten__(self):
            return ["codes"], None

    layer = nn.Linear(2, 2)
    layer.weight = frozen(TwoTensor(torch.ones(2, 2), torch.ones(2, 2)))
    layer.order = frozen(torch.zeros(2, 2, dtype=torch.int64))
    assert not quantized(layer)
    layer.weight = frozen(torch.ones(2, 2).as_subclass(Coded))
    layer.weight.codes = torch.ones(2, dtype=torch.uint8)
    assert layer.weight in quantized(layer) and layer.bias not in quantized(layer)


@pytest.mark.parametrize("storage", FLOATS, ids=str)
def test_apexs_cast_and_its_fp32_state_dict_keep_the_bytes_too(storage):
    bnb = pytest.importorskip("bitsandbytes")
    base = bnb.nn.Linear4bit(64, 64, bias=False, quant_type="nf4", quant_storage=storage).to("cpu")
    packed = bits(base.weight)
    model = amp.initialize(nn.Sequential(base, nn.Linear(64, 1)), opt_level="O2", verbosity=0)
    assert torch.equal(bits(model.state_dict()["0.weight"]), packed)
