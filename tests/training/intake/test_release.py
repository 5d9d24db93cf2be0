"""`release=`. The plain stepper is the reference, and test_window.py holds that to stock torch."""

import contextlib
import copy
import json
import math
import weakref

import pytest
import torch
from torch import nn
from torch._functorch import config as compiler_config
from torch.utils.checkpoint import checkpoint

import surestep
from surestep.cli import main
from tests.support import ranks, stand_in
from tests.support.custom import Layered
from tests.support.steppers import INF, NAN, Point, assert_identical, descend, point, snapshot, value
from tests.training.intake.models import STYLES, build, data, outcome, sgd, train, watch_gradients

both = pytest.mark.parametrize("release", ["exact", "fast"])
anywhere = pytest.mark.parametrize(
    "place", [contextlib.nullcontext, stand_in.accelerator], ids=["cpu", "deferred"]
)


def clip_for(release):
    return {"clip_norm": 0.5, "clip_value": 0.2} if release == "exact" else {"clip_value": 0.2}


def assert_alike(actual, expected):
    """The norm's partial sums are added in another order."""
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-7)


@both
@pytest.mark.parametrize("style", STYLES)
def test_the_updates_are_the_plain_ones(release, style):
    if style == "compiled":
        torch.compiler.reset()
    model, stepper = build(style, release=release, **clip_for(release))
    counts = watch_gradients(model)
    with compiler_config.patch(donated_buffer=False):
        found = outcome(model, stepper, data(3))
        assert_alike(found, outcome(*build(style, **clip_for(release)), data(3)))
    assert set(counts) == {0}
    assert 1 not in stepper.optimizers[0].state_dict()["state"]  # the unused layer's weight


OPTIMIZERS = {
    "lean": lambda model: surestep.AdamW(surestep.groups.no_decay(model, 0.1), master="none", moments="int8"),
    "muon": lambda model: surestep.Muon(surestep.groups.muon(model, 0.1), ns_dtype=torch.float32),
    "wholes": lambda model: Layered(model.parameters()),
    "two": lambda model: [
        sgd(model.blocks),
        surestep.SGD([model.embed.weight, model.head.bias, *model.unused.parameters()], lr=0.2),
    ],
}


@both
@anywhere
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_kind_of_optimizer_with_a_schedule_and_an_average(monkeypatch, release, place, name):
    monkeypatch.setenv("SURESTEP_BACKEND", "cpu" if name == "lean" else "reference")

    def run(**options):
        model, _ = build()
        made = OPTIMIZERS[name](model)
        schedule = torch.optim.lr_scheduler.ExponentialLR(made[0] if name == "two" else made, 0.5)
        precision = "bf16-weights" if name == "lean" else None
        stepper = surestep.Stepper(model, made, precision=precision, scheduler=schedule, ema=0.5, **options)
        return outcome(model, stepper, data(3)), stepper.fp32_weights(ema=True), snapshot(stepper)

    with place():
        assert_alike(run(release=release, **clip_for(release)), run(**clip_for(release)))


@both
def test_each_gradient_is_freed_and_applied_before_backward_goes_on(release):
    model, stepper = build(release=release)
    last, made, seen = model.blocks[1][0].weight, [], []
    before = last.detach().clone()
    last.register_post_accumulate_grad_hook(lambda p: made.append(weakref.ref(p.grad.untyped_storage())))
    model.embed.weight.register_hook(lambda _: seen.append((made[-1](), torch.equal(last, before))))
    train(model, stepper, data(1))
    assert seen == [(None, True)] * (release == "exact") + [(None, False)]


@both
def test_resume_and_a_copy_are_exact(tmp_path, release):
    options = {"optimizer": OPTIMIZERS["lean"], "precision": "bf16-weights", "release": release}
    batches, (model, stepper) = data(4), build(**options)
    train(model, stepper, batches[:2])
    surestep.save(tmp_path / "run.pt", stepper)
    copied = copy.deepcopy((model, stepper))
    expected = outcome(model, stepper, batches[2:])
    for each in (model, stepper), build(**options), copied:
        surestep.load(tmp_path / "run.pt", each[1])
        assert_identical(outcome(*each, batches[2:]), expected)


@anywhere
@pytest.mark.parametrize(
    ("release", "fault", "reason"),
    [("exact", {"b": INF}, "gradient"), ("exact", {"loss": NAN}, "loss"), ("fast", {"loss": NAN}, "loss")],
)
def test_a_skip_moves_nothing(place, release, fault, reason):
    with place():
        model = Point(w=[0] * 50, b=[0] * 50)
        stepper = descend(model, surestep.AdamW, release=release, ema=0.5)
        stepper.step(model(1, b=1))
        before = snapshot(stepper), stepper.fp32_weights(ema=True)
        report = stepper.step(model(**{"w": 1, "b": 1} | fault))
        assert (report.reason, report.culprits) == (reason, ["b"] if reason == "gradient" else [])
        assert_identical((snapshot(stepper), stepper.fp32_weights(ema=True)), before)


@both
def test_a_skip_frees_the_activations(release):
    model, stepper = point(release=release)
    hidden = model.w + 1
    activation = weakref.ref(hidden.untyped_storage())
    loss = hidden.sin().sum() * NAN
    del hidden
    assert not stepper.step(loss).applied
    assert activation() is None


@both
@anywhere
def test_sample_weights(release, place):
    with place():
        model, stepper = point(release=release, reduction="sum", loss_scale=8)
        assert stepper.step(model(NAN, NAN), torch.tensor(0)).reason == "empty"
        stepper.step(model(2), torch.tensor(3))
        assert value(stepper) == -6


@anywhere
def test_fast_leaves_alone_only_the_parameter_whose_gradient_is_not_finite(place):
    with place():
        model = Point(w=0, b=0, c=0)
        stepper = descend(model, release="fast", max_skips=2, ema=0.5)
        stepper.step(model(1, b=2, c=1))
        report = stepper.step(model(1, b=NAN, c=1))
        assert (report.applied, report.reason, report.culprits, report.updates) == (True, None, ["b"], 2)
        assert str(report).endswith("not finite: b") and math.isnan(report.grad_norm)
        assert [value(stepper, name) for name in "wbc"] == [-2, -2, -2]
        assert stepper.fp32_weights(ema=True)["b"].item() == -1.5
        stepper.step(model(1, b=1))  # which ends the streak
        stepper.step(model(1, b=INF))
        with pytest.raises(surestep.DivergenceError, match=r"2 updates in a row .*\(b\)") as error:
            for _ in range(2):
                stepper.step(model(1, b=INF))
        assert (error.value.reason, error.value.culprits, value(stepper)) == ("gradient", ["b"], -5)


def test_exact_replays_an_overflow_at_a_lower_scale():
    model, stepper = point(precision="fp16-true", release="exact")
    (report,) = stepper.run([8], model)
    assert (value(stepper), report.replays, report.loss_scale) == (-8, 4, 2**12)


@anywhere
def test_exact_skips_a_spike_and_hands_it_to_quarantine(place):
    with place():
        model, stepper = point(release="exact", spikes=surestep.SpikeGuard(warmup=3))
        guilty = []
        reports = list(stepper.run([1, 1, 1, 100, 1], model, quarantine=guilty.append))
        assert [each.reason for each in reports] == [None, None, None, "spike", None]
        assert (value(stepper), guilty, reports[3].culprits) == (-4, [100], ["w"])


def test_fast_hands_a_bad_loss_to_quarantine():
    (model, stepper), guilty = point(release="fast"), []
    list(stepper.run([1, INF, 1], lambda loss: model(1, loss), quarantine=guilty.append))
    assert (value(stepper), guilty) == (-2, [INF])


@both
def test_other_tensors_get_their_gradient_once_and_inputs_are_obeyed(release):
    model = Point(w=0, b=0)
    stepper, x = descend(model, release=release), torch.ones((), requires_grad=True)
    stepper.step(model(2, b=3) + 5 * x, inputs=iter([model.w, x]))
    assert (value(stepper), value(stepper, "b"), x.grad.item()) == (-2, 0, 5)


@both
def test_an_injected_gradient_finds_the_scale_in_each_pass(release):
    class Injecting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.sum()

        @staticmethod
        def backward(ctx, _):
            return 3 * stepper.backward_scale.view(1)

    model, stepper = point(release=release, loss_scale=8)
    stepper.step(Injecting.apply(model.w))
    assert value(stepper) == -3


@both
def test_sparse_gradients(release):
    table = nn.Embedding(3, 1, sparse=True, _weight=torch.zeros(3, 1))
    stepper = descend(table, release=release)
    stepper.step(table(torch.tensor([0, 1, 1])).sum())
    assert value(stepper, "weight") == [-1, -2, 0]


@both
def test_a_recording_has_the_norms_and_leaves_the_counts_of_elements_open(tmp_path, release):
    model = Point(w=0, b=0)
    stepper = descend(model, release=release)
    with surestep.Recorder(stepper, tmp_path / "run.jsonl", every=1):
        stepper.step(model(3, b=4))
        stepper.step(model(3, b=INF))
    lines = list(map(json.loads, (tmp_path / "run.jsonl").read_text().splitlines()))
    sample = next(line for line in lines if line["kind"] == "sample")
    assert (sample["grad_norm"], sample["zero"]) == ([3, 4], [None, None])
    assert not main(["report", str(tmp_path / "run.jsonl")])


@both
def test_a_gpu_is_not_waited_for_after_the_first_update(gpu, no_waiting, release):
    model = nn.Linear(3, 2).to(gpu)
    stepper, x = descend(model, release=release, **clip_for(release)), torch.ones(3, device=gpu)
    for context in contextlib.nullcontext, no_waiting, no_waiting:
        with context():
            stepper.step(model(x).sum(), x.sum())
    assert stepper.updates == 3


# Graphs that cannot be served


class Once(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.cache = [1]
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.cache.pop()


class InPlace(torch.autograd.Function):
    """As fused losses are written: the gradient is made in the forward pass, and scaled in place."""

    @staticmethod
    def forward(ctx, x):
        ctx.gradient = torch.ones_like(x)
        return x.sum()

    @staticmethod
    def backward(ctx, seed):
        return ctx.gradient.mul_(seed).clone()


@pytest.mark.parametrize(("function", "why"), [(Once, "pop from empty list"), (InPlace, "another gradient")])
def test_a_graph_that_cannot_be_run_twice_is_refused_with_nothing_moved(function, why):
    model, stepper = point(release="exact", loss_scale=4)
    with pytest.raises(RuntimeError, match=f"second backward pass failed .*{why}.* run twice"):
        stepper.step(function.apply(model.w).sum())
    assert (value(stepper), stepper.state_dict()["updates"]) == (0, 0)
    assert stepper.step(model(1)).applied


def test_a_second_pass_that_fails_half_way_tears_the_state(tmp_path):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    stepper = descend(model, release="exact")
    with pytest.raises(RuntimeError, match=r"second backward pass failed.* the state is torn"):
        stepper.step(model[1](Once.apply(model[0](torch.ones(8)))).sum())
    with pytest.raises(RuntimeError, match="torn"):
        surestep.save(tmp_path / "run.pt", stepper)


@both
def test_a_weight_that_is_still_needed_after_its_update_is_an_error(release):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    stepper = descend(model, release=release)
    with pytest.raises(RuntimeError, match=r"modified by an inplace operation.* torn"):
        stepper.step(model[1](model[0](torch.ones(2, 8)) @ model[1].weight.detach()).sum())


@both
def test_a_gradient_that_arrives_twice_is_refused(release):
    layer = nn.Linear(8, 8)
    stepper, x = descend(layer, release=release), torch.ones(8, requires_grad=True)
    before = snapshot(stepper)
    with pytest.raises(RuntimeError, match="use_reentrant=False") as error:
        stepper.step(checkpoint(layer, layer(x), use_reentrant=True).sum())
    assert ("torn" in str(error.value)) == (release == "fast")
    if release == "exact":
        assert_identical(snapshot(stepper), before)


def test_a_backward_pass_that_was_compiled_to_run_once_is_refused():
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4))
    compiled = torch.compile(lambda x: model(x).sum(), backend="aot_eager")
    compiled(torch.ones(2, 4)).backward()
    stepper = descend(model, release="exact")
    with pytest.raises(RuntimeError, match="donated_buffer = False"):
        stepper.step(compiled(torch.ones(2, 4)))


# Arguments


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"release": "exact", "accumulate": 2}, "accumulate=2"),
        ({"release": "exact", "kind": torch.optim.SGD}, "SGD is not one of surestep's"),
        ({"release": "fast", "clip_norm": 1}, "clip_norm"),
        ({"release": "fast", "precision": "fp16-true"}, "dynamic loss scale"),
        ({"release": "fast", "spikes": True}, "spikes"),
        ({"release": True}, "must be"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name_before_the_cast(options, named):
    model = Point()
    with pytest.raises(ValueError, match=f"^release=.*{named}"):
        descend(model, **{"precision": "bf16-true"} | options)
    assert model.w.dtype == torch.float32


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda stepper: setattr(stepper, "accumulate", 2), "accumulate=2"),
        (lambda stepper: setattr(stepper, "clip_norm", 1), "clip_norm"),
        (lambda stepper: stepper.register_gradient_hook(print), "gradient hook"),
        (lambda stepper: stepper.optimizers[0].register_step_post_hook(print), "SGD.step"),
    ],
)
def test_a_later_change_is_refused_at_the_next_step(change, named):
    model, stepper = point(release="fast")
    change(stepper)
    with pytest.raises(ValueError, match=named):
        stepper.step(model(1))
    assert value(stepper) == 0


def test_backward_alone_is_refused():
    model, stepper = point(release="exact")
    with pytest.raises(RuntimeError, match="call step or run"):
        stepper.backward(model(1))


def test_parameters_that_share_memory_are_refused():
    model = Point(w=0, b=0)
    model.b.data = model.w.data
    with pytest.raises(ValueError, match="w, b share memory"):
        descend(model, release="fast")


def test_an_open_window_from_a_checkpoint_is_kept_until_it_is_flushed():
    (model, stepper), (other, resumed) = point(accumulate=2), point(release="fast")
    stepper.step(model(2))
    resumed.load_state_dict(stepper.state_dict())
    with pytest.raises(ValueError, match=r"flush\(\)"):
        resumed.step(other(1))
    resumed.flush()
    assert value(resumed) == -2


@ranks.on(2)
def test_several_ranks_are_refused():
    with pytest.raises(ValueError, match=r"release='exact'.* ranks"):
        descend(ranks.wrap(Point()), release="exact")


@both
def test_a_first_update_that_fails_with_nothing_moved_starts_no_average(release):
    model, stepper = point(release=release, ema=0.5)
    loss, passes = model(1), [None] * (release == "exact")
    loss.register_hook(lambda _: passes.pop())  # fails in the pass that updates
    with pytest.raises((RuntimeError, IndexError), match="pop from empty list"):
        stepper.step(loss)
    model.load_state_dict({"w": torch.tensor([7.0])})
    assert stepper.fp32_weights(ema=True)["w"] == 7


@both
def test_what_a_compiled_block_logs_when_it_is_recomputed_does_not_reach_the_next_update(release):
    model, stepper = point(release=release)

    @torch.compile(backend="eager")
    def block(w):
        stepper.log(size=w.sum())
        return w + 1

    assert stepper.step(checkpoint(lambda w: block(w).sin().sum(), model.w, use_reentrant=False)).metrics
    assert stepper.step(model(1)).metrics == {}


def test_quarantine_runs_its_backward_passes_outside_an_enclosing_autocast():
    (model, stepper), seen = point(release="exact"), []
    model.w.register_hook(lambda _: seen.append(torch.is_autocast_enabled("cpu")))
    with torch.autocast("cpu"):
        (report,) = stepper.run([INF], model, quarantine=lambda _: None)
    assert (report.dropped, seen) == (1, [False, False])


class Stateful(nn.Module):
    """Each call changes its buffers in another way, and its gradient depends on them."""

    def __init__(self):
        super().__init__()
        self.layer = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3))
        self.assigned, self.untraced = nn.Buffer(torch.ones(())), nn.Buffer(torch.ones(()))
        self.constant = nn.Buffer(torch.ones(1).expand(3))

    def forward(self, x):
        self.assigned = self.assigned + 1
        self.untraced.data += 1
        return (self.layer(x) * self.constant / (self.assigned + self.untraced)).sin()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_segment_writes_its_buffers_as_under_stock_torch(reentrant):
    model, inputs = Stateful(), torch.randn(3, 3, requires_grad=True)
    twin = copy.deepcopy(model)
    stepper, optimizer = descend(model, release="exact"), torch.optim.SGD(twin.parameters(), lr=1.0)
    for x in inputs:
        stepper.step(checkpoint(model, x, use_reentrant=reentrant).sum())
        optimizer.zero_grad()
        checkpoint(twin, x, use_reentrant=reentrant).sum().backward()
        optimizer.step()
    assert_alike(model.state_dict(), twin.state_dict())
