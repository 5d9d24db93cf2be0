"""Gradients that go round the stepper, on their way in or out, under each trainer."""

import copy
import pickle
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import GradientAccumulationScheduler, LambdaCallback
from mmengine.optim import OptimWrapper
from torch import nn

import surestep
from surestep.integrations.lightning import SurestepPrecision
from surestep.integrations.mmengine import SurestepOptimWrapper
from surestep.integrations.transformers import Trainer
from surestep.training import leftovers
from tests.support import lightning, mmcv
from tests.support.injecting import Routed
from tests.support.ranks import mine, on
from tests.support.steppers import INF, Point
from tests.support.transformers import Point as Rows
from tests.support.transformers import gradients, launched, logged, on_point, trained

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings(lightning.ADVICE, "ignore:.*LeafSpec", "ignore:.*returned `None`"),
]
BOTH = transformers.Trainer, Trainer


def callback(**methods):
    return type("Callback", (transformers.TrainerCallback,), methods)()


# Injected gradients


def injected_under_transformers(folder, rows, dtype=torch.float32):
    options = {"gradient_accumulation_steps": 3}
    data = [{"x": torch.tensor(3.0)}] * rows
    with launched():
        models = [trained(on_point(Routed(1.0, dtype), data, folder, kind=k, **options)).model for k in BOTH]
    return [model.values() for model in models]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_transformers_keeps_an_injected_gradient(dtype, tmp_path):
    assert injected_under_transformers(tmp_path, 8, dtype) == [pytest.approx([-9, -8])] * 2


@on(2)
def test_transformers_keeps_an_injected_gradient_on_two_ranks(tmp_path):
    assert injected_under_transformers(tmp_path, 16) == [pytest.approx([-9, -8])] * 2


class LitRouted(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Routed(1.0)

    def training_step(self, batch):
        if isinstance(batch, tuple):
            self.trainer.precision_plugin.weigh(batch[1])
        return self.net(batch[0] if isinstance(batch, tuple) else batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


def injected_under_lightning(plugin):
    """Two windows of 3, and then one of 6."""
    options = {"max_epochs": 2, "callbacks": [GradientAccumulationScheduler({0: 3, 1: 6})]}
    return lightning.fit(LitRouted(), [3.0] * 6, plugin, **options).lightning_module.net.values()


@pytest.mark.parametrize("plugin", ["stock", None, "bf16-weights"])
def test_lightning_keeps_an_injected_gradient(plugin):
    assert injected_under_lightning(plugin) == pytest.approx([-9, -12])


@on(2)
def test_lightning_keeps_an_injected_gradient_on_two_ranks():
    assert [injected_under_lightning(plugin) for plugin in ("stock", None)] == [pytest.approx([-9, -12])] * 2


def test_sample_weights_leave_an_injected_gradient_its_size():
    module = LitRouted()
    lightning.fit(module, [(9.0, 1), (0.0, 5), (1.0, 3)], accumulate_grad_batches=3)
    assert module.net.values() == pytest.approx([-12 / 9, -3])


@pytest.mark.parametrize("kind", [OptimWrapper, SurestepOptimWrapper])
def test_mmengine_keeps_an_injected_gradient(kind):
    model = Routed(1.0)
    wrapper = kind(torch.optim.SGD(model.parameters(), lr=1), 3)
    wrapper.initialize_count_status(model, 0, 5)
    for _ in range(5):
        with wrapper.optim_context(model):
            wrapper.update_params(model(3.0)["loss"])
    assert model.values() == pytest.approx([-6, -5])


class Stepping(Routed):
    def __init__(self, samples):
        super().__init__(1.0)
        self.samples = samples

    def train_step(self, _, optimizer, clock, wrapper=None):
        return (wrapper or self)(float(clock())) | {"num_samples": self.samples[clock()]}


def under_mmcv(model, folder):
    hook = {"type": "GradientCumulativeOptimizerHook", "cumulative_iters": 3}
    mmcv.run(mmcv.runner_for(model, folder, hook, iters=5, **mmcv.PLAIN))
    return model.values()


def test_mmcv_keeps_an_injected_gradient(tmp_path):
    assert under_mmcv(Stepping([1, 6, 3, 7, 1]), tmp_path) == pytest.approx([-12 / 10 - 25 / 8, -5])


@on(2)
def test_mmcv_keeps_an_injected_gradient_on_two_ranks_with_uneven_batches(tmp_path):
    model = Stepping(mine([1, 6, 3, 7, 1], [1, 2, 7, 1, 1]))
    assert under_mmcv(model, tmp_path) == pytest.approx([-28 / 20 - 32 / 10, -5])


# A plain backward pass


def test_transformers_refuses_a_plain_backward_before_the_first_micro_batch(tmp_path):
    class Penalised(Trainer):
        def compute_loss(self, model, inputs, **options):
            model.w.sum().backward()
            return super().compute_loss(model, inputs, **options)

    with launched(), pytest.raises(RuntimeError, match=r"^w: .* plain backward\(\)"):
        on_point(Rows(), gradients(1), tmp_path, kind=Penalised).train()


def test_lightning_refuses_a_plain_backward_that_it_does_not_clear_itself():
    def penalise(_, module, *__):
        module.point.w.sum().backward()

    for plugin in "stock", None:
        cleared = LambdaCallback(on_train_batch_start=penalise)
        assert lightning.value(lightning.fit(lightning.Slope(), [2, 2], plugin, callbacks=[cleared])) == -4
    with pytest.raises(RuntimeError, match=r"^point\.w: .* plain backward\(\)"):
        lightning.fit(lightning.Slope(), [2], callbacks=[LambdaCallback(on_before_backward=penalise)])


def test_mmcv_refuses_a_plain_backward(tmp_path):
    model = Stepping([1] * 5)
    model.router.sum().backward()
    with pytest.raises(RuntimeError, match=r"^router: .* plain backward\(\)"):
        under_mmcv(model, tmp_path)


# Reading .grad after the step


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.RAdam])
@pytest.mark.parametrize(("precision", "accumulate"), [(None, 2), ("fp16-weights", 1), ("bf16-weights", 2)])
def test_lightning_hooks_find_the_clipped_gradient_until_zero_grad(kind, precision, accumulate):
    def run(plugin):
        seen = []

        def read(_, module, *__):
            gradient = module.point.w.grad
            assert gradient is None or gradient.dtype == module.point.w.dtype
            seen.append(None if gradient is None else gradient.item())

        def read_after_a_step(trainer, module, *_):
            if not trainer.fit_loop._should_accumulate():
                read(trainer, module)

        reader = LambdaCallback(
            on_before_zero_grad=read, on_train_batch_end=read_after_a_step, on_train_end=read
        )
        options = {"accumulate_grad_batches": accumulate, "gradient_clip_val": 3, "callbacks": [reader]}
        lightning.fit(lightning.Slope(kind=kind), [1, 3, 8, 4], plugin, **options)
        return seen

    assert run(SurestepPrecision(precision, loss_scale=64)) == pytest.approx(run("stock"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("event", ["on_pre_optimizer_step", "on_optimizer_step"])
def test_transformers_callbacks_find_the_clipped_gradient(event, dtype, tmp_path):
    seen = []
    given = {"callbacks": [callback(**{event: lambda *_, model, **__: seen.append(model.w.grad.item())})]}
    options = {"gradient_accumulation_steps": 2, "max_grad_norm": 3, "given": given | {"loss_scale": 64}}
    with launched():
        trainer = trained(on_point(Rows(0, dtype), gradients(1, 3, 8, 4, INF, 1), tmp_path, **options))
    assert seen == pytest.approx([2, 3, INF])
    assert logged(trainer, "grad_norm")[:2] == [2, 6]
    assert trainer.model.w.item() == pytest.approx(-5)


def stepped(model, loss, kind=surestep.SGD, **options):
    """mmengine's wrapper between `step` and `zero_grad`."""
    wrapper = SurestepOptimWrapper(kind(model.parameters(), lr=1), loss_scale=4.0, **options)
    with wrapper.optim_context(model):
        wrapper.backward(loss())
    wrapper.step()
    return wrapper


@pytest.mark.parametrize(
    "read",
    [
        lambda p: p.grad.tolist(),
        lambda p: p.grad.data.numpy().tolist(),
        lambda p: torch.cat(tensors=[p.grad]).tolist(),
        lambda p: torch._foreach_abs([p.grad])[0].tolist(),
        lambda p: copy.deepcopy(p.grad).tolist(),
        lambda p: pickle.loads(pickle.dumps(p.grad)).tolist(),
        lambda p: torch.inference_mode()(lambda: p.grad + 0)().tolist(),
        lambda p: torch.compile(lambda: p.grad + 0, backend="eager")().tolist(),
    ],
)
def test_every_way_of_reading_finds_the_gradient_clipped_once(read):
    model = Point(w=[0, 0])
    stepped(model, partial(model, [1, 8]), clip_grad={"type": "value", "clip_value": 2})
    assert read(model.w) == read(model.w) == [1, 2]
    assert type(model.w.grad) is torch.Tensor


def test_a_sparse_gradient_is_found_too():
    for rows in [1], [1, 1]:
        model = nn.Embedding(2, 1, sparse=True)
        stepped(model, lambda: model(torch.tensor(rows)).mean(), torch.optim.Adagrad)  # noqa: B023
        assert model.weight.grad.to_dense().tolist() == [[0], [1]]


def test_a_gradient_that_is_kept_and_read_later_has_its_own_value():
    model, kept = Point(), []
    wrapper = SurestepOptimWrapper(surestep.SGD(model.parameters(), lr=1), 2, precision="bf16-true")
    for window in (1, 3), (5, 7):
        for gradient in window:
            with wrapper.optim_context(model):
                wrapper.backward(wrapper.scale_loss(model(gradient)))
        wrapper.step()
        kept.append(model.w.grad)
        wrapper.zero_grad()
    assert [each.item() for each in kept] == [2, 6]


@pytest.mark.parametrize("precision", [None, "bf16-weights"])
def test_a_gradient_that_nothing_reads_is_not_computed(precision, monkeypatch):
    passes = []
    monkeypatch.setattr(leftovers, "scaled", lambda each, *_: passes.append(each) or each)
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.01}
    lightning.fit(lightning.Net(), lightning.data(6), precision, **options)
    assert len(passes) <= len(
        list(lightning.Net().parameters())
    )  # the Trainer's teardown moves the last ones


@pytest.mark.parametrize("precision", [None, "bf16-weights"])
@on(2)
def test_two_ranks_read_the_averaged_gradient_from_ddps_buckets(precision):
    def read(trainer, module, *_):
        if trainer.global_step > 1:  # the first stays unread, and must not come back as a later one
            seen.append(module.point.w.grad.item())

    seen, reader = [], LambdaCallback(on_train_batch_end=read)
    options = {"gradient_clip_val": 3, "callbacks": [reader], "ddp": {"gradient_as_bucket_view": True}}
    found = lightning.fit(lightning.Slope(), mine([8, 1, 9], [4, 3, 7]), precision, **options)
    assert (seen, lightning.value(found)) == (pytest.approx([2, 3]), pytest.approx(-8))
