"""What each precision stores and computes in, and that the model stays the user's."""

import copy

import pytest
import torch
from pytest import approx
from torch import nn

import surestep
from surestep import Stepper
from tests.support.steppers import (
    HALF_STORED,
    PRECISIONS,
    Point,
    as_input,
    assert_identical,
    batches,
    descend,
    dtype_of,
    mlp,
    mse,
    point,
    value,
)

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
KINDS = [surestep.SGD, torch.optim.SGD]


def zoo():
    model = nn.ModuleDict(
        {
            "linear": nn.Linear(2, 2),
            "frozen": nn.Linear(2, 2).requires_grad_(False),
            "head": nn.Linear(2, 2),
            "layer": nn.LayerNorm(2),
            "group": nn.GroupNorm(1, 2),
            "batch": nn.BatchNorm1d(2),
            "instance": nn.InstanceNorm1d(2, affine=True),
        }
    )
    model.temperature = nn.Parameter(torch.tensor(1.0))
    model.register_buffer("table", torch.ones(2))
    return model


@pytest.mark.parametrize("precision", PRECISIONS)
def test_each_precision_narrows_what_it_says_and_no_more(precision):
    model = zoo()
    descend(model, precision=precision, keep_fp32=["he*"])
    narrowed = {"linear", "frozen"} if precision in HALF_STORED else set()
    narrowed |= {"layer", "group"} if str(precision).endswith("true") else set()
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            assert tensor.dtype == (dtype_of(precision) if name.split(".")[0] in narrowed else FP32), name


@pytest.mark.parametrize(
    ("precision", "trainable", "frozen"),
    [(None, BF16, BF16), ("fp32", FP32, FP32), ("bf16-mixed", FP32, BF16), ("fp16-true", FP16, FP16)],
)
def test_a_model_that_arrives_in_bf16_is_cast_by_role(precision, trainable, frozen):
    model = zoo().bfloat16()
    descend(model, precision=precision)
    assert (model.linear.weight.dtype, model.frozen.weight.dtype) == (trainable, frozen)
    assert model.batch.running_var.dtype == model.batch.weight.dtype == (FP32 if precision else BF16)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_forward_autocasts_only_where_the_precision_says(precision):
    _, stepper = point(precision=precision)
    matrix = torch.ones(1, 1)
    with torch.no_grad(), stepper.forward():
        inside = matrix @ matrix
    assert inside.dtype == (dtype_of(precision) if str(precision).endswith(("mixed", "weights")) else FP32)
    assert (matrix @ matrix).dtype == FP32


@pytest.mark.parametrize("precision", ["fp32", "bf16-mixed", "fp16-mixed"])
def test_mixed_precision_is_torchs_usual_recipe(backend, precision):
    model, data = mlp(), batches(4)
    twin, kind = copy.deepcopy(model), data[0][0].device.type
    optimizer = torch.optim.AdamW(twin.parameters())
    scaler = torch.amp.GradScaler(kind, enabled=precision == "fp16-mixed")
    stepper = Stepper(model, surestep.AdamW(model.parameters()), precision=precision, clip_norm=0.5)
    for batch in data:
        with stepper.forward():
            report = stepper.step(mse(model, batch))
        optimizer.zero_grad()
        with torch.autocast(kind, FP16 if "fp16" in precision else BF16, enabled=precision != "fp32"):
            loss = mse(twin, batch)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        assert report.applied == nn.utils.clip_grad_norm_(twin.parameters(), 0.5).isfinite()
        scaler.step(optimizer)
        scaler.update()
    assert stepper.updates >= 2
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("precision", ["bf16-true", "fp16-true"])
@pytest.mark.parametrize("kind", [surestep.AdamW, torch.optim.AdamW])
def test_half_weights_train_as_hand_written_masters_do(backend, precision, kind):
    model, dtype = mlp(), dtype_of(precision)
    masters = copy.deepcopy(model)
    optimizer = torch.optim.AdamW(masters.parameters(), lr=0.01)
    stepper = Stepper(model, kind(model.parameters(), lr=0.01), precision=precision, loss_scale=None)
    for batch in batches(3):
        half = copy.deepcopy(masters).to(dtype)
        mse(half, batch, precision).backward()
        for master, param in zip(masters.parameters(), half.parameters(), strict=True):
            master.grad = param.grad.float()
        optimizer.step()
        stepper.step(mse(model, batch, precision))
    full = stepper.fp32_weights()
    torch.testing.assert_close(full, masters.state_dict())
    assert_identical(model.state_dict(), {name: tensor.to(dtype) for name, tensor in full.items()})


LAYERS = {
    "transformer": lambda: nn.TransformerEncoderLayer(4, 2, 8),
    "convolution": lambda: nn.Sequential(nn.Conv1d(4, 4, 1), nn.GroupNorm(2, 4), nn.PReLU()),
    "norms": lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.InstanceNorm1d(4, affine=True)),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
    "hooked spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
}


@pytest.mark.parametrize("precision", ["bf16-weights", "fp16-weights"])
@pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)
def test_half_weights_with_autocast_take_any_model_and_fp32_inputs(precision, make):
    model = make()
    stepper = descend(model, precision=precision, loss_scale=8)
    (report,) = stepper.run([torch.randn(2, 4, 4)], lambda inputs: model(inputs).float().exp().mean())
    assert report.applied and report.grad_norm > 0


@pytest.mark.independent_parameters
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("kind", KINDS)
def test_parameters_keep_their_identity_storage_and_memory_format(backend, precision, kind):
    model = nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
    weight, bias, strides = model.weight, model.bias, model.weight.stride()
    stepper = descend(model, kind, precision=precision, accumulate=2, loss_scale=8)
    address, inputs = weight.data_ptr(), as_input(torch.ones(1, 2, 2, 2), precision)
    assert next(stepper.run([inputs] * 2, lambda inputs: model(inputs).float().mean())).applied
    assert model.weight is weight and model.bias is bias
    assert stepper.optimizers[0].param_groups[0]["params"][0] is weight
    assert (weight.data_ptr(), weight.stride()) == (address, strides)
    assert all(param.untyped_storage().nbytes() == param.nbytes for param in model.parameters())


@pytest.mark.parametrize("precision", HALF_STORED)
@pytest.mark.parametrize("kind", KINDS)
def test_masters_start_from_the_values_before_the_cast(backend, precision, kind):
    model, stepper = point(kind, start=1 + 2**-20, precision=precision)
    assert (model.w.item(), value(stepper)) == (1, 1 + 2**-20)
    stepper.step(model(0.25))
    assert value(stepper) == 0.75 + 2**-20


@pytest.mark.parametrize("kind", KINDS)
def test_an_edit_in_place_wins_and_the_other_elements_keep_their_masters(backend, kind):
    model, stepper = point(kind, start=[1 + 2**-20] * 2, precision="bf16-true", accumulate=2)
    stepper.step(model(1))
    model.w.data[0] = 5
    assert value(stepper) == [5, 1 + 2**-20]
    stepper.step(model(1))
    assert value(stepper) == [4, 2**-20]


@pytest.mark.parametrize("kind", KINDS)
def test_cast_by_itself_returns_the_optimizer_to_use_and_can_be_undone(kind):
    model = Point(w=1 + 2**-20)
    given = kind(model.parameters())
    optimizer = surestep.cast(model, given, "bf16-weights")
    assert optimizer is given if kind is surestep.SGD else isinstance(optimizer, surestep.MasterWeights)
    stepper = Stepper(model, optimizer, precision="bf16-weights")
    assert (stepper.optimizers, model.w.dtype, value(stepper)) == ([optimizer], BF16, 1 + 2**-20)
    surestep.cast(model, optimizer, "fp32")
    assert model.w.item() == 1 + 2**-20


def test_a_foreign_optimizer_over_fp32_parameters_is_not_wrapped():
    _, stepper = point(torch.optim.SGD, precision="bf16-mixed")
    assert type(stepper.optimizers[0]) is torch.optim.SGD


@pytest.mark.parametrize("kind", KINDS)
def test_a_second_stepper_on_the_same_optimizer_goes_on_from_its_masters(kind):
    model = Point(w=1)
    optimizer = kind(model.parameters(), lr=1)
    for _ in range(2):
        stepper = Stepper(model, optimizer, precision="bf16-true")
        stepper.step(model(2**-12))
    assert value(stepper) == 1 - 2**-11


def test_a_foreign_optimizers_own_load_does_not_leave_its_state_half():
    model = Point()
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.9)
    stepper = Stepper(model, optimizer, precision="bf16-true")
    stepper.step(model(1))
    optimizer.load_state_dict(optimizer.state_dict())
    stepper.step(model(1))
    assert value(stepper) == approx(-2.9)


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_cast_to_bf16_in_the_middle_of_a_run_gets_masters(backend, kind):
    model, stepper = point(kind, start=2)
    stepper.step(model(1))
    model.bfloat16()
    stepper.step(model(2**-12))
    assert value(stepper) == 1 - 2**-12


def test_a_tied_parameter_is_kept_by_either_name():
    shared = Point()
    descend(nn.ModuleDict({"a": shared, "b": shared}), precision="bf16-true", keep_fp32=["b.*"])
    assert shared.w.dtype == FP32


def test_fp32_weights_are_a_copy_that_loads_into_a_fresh_model():
    model = zoo()
    model.frozen.bfloat16().float()
    expected = copy.deepcopy(model.state_dict())
    stepper, fresh = descend(model, precision="bf16-true"), zoo()
    for tensor in stepper.fp32_weights().values():
        tensor.fill_(9)
    fresh.load_state_dict(stepper.fp32_weights())
    assert_identical(stepper.fp32_weights(), expected)
    assert_identical(fresh.state_dict(), expected)


def test_float64_and_complex_parameters_train_as_they_are(backend):
    model = Point().double()
    model.z = nn.Parameter(torch.zeros(1, dtype=torch.complex64))
    stepper = descend(model, accumulate=2, loss_scale=8)
    for weight in 1, 1000:
        stepper.step(model.w.sum() * (1 + 2**-40) + model.z.imag.sum(), weight)
    assert (model.w.item(), model.z.item()) == (approx(-1 - 2**-40, rel=1e-15, abs=0), approx(-1j))


def test_a_weight_that_fp16_cannot_hold_is_refused_before_the_cast():
    model = Point(small=1, large=1e5)
    with pytest.raises(ValueError, match=r"^large: .*keep_fp32"):
        descend(model, precision="fp16-true")
    assert model.small.dtype == torch.float32
    descend(model, precision="fp16-true", keep_fp32=["large"])
    assert (model.small.dtype, model.large.item()) == (torch.float16, 1e5)


def test_widening_again_takes_the_masters_of_a_foreign_optimizer_given_bare():
    model = Point(w=1 + 2**-12)
    optimizer = torch.optim.SGD(model.parameters())
    surestep.cast(model, optimizer, "bf16-true")
    assert surestep.cast(model, optimizer, "fp32") is optimizer
    assert model.w.item() == 1 + 2**-12
