"""`CustomOptimizer`: its constructor, and rules that look at whole tensors."""

import copy
import inspect
import math
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn

import surestep
from tests.support import fake_gpu
from tests.support.custom import Layered, exact_twins
from tests.support.tensors import assert_same, full_values, listed, parameter, snapshot

BF16 = torch.bfloat16
LEAN = {"master": "split", "moments": "int8"}


def layered(dtype=torch.float32, device="cpu", sizes=(16384 + 1061, 45, (3, 5), ()), **options):
    """Several chunks, tails and one number. The groups take different branches, in one kernel."""
    params = [nn.Parameter(torch.randn(size, dtype=dtype, device=device)) for size in sizes]
    return Layered([{"params": params[:2]}, {"params": params[2:], "centered": False, "lr": 0.3}], **options)


def draw_gradients(optimizer):
    for param in listed(optimizer):
        param.grad = torch.randn_like(param) + 0.5


def assert_exact(optimizer, twins):
    torch.testing.assert_close(full_values(optimizer), [twin.weight.float() for twin in twins])
    for param, twin in zip(listed(optimizer), twins, strict=True):
        state = {key: x for key, x in optimizer.state[param].items() if key not in ("step", "master")}
        torch.testing.assert_close(state, {key: x.float() for key, x in twin.state.items()})


# The constructor


def test_the_arguments_are_the_options_in_order_and_then_the_layout():
    arguments = inspect.signature(Layered).parameters
    assert list(arguments) == ["params", "lr", "beta", "centered", "master", "moments"]
    assert arguments["master"].kind == arguments["moments"].kind == inspect.Parameter.KEYWORD_ONLY
    optimizer = Layered([parameter()], 0.5, centered=False, moments="bf16")
    assert optimizer.defaults == {
        "lr": 0.5,
        "beta": 0.75,
        "centered": False,
        "master": "fp32",
        "moments": "bf16",
    }


def test_a_wrong_argument_is_refused_with_the_right_ones():
    with pytest.raises(TypeError, match=r"Layered.*'betas'.*its options are lr, beta, centered"):
        Layered([parameter()], betas=0.5)
    with pytest.raises(TypeError, match="too many"):
        Layered([parameter()], 0.1, 0.5, True, "split")
    with pytest.raises(ValueError, match="lr=-1"):
        Layered([parameter()], lr=-1)


def test_a_class_without_a_rule_or_with_a_taken_option_is_refused():
    with pytest.raises(ValueError, match="must define update"):
        surestep.CustomOptimizer([parameter()])
    with pytest.raises(ValueError, match="options has 'master'"):
        type("Taken", (Layered,), {"options": {"master": 1}})


def test_a_subclass_may_have_other_defaults_or_its_own_constructor():
    class Slow(Layered):
        options = Layered.options | {"lr": 1e-6}

    class Halved(Slow):
        def __init__(self, params, rate):
            super().__init__(params, lr=rate / 2)

    assert inspect.signature(Slow).parameters["lr"].default == Slow([parameter()]).defaults["lr"] == 1e-6
    assert list(inspect.signature(Halved).parameters) == ["params", "rate"]
    assert Halved([parameter()], 4).defaults["lr"] == 2


def test_a_rule_needs_no_rate():
    class Harmonic(surestep.CustomOptimizer):
        @staticmethod
        def update(weight, gradient, state, group, step):
            return weight - gradient / step

    model = torch.nn.ParameterList([torch.zeros(1, dtype=torch.float64) for _ in range(2)])
    optimizers = Harmonic([model[0]]), torch.optim.SGD([model[1]], lr=0.5)
    report = surestep.Stepper(model, optimizers).step(sum(model).sum())
    assert [param.item() for param in model] == [-1, -0.5]
    assert str(report).endswith("lr 0.5")


def test_a_config_takes_the_class_and_checks_its_options():
    config = {
        "optimizer": {"type": Layered, "lr": "1e-2"},
        "groups": [{"match": "bias", "options": {"centered": False}}],
    }
    (optimizer,) = surestep.build(nn.Linear(2, 2), config).optimizers
    assert {(group["lr"], group["centered"]) for group in optimizer.param_groups} == {
        (0.01, True),
        (0.01, False),
    }
    with pytest.raises(ValueError, match=r"optimizer\.centered: got 3; should be true or false"):
        surestep.build(nn.Linear(2, 2), {"optimizer": {"type": Layered, "centered": 3}})


@pytest.mark.slow
def test_a_rule_needs_no_source_file():
    script = """if True:
        import torch, surestep
        class Unit(surestep.CustomOptimizer):
            options = {"lr": 5.0}
            update = staticmethod(lambda w, g, state, group, step: w - group["lr"] * g / g.norm())
        param = torch.nn.Parameter(torch.zeros(2))
        param.grad = torch.tensor([6.0, 8.0])
        Unit([param]).step()
        print(surestep.backend(), param.tolist())
    """
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output == f"{surestep.backend()} [-3.0, -4.0]\n"


# Whole tensors


def test_sums_see_the_unscaled_and_clipped_gradient_and_match_float64(backend):
    optimizer = layered()
    twins = exact_twins(optimizer)
    for step in range(3):
        draw_gradients(optimizer)
        if step == 1:  # its step count then lags
            listed(optimizer)[1].grad = None
        pairs = [
            (t, p.grad.double().div(4).clamp(-0.5, 0.5))
            for t, p in zip(twins, listed(optimizer), strict=True)
            if p.grad is not None
        ]
        norm = torch.cat([gradient.flatten() for _, gradient in pairs]).norm()
        for twin, gradient in pairs:
            twin.step(gradient * 20 / norm)
        assert surestep.guarded_step(optimizer, clip_norm=20, clip_value=0.5, loss_scale=4).applied
        optimizer.param_groups[0]["lr"] *= 0.5
    assert_exact(optimizer, twins)
    assert "spread" not in optimizer.state[listed(optimizer)[2]]
    assert [table.shape.backend.name for table, _ in optimizer._prepare({}).tables] == [backend]


def test_the_sums_of_a_lean_layout_are_those_of_its_masters(backend):
    optimizer = layered(BF16, **LEAN)
    draw_gradients(optimizer)
    optimizer.step()
    twins, saved = exact_twins(optimizer), optimizer.state_dict()["state"]
    draw_gradients(optimizer)
    for twin, param, entry in zip(twins, listed(optimizer), saved.values(), strict=True):
        twin.weight, twin.steps = entry["master"].double(), 1
        twin.state.update({key: entry[key].double() for key in entry.keys() & Layered.moment_kinds})
        twin.step(param.grad)
    optimizer.step()
    for twin, entry in zip(twins, optimizer.state_dict()["state"].values(), strict=True):
        found = {key: entry[key] for key in entry.keys() & {"master", "power", "spread"}}
        expected = {"master": twin.weight, **twin.state}
        torch.testing.assert_close(found, {key: expected[key].float() for key in found})


def test_a_norm_neither_overflows_nor_vanishes(backend):
    optimizer = layered(sizes=(2, 0, 2, 2))
    for param, size in zip(listed(optimizer), (1, 1, 1e18, 1e-18), strict=True):
        param.grad = torch.tensor([3.0, 4.0])[: len(param)] * size
    listed(optimizer)[2].grad *= 100  # the squares are beyond fp32, and the norm is not
    before = listed(optimizer)[2].detach().clone()
    optimizer.step()
    powers = [optimizer.state[param]["power"].item() for param in listed(optimizer)]
    assert powers == pytest.approx([0.5, 0, math.inf, 25e-36], rel=1e-6, abs=0)
    torch.testing.assert_close(before - listed(optimizer)[2], 1.2 * torch.tensor([0.6, 0.8]))


def test_a_skip_moves_nothing_also_where_the_device_decides(backend):
    optimizer = layered()
    skip = torch.tensor([1, 1, math.inf, math.nan], dtype=torch.float64)
    for _ in range(2):  # without state, and with it
        before = snapshot(optimizer)
        draw_gradients(optimizer)
        listed(optimizer)[1].grad[-1] = math.nan
        assert not surestep.guarded_step(optimizer).applied
        optimizer._apply(optimizer._prepare({}), skip)
        assert_same(snapshot(optimizer), before)
        draw_gradients(optimizer)
        optimizer.step()


def test_a_weight_average_follows_a_rule_with_sums(backend):
    optimizer = layered(sizes=(45, 3, 2))
    model, twins = nn.ParameterList(listed(optimizer)), exact_twins(optimizer)
    stepper, averages = surestep.Stepper(model, optimizer, ema=0.75), [twin.weight for twin in twins]
    for _ in range(2):
        stepper.step(sum(param.square().sum() / 2 for param in model))
        for twin in twins:
            twin.step(twin.weight)
        averages = [average.lerp(twin.weight, 0.25) for average, twin in zip(averages, twins, strict=True)]
    assert_exact(optimizer, twins)
    torch.testing.assert_close(list(stepper.fp32_weights(ema=True).values()), [x.float() for x in averages])


def test_what_only_the_reference_takes_is_summed_too():
    """float64, a strided view, and complex numbers as pairs of real ones."""
    values = (
        torch.randn(6, dtype=torch.float64),
        torch.randn(4, 6)[:, ::2],
        torch.randn(5, dtype=torch.complex64),
    )
    optimizer = Layered(list(map(nn.Parameter, values)))

    def real(tensor):
        return torch.view_as_real(tensor) if tensor.is_complex() else tensor

    twins = exact_twins(optimizer, real)
    draw_gradients(optimizer)
    optimizer.step()
    for twin, param in zip(twins, listed(optimizer), strict=True):
        twin.step(real(param.grad))
        torch.testing.assert_close(real(param.detach()), twin.weight.to(real(param).dtype))


def through_a_checkpoint(optimizer, path):
    fresh = layered(BF16, **LEAN)
    saved, loaded = (surestep.Stepper(nn.ParameterList(listed(each)), each) for each in (optimizer, fresh))
    surestep.save(path, saved)
    surestep.load(path, loaded)
    return fresh


def through_a_state_dict(optimizer, path):
    fresh = copy.deepcopy(optimizer)
    fresh.state.clear()
    fresh.load_state_dict(optimizer.state_dict())
    return fresh


def through_a_pickle(optimizer, path):
    return pickle.loads(pickle.dumps(optimizer))


@pytest.mark.parametrize("resume", [through_a_checkpoint, through_a_state_dict, through_a_pickle])
def test_scalar_moments_resume_bit_for_bit(backend, tmp_path, resume):
    optimizer = layered(BF16, **LEAN)
    draw_gradients(optimizer)
    optimizer.step()
    resumed = resume(optimizer, tmp_path / "run.pt")
    for each in optimizer, resumed:
        torch.manual_seed(1)
        draw_gradients(each)
        each.step()
    assert_same(snapshot(resumed), snapshot(optimizer))
    power = resumed.state[listed(resumed)[0]]["power"]
    assert (power.dtype, power.shape) == (torch.float32, ())


@pytest.mark.parametrize("power", [None, torch.ones(2)])
def test_a_state_without_its_scalar_moment_is_refused(backend, power):
    optimizer = layered()
    draw_gradients(optimizer)
    optimizer.step()
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"][0]["power"] = power
    with pytest.raises(ValueError, match="no power that is one number"):
        optimizer.load_state_dict(saved)


# On a GPU


def test_the_host_does_not_wait_for_a_sum(gpu, no_waiting):
    optimizer = layered(device=gpu, sizes=(5, 3, 2), lr=torch.tensor(0.1, device=gpu))
    draw_gradients(optimizer)
    twins = exact_twins(optimizer)
    with no_waiting():
        optimizer.step()
    for twin, param in zip(twins, listed(optimizer), strict=True):
        twin.step(param.grad)
    assert_exact(optimizer, twins)


def test_nothing_is_read_from_the_device_and_launches_do_not_grow_with_the_tensors():
    with fake_gpu.unreadable() as device:
        optimizer = layered(device=device)
        draw_gradients(optimizer)
        with fake_gpu.Crossings():
            optimizer.step()

    def launches(count):
        with fake_gpu.recording_launches("cpu") as launched:
            optimizer = layered(sizes=[3] * count)
            draw_gradients(optimizer)
            optimizer.step()
        return [kernel.program.__name__ for kernel, _ in launched]

    assert launches(4) == launches(40) == [*["work_out", "add_up"] * 2, "work_out", "prepare", "apply"]


@pytest.mark.slow
def test_the_passes_compile_for_a_gpu():
    triton = pytest.importorskip("triton")
    from surestep.kernels import gpu

    if gpu.INTERPRETED:
        pytest.skip("TRITON_INTERPRET is set")
    params = [parameter([1.0], BF16, grad=[1.0]) for _ in range(2)]
    with fake_gpu.recording_launches("cpu") as launched:
        optimizer = layered()
        draw_gradients(optimizer)
        optimizer.step()
        surestep.LAMB([{"params": params[:1]}, {"params": params[1:], "weight_decay": 0}], **LEAN).step()
    target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
    for kernel, arguments in dict(launched).items():
        code = kernel.compile(arguments, target).asm["ptx"]
        assert kernel.program.__name__ != "add_up" or "ld.global.v4.b32" in code
