"""A stepper's state inside its optimizer's state dict."""

import copy
import io
import logging
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import surestep
from surestep.checkpoint.trainer import KEY
from surestep.host_api import EmbeddedStepper
from tests.support import ranks

pytestmark = pytest.mark.filterwarnings("ignore:a Stepper was dropped")

OPTIMIZERS = {
    "ours": surestep.AdamW,
    "foreign": torch.optim.RMSprop,
    "lean": lambda params: surestep.AdamW(params, master="split", moments="int8"),
}


def parts(kind="ours"):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2))
    return model, OPTIMIZERS[kind](model.parameters())


def carried(model, optimizer, precision=None, ddp=False):
    if ddp:
        surestep.cast(model, optimizer, precision)
        model = nn.parallel.DistributedDataParallel(model)
    scale = surestep.DynamicLossScale(16, growth_interval=1)
    stepper = surestep.Stepper(model, optimizer, precision=precision, accumulate=3, loss_scale=scale)
    return model, EmbeddedStepper(stepper, optimizer)


def train(model, embedded, start, stop):
    rank = dist.get_rank() if dist.is_initialized() else 0
    for at in range(start, stop):
        x = torch.randn(3 + (at + rank) % 4, 4, generator=torch.Generator().manual_seed(2 * at + rank))
        with embedded.stepper.forward():
            loss = model(x).float().square().mean()
        report = embedded.stepper.step(loss, len(x))
    return report


def checkpoint(model, optimizer):
    file = io.BytesIO()
    torch.save((getattr(model, "module", model).state_dict(), optimizer.state_dict()), file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def resumed(saved, kind="ours", precision=None, early=True, ddp=False):
    plain, optimizer = parts(kind)
    if not early:
        model, embedded = carried(plain, optimizer, precision, ddp)
    plain.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    if early:
        model, embedded = carried(plain, optimizer, precision, ddp)
    assert KEY not in optimizer.param_groups[0]
    return model, optimizer, embedded


def assert_resumes(kind, precision, early, stop, ddp=False):
    model, optimizer = parts(kind)
    model, embedded = carried(model, optimizer, precision, ddp)
    train(model, embedded, 0, stop)
    embedded.checkpoint.extra["seen"] = stop
    embedded.checkpoint.share()
    saved = checkpoint(model, optimizer)
    saved = ranks.everyones(saved)[0] if ddp else saved
    report = train(model, embedded, stop, 9)

    model, _, again = resumed(saved, kind, precision, early, ddp)
    assert (again.checkpoint.loaded, again.checkpoint.extra, again.micro_batches) == (
        True,
        {"seen": stop},
        stop % 3,
    )
    assert train(model, again, stop, 9).as_dict() == report.as_dict()
    assert torch.equal(ranks.weights(again.stepper), ranks.weights(embedded.stepper))


@pytest.mark.parametrize("stop", [3, 5])
@pytest.mark.parametrize("early", [True, False], ids=["before the stepper", "after it"])
@pytest.mark.parametrize("precision", [None, "bf16-weights"])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_resume_is_exact(kind, precision, early, stop):
    assert_resumes(kind, precision, early, stop)


@pytest.mark.parametrize("precision", [None, "bf16-weights"])
@ranks.on(2)
def test_the_state_of_rank_0_resumes_every_rank(precision):
    for kind, early, stop in [("ours", True, 5), ("foreign", False, 4), ("ours", False, 3)]:
        assert_resumes(kind, precision, early, stop, ddp=True)


@ranks.on(2)
def test_sharing_a_window_leaves_its_update_as_it_was():
    found = []
    for share in (False, True):
        model, embedded = carried(*parts(), ddp=True)
        for at in range(3):
            report = train(model, embedded, at, at + 1)
            if share:
                embedded.checkpoint.share()
        found.append((report.loss, report.weight, report.grad_norm))
    assert found[1] == pytest.approx(found[0], rel=1e-6)


def saved_on_ranks(share):
    model, optimizer = parts()
    model, embedded = carried(model, optimizer, ddp=True)
    train(model, embedded, 0, 4)
    embedded.checkpoint.share()
    if not share:
        train(model, embedded, 4, 5)
    file = io.BytesIO()
    torch.save(checkpoint(model, optimizer), file)
    return file.getvalue()


@pytest.mark.slow
def test_a_window_that_was_not_shared_does_not_pass_for_that_of_all_ranks():
    _, state = torch.load(io.BytesIO(ranks.call(2, saved_on_ranks, share=False)[0]))
    assert state["param_groups"][0][KEY]["stepper"]["window"] is None


@pytest.mark.slow
def test_on_another_number_of_ranks_only_the_window_is_lost_and_that_is_logged(caplog):
    saved = torch.load(io.BytesIO(ranks.call(2, saved_on_ranks, share=True)[0]))
    with caplog.at_level(logging.WARNING, "surestep"):
        *_, embedded = resumed(saved)
    assert "saved on 2 ranks, not 1" in caplog.text
    assert (embedded.micro_batches, embedded.stepper.updates, embedded.stepper.loss_scale) == (0, 1, 32)


@pytest.fixture
def saved():
    model, optimizer = parts()
    model, embedded = carried(model, optimizer)
    train(model, embedded, 0, 4)
    return checkpoint(model, optimizer)


def test_stock_torch_loads_the_checkpoint_and_the_moments_are_stored_once(saved):
    model, _ = parts()
    stock = torch.optim.AdamW(model.parameters())
    stock.load_state_dict(saved[1])
    assert torch.equal(stock.state[model[0].weight]["exp_avg"], saved[1]["state"][0]["exp_avg"])
    assert saved[1]["param_groups"][0][KEY]["stepper"]["optimizers"] is None


def test_a_stock_checkpoint_loads(saved):
    del saved[1]["param_groups"][0][KEY]
    model, optimizer, embedded = resumed(saved)
    assert not embedded.checkpoint.loaded
    assert optimizer.state[model[0].weight]["step"] == 1


def test_the_loaded_state_dict_is_left_alone(saved):
    before = copy.deepcopy(saved[1]["param_groups"][0][KEY]["stepper"]["window"]["gradients"])
    model, _, embedded = resumed(saved)
    train(model, embedded, 4, 6)
    torch.testing.assert_close(saved[1]["param_groups"][0][KEY]["stepper"]["window"]["gradients"], before)


def test_a_rate_that_is_set_after_the_load_stays():
    model, optimizer = parts("foreign")
    train(*carried(model, optimizer, "bf16-weights"), 0, 4)
    fresh, other = parts("foreign")
    other.load_state_dict(optimizer.state_dict())
    other.param_groups[0]["lr"] = 0.125
    carried(fresh, other, "bf16-weights")
    assert other.param_groups[0]["lr"] == 0.125


def test_a_second_stepper_takes_the_place_of_the_first():
    model, optimizer = parts()
    train(*carried(model, optimizer), 0, 6)
    train(*carried(model, optimizer), 0, 3)
    assert optimizer.state_dict()["param_groups"][0][KEY]["stepper"]["updates"] == 1


@pytest.mark.parametrize(("edit", "message"), [({"format": 2}, "upgrade"), ({"stepper": {}}, "not made by")])
def test_a_newer_or_damaged_state_is_refused(saved, edit, message):
    saved[1]["param_groups"][0][KEY] |= edit
    with pytest.raises(surestep.CheckpointError, match=message):
        resumed(saved)


def test_hooks_that_are_added_later_run(saved):
    _, optimizer, _ = resumed(saved)
    seen = set()
    optimizer.register_state_dict_post_hook(lambda *_: seen.add("save"))
    optimizer.register_load_state_dict_post_hook(lambda _: seen.add("load"))
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == {"save", "load"}


def test_a_copy_of_the_optimizer_is_a_plain_one(saved):
    _, optimizer, _ = resumed(saved)
    assert KEY not in copy.deepcopy(optimizer).state_dict()["param_groups"][0]


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_the_stepper_can_still_be_saved_by_itself(tmp_path, kind):
    model, embedded = carried(*parts(kind), "bf16-weights")
    train(model, embedded, 0, 4)
    assert KEY not in embedded.stepper.state_dict()["optimizers"][0]["groups"][0]["options"]
    surestep.save(tmp_path / "run.pt", embedded.stepper)
    report = train(model, embedded, 4, 6)
    surestep.load(tmp_path / "run.pt", embedded.stepper)
    assert train(model, embedded, 4, 6).as_dict() == report.as_dict()


def one_weight(kind):
    """A bf16 weight of 1, whose gradient is the input."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    optimizer = {"ours": surestep.SGD, "foreign": torch.optim.SGD}[kind](model.parameters(), 1, momentum=0.5)
    return optimizer, *carried(model, optimizer, "bf16-true", ddp=dist.is_initialized())


def feed(model, embedded, *gradients):
    for gradient in gradients:
        with embedded.stepper.forward():
            loss = model(torch.tensor([gradient], dtype=torch.bfloat16)).float().sum()
        embedded.stepper.step(loss)


def assert_format_1_goes_on(name, kind, mean):
    """Saved after three gradients of 2^-10 and one of 1/16, which on a second rank was 7/16."""
    optimizer, model, embedded = one_weight(kind)
    saved = torch.load(Path(__file__).parents[1] / "data" / "carried-1.pt", weights_only=True)
    optimizer.load_state_dict(saved[name])
    assert (embedded.checkpoint.extra, embedded.stepper.loss_scale) == ({"iterations": 4}, 32)
    feed(model, embedded, 1 / 16, 1 / 16)
    assert embedded.stepper.fp32_weights()["weight"].item() == pytest.approx(
        1 - 1.5 * 2**-10 - mean, abs=1e-7
    )


@pytest.mark.parametrize("kind", ["ours", "foreign"])
def test_format_1_loads(kind):
    assert_format_1_goes_on(kind, kind, 1 / 16)


@ranks.on(2)
def test_format_1_loads_on_two_ranks():
    assert_format_1_goes_on("ranks", "ours", 2 / 16)
