"""The gpu back end against the CPU's definition and stock torch: on a card, or under the interpreter."""

import copy
import math
from functools import partial

import pytest
import torch
from torch import nn

import surestep
from surestep.kernels.choice import backend_for
from surestep.kernels.records import WEIGHT, Decision, Reason
from surestep.kernels.table import CHUNK, Shape, Table
from surestep.optim.sums import Sums
from tests.support import fake_gpu
from tests.support.optimizers import ADAM, SGD, every_optimizer_and
from tests.support.tensors import DTYPES, assert_same, short

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=short)
on_a_card = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

# Lengths and offsets: both paths of every kernel, a tail in each quarter of a block, and nothing at all.
VIEWS = [(CHUNK + 1024 + 5, 0), (1, 0), (0, 0), (2048, 1), (777, 0), (1024, 0), (300, 3)]

every_rule = every_optimizer_and(
    ADAM.variant(weight_decay=0.125, maximize=True),
    SGD.variant(weight_decay=0.1),
    SGD.variant(momentum=0.9, nesterov=True),
)


def drawn(size, offset, dtype, device):
    return torch.randn(size + offset).to(device, dtype)[offset:]


def with_gradient(gradient):
    param = nn.Parameter(torch.zeros_like(gradient))
    param.grad = gradient
    return param


def on_both(monkeypatch, gpu, train, other="reference"):
    """What `train(device)` returns on the gpu back end, and on the CPU, from the same seed."""
    results = []
    for name, device in ("gpu", gpu), (other, torch.device("cpu")):
        monkeypatch.setenv("SURESTEP_BACKEND", name)
        assert surestep.backend(device) == name
        torch.manual_seed(0)
        results.append(train(device))
    return results


def assert_alike(actual, expected):
    torch.testing.assert_close(actual, expected, check_device=False, equal_nan=True)


def trained(kind, device, dtypes, **clip):
    """Four updates, with a skip, a missing gradient and a weight that is overwritten."""
    params = [nn.Parameter(drawn(*view, dtypes[at % len(dtypes)], device)) for at, view in enumerate(VIEWS)]
    optimizer = kind.make([{"params": params[:3]}, {"params": params[3:], "lr": 0.003}], lr=0.01)
    outcomes = []
    for step in range(4):
        for param, (size, offset) in zip(params, VIEWS, strict=True):
            param.grad = drawn(size, offset * step, param.dtype, device)
        if step == 1:
            params[0].grad[-1] = math.nan
        if step == 2:
            params[4].grad = None
            params[5].detach().zero_()
        outcomes.append(surestep.guarded_step(optimizer, loss_scale=4.0, **clip))
    assert [each.culprits for each in outcomes] == [[], ["group 0, parameter 0"], [], []]
    norms = torch.tensor([each.grad_norm for each in outcomes])
    return [param.detach() for param in params], optimizer.state_dict()["state"], norms


@every_dtype
@every_rule
def test_weights_masters_and_moments_are_the_cpus(gpu, monkeypatch, kind, dtype):
    assert_alike(*on_both(monkeypatch, gpu, lambda device: trained(kind, device, [dtype])))


@every_rule
def test_without_clipping_the_bits_are_those_of_the_cpu_kernels(gpu, monkeypatch, kind):
    pytest.importorskip("numba")
    ours, theirs = on_both(monkeypatch, gpu, lambda device: trained(kind, device, DTYPES)[:2], "cpu")
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("clip_value", [None, 0.1])
@pytest.mark.parametrize("norm_type", [1, 2, 3, math.inf])
def test_mixed_dtypes_are_clipped_as_on_the_cpu(gpu, monkeypatch, norm_type, clip_value):
    train = partial(trained, SGD.variant(), dtypes=DTYPES, norm_type=norm_type, clip_value=clip_value)
    assert_alike(*on_both(monkeypatch, gpu, partial(train, clip_norm=0.05)))


@pytest.mark.parametrize("size", [3e38, 1e20, 1e-25, 1e-42, 0.0])
def test_a_norm_is_right_across_the_range_of_fp32(gpu, size):
    gradient = torch.full((CHUNK + 9,), size, device=gpu)
    expected = gradient[0].item() * math.sqrt(len(gradient))
    outcome = surestep.guarded_step(surestep.SGD([with_gradient(gradient)]), clip_norm=1.0)
    assert outcome.applied
    assert outcome.grad_norm == pytest.approx(expected, rel=1e-6, abs=0)


def test_a_decision_takes_in_more_chunks_than_it_holds_at_a_time(gpu):
    sums = [torch.rand(count, 2, dtype=torch.float64) for count in (9001, 0, 5)]
    whole, clipped = (0.5 * torch.cat(sums).sum(0).sqrt()).tolist()
    clip = surestep.update.stages.clipping(2.0, 2.0, 3.0)
    decision = backend_for(gpu).decide([sums[0].to(gpu), *sums[1:]], 0.5, Reason.NONE, clip)
    assert decision.tolist() == pytest.approx([0, 0.5 * 2 / (clipped + 1e-6), 6, whole], rel=1e-12)


def test_more_tensors_than_one_program_prepares_each_get_their_own_rate_and_count(gpu):
    params = [with_gradient(torch.ones(1, device=gpu)) for _ in range(131)]
    optimizer = surestep.SGD([{"params": [param], "lr": float(at)} for at, param in enumerate(params)])
    optimizer.step()
    assert [param.item() for param in params] == [-at for at in range(131)]
    assert {optimizer.state[param]["step"].item() for param in params} == {1}


def test_rates_and_betas_on_the_device_are_used_as_they_are_at_each_update(gpu):
    param, twin = nn.Parameter(torch.zeros(5, device=gpu)), nn.Parameter(torch.zeros(5))
    lr, beta = torch.tensor(0.5, device=gpu), torch.tensor([0.25], dtype=torch.float64, device=gpu)
    ours = surestep.AdamW([param], lr=lr, betas=(beta, torch.tensor(0.75)))
    theirs = torch.optim.AdamW([twin], lr=0.5, betas=(0.25, 0.75))
    for _ in range(3):
        twin.grad = torch.randn(5)
        param.grad = twin.grad.to(gpu, copy=True)
        ours.step()
        theirs.step()
        lr /= 2
        theirs.param_groups[0]["lr"] /= 2
    assert_alike(param, twin)


def test_channels_last_stays_on_the_kernels(gpu):
    layer = nn.Conv2d(3, 4, 3).to(gpu, memory_format=torch.channels_last)
    twin = copy.deepcopy(layer).cpu()
    ours, theirs = surestep.AdamW(layer.parameters()), torch.optim.AdamW(twin.parameters())
    for param, other in zip(layer.parameters(), twin.parameters(), strict=True):
        other.grad = torch.randn_like(other)
        param.grad = other.grad.to(gpu, copy=True)
    assert [table.shape.backend.name for table, _ in ours._prepare({}).tables] == ["gpu"]
    ours.step()
    theirs.step()
    assert_alike(layer.weight, twin.weight)


@every_dtype
def test_sums_take_both_paths_and_a_factor_on_the_device(gpu, dtype):
    params, sums = [with_gradient(drawn(*view, dtype, gpu)) for view in VIEWS], Sums()
    expected = [param.grad.float() * 256.5 for param in params]
    sums.add(params, 256.0)
    sums.add(params, torch.tensor(0.5, dtype=torch.float64, device=gpu))
    for param in params:
        param.grad.fill_(math.nan)
    sums.add(params, torch.tensor(0.0, dtype=torch.float64, device=gpu))
    assert_same([sums.held[id(param)] for param in params], expected)


@pytest.mark.parametrize("reason", [Reason.NONE, Reason.LOSS])
@pytest.mark.parametrize("decided_here", [True, False], ids=["device", "host"])
def test_buffers_of_any_kind_are_restored(gpu, reason, decided_here):
    buffers = [torch.tensor(2**40 + 1, device=gpu), torch.arange(3, dtype=torch.int32, device=gpu)]
    for dtype in *DTYPES, torch.float64:
        for buffer in drawn(1500, 1, dtype, gpu), drawn(20, 0, dtype, gpu)[::2]:
            buffer[[0, 1, -1]] = torch.tensor([math.nan, math.inf, -math.inf]).to(buffer)
            buffers.append(buffer)
    saved = [torch.full_like(buffer, 7) for buffer in buffers]
    expected = copy.deepcopy(saved) if reason else [buffer.nan_to_num(7, 7, 7) for buffer in buffers]
    decision = torch.tensor(Decision(reason), dtype=torch.float64, device=gpu if decided_here else "cpu")
    backend_for(gpu).restore(buffers, saved, decision)
    assert_same(buffers, expected)


@every_dtype
def test_an_element_beyond_the_32_bit_range_is_reached(gpu, monkeypatch, dtype):
    """Addresses are lowered by 2**32 elements and the chunks raised by as many, which changes nothing."""

    def train():
        torch.manual_seed(0)
        params, sums = [with_gradient(drawn(*view, dtype, gpu)) for view in VIEWS[:4]], Sums()
        sums.add(params)
        outcome = surestep.guarded_step(surestep.AdamW(params), clip_norm=1.0)
        return [param.detach() for param in params], list(sums.held.values()), outcome.grad_norm

    def lowered(method):
        def call(table, *arguments):
            pointers = table.pointers().copy()
            for at, column in enumerate(table.columns):
                size = column[0].element_size() if column else 4 * (at > WEIGHT)  # the state is fp32
                pointers[:, at] -= (pointers[:, at] != 0) * size * 2**32
            shape = copy.copy(table.shape)
            shape.chunks = Shape.chunks.func(shape) + (0, 2**32, 2**32)  # noqa: RUF005
            return method(Table(shape, table.columns, table.tags, pointers), *arguments)

        return call

    expected, kernels = train(), backend_for(gpu)
    for name in "measure", "apply", "add":
        monkeypatch.setattr(kernels, name, lowered(getattr(kernels, name)))
    assert_same(train(), expected)


def test_launches_and_copies_do_not_grow_with_tensors_or_groups(gpu, monkeypatch):
    from surestep.kernels import gpu as kernels

    def work(count):
        params = [with_gradient(torch.ones(3, dtype=DTYPES[at % 3], device=gpu)) for at in range(count)]
        optimizers = surestep.AdamW([{"params": [p]} for p in params[3:]]), surestep.SGD(params[:3])
        for _ in range(2):
            seen.clear()
            surestep.guarded_step(optimizers, clip_norm=1.0)
        return sorted(seen)

    seen, launch, upload = [], kernels.Kernel.launch, kernels._upload
    monkeypatch.setattr(
        kernels.Kernel, "launch", lambda k, *a: seen.append(k.program.__name__) or launch(k, *a)
    )
    monkeypatch.setattr(kernels, "_upload", lambda *arguments: seen.append("copy") or upload(*arguments))
    assert work(6) == work(15) == sorted(["decide", *6 * ["copy", "measure", "copy", "prepare", "apply"]])


def test_state_that_is_freed_is_checked_again_even_at_the_same_address(gpu):
    param = with_gradient(torch.ones(8, device=gpu))
    optimizer, memory = surestep.SGD([param], momentum=0.5), torch.zeros(8, device=gpu)
    state = optimizer.state[param]
    state["momentum_buffer"] = torch.from_dlpack(memory)  # another storage, over the same memory
    optimizer.step()
    state["momentum_buffer"] = torch.from_dlpack(memory[:4])
    with pytest.raises(RuntimeError, match=r"its momentum_buffer has \(4,\)"):
        optimizer.step()


def test_a_capture_is_refused_before_anything_moves(gpu):
    model = nn.Linear(2, 1, device=gpu)
    optimizer = surestep.AdamW(model.parameters())
    stepper = surestep.Stepper(model, optimizer)
    model(torch.ones(2, device=gpu)).backward()
    loss = model(torch.ones(2, device=gpu))
    with fake_gpu.capturing():
        for step in (
            optimizer.step,
            partial(surestep.guarded_step, optimizer),
            partial(stepper.backward, loss),
        ):
            with pytest.raises(RuntimeError, match="CUDA graph"):
                step()
    assert not optimizer.state
    assert stepper.step(loss).applied


@pytest.mark.slow
def test_a_stepper_inside_a_compiled_function_runs_eagerly(gpu):
    def train(wrap):
        torch.manual_seed(0)
        model = nn.Linear(3, 2).to(gpu)
        stepper = surestep.Stepper(model, surestep.AdamW(model.parameters()), clip_norm=0.1)
        iteration = wrap(lambda x: stepper.step(model(x).square().mean()))
        return [iteration(torch.randn(4, 3).to(gpu)).applied for _ in range(3)], stepper.fp32_weights()

    assert_alike(train(partial(torch.compile, backend="aot_eager")), train(lambda function: function))


# What the interpreter cannot show


@on_a_card
def test_a_real_capture_is_refused_and_the_optimizer_stays_usable(gpu):
    param = with_gradient(torch.ones(3, device="cuda"))
    optimizer = surestep.SGD([param], lr=1)
    surestep.guarded_step(optimizer)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="CUDA graph"):
        surestep.guarded_step(optimizer)
    assert surestep.guarded_step(optimizer).applied
    assert param.tolist() == [-2, -2, -2]


@on_a_card
def test_updates_queued_far_ahead_on_a_side_stream_keep_their_own_addresses_and_rates(gpu):
    param, gradients = nn.Parameter(torch.zeros(5000, device="cuda")), []
    optimizer, stream = surestep.SGD([param]), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for k in range(21):
            param.grad, optimizer.param_groups[0]["lr"] = torch.full_like(param, k), float(k)
            gradients.append(param.grad)
            optimizer.step()
            if k == 0:  # the kernels are loaded
                torch.cuda._sleep(10**9)
        assert not stream.query()
    stream.synchronize()
    assert set(param.tolist()) == {-sum(k * k for k in range(21))}


@on_a_card
@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_devices_share_one_norm_and_one_decision(gpu, other):
    if other != "cpu" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    a, b = (
        with_gradient(torch.tensor([3.0], device="cuda:0")),
        with_gradient(torch.tensor([4.0], device=other)),
    )
    optimizer = surestep.SGD([a, b], lr=1)
    assert surestep.guarded_step(optimizer, clip_norm=1).grad_norm == 5
    b.grad.fill_(math.inf)
    assert not surestep.guarded_step(optimizer, clip_norm=1).applied
    assert [a.item(), b.item()] == pytest.approx([-0.6, -0.8])


@on_a_card
def test_a_tensor_of_more_than_2_to_the_31_elements_is_updated_to_its_end(gpu):
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB")
    param = with_gradient(torch.ones(2**31 + 20001, device="cuda"))
    outcome = surestep.guarded_step(surestep.SGD([param], lr=1))
    assert outcome.grad_norm == pytest.approx(math.sqrt(len(param)))
    assert (param.min().item(), param.max().item()) == (-1, -1)
