"""Foreign optimizers that are not plain: their own methods, their own lookups, and state of any shape."""

import copy
import gc
import pickle
import weakref

import pytest
import torch

import surestep
from surestep.host_api import EmbeddedStepper
from tests.support import ranks
from tests.support.foreign import Tables, in_train_mode, make
from tests.support.steppers import Point, assert_identical, value

BF16 = torch.bfloat16
TINY = 2.0**-12  # lost when it is added to 1 in bf16


class Keyed(torch.optim.Optimizer):
    """It keeps the parameters, and a rate for each, outside its groups."""

    def __init__(self, params, rate=1.0):
        self.params = list(params)
        super().__init__(self.params, {})
        self.rates = {id(param): rate for param in self.params}

    @torch.no_grad()
    def step(self):
        for param in self.params:
            param.sub_(param.grad, alpha=self.rates[id(param)])

    @torch.no_grad()
    def double(self):
        for param in self.params:
            param.mul_(2)

    def total(self):
        return sum(param.sum().item() for param in self.params)


def keyed(**options):
    model = Point(w=1)
    optimizer = Keyed(model.parameters())
    return model, optimizer, surestep.Stepper(model, optimizer, precision="bf16-true", **options)


def test_an_optimizer_that_finds_its_parameters_by_identity_trains_their_masters():
    model, _, stepper = keyed()
    with torch.autocast("cpu"):
        stepper.step(model(TINY))
    assert (value(stepper), model.w.dtype, model.w.item()) == (1 - TINY, BF16, 1)


@ranks.on(2)
def test_ddp_goes_on_averaging_after_the_masters_have_stood_in():
    model = Point(w=1)
    optimizer = surestep.cast(model, Keyed(model.parameters()), "bf16-true")
    stepper = surestep.Stepper(wrapped := ranks.wrap(model), optimizer)
    for _ in range(3):
        before = ranks.collectives()
        with stepper.forward():
            loss = wrapped(w=ranks.mine(TINY, 3 * TINY))
        stepper.backward(loss)
        assert ranks.collectives() > before
        stepper.flush()
    assert ranks.value(stepper) == 1 - 6 * TINY


def test_methods_of_the_users_own_object_work_on_the_masters():
    model, optimizer, stepper = keyed()
    stepper.step(model(TINY))
    with torch.inference_mode():
        optimizer.double()
    assert (value(stepper), model.w.item()) == (2 - 2 * TINY, 2)
    loss = model.w.float().square().sum() + (model.w * model.w).sum()
    assert optimizer.total() == stepper.optimizers[0].total() == 2 - 2 * TINY
    assert stepper.step(loss).applied  # a method that only reads spoils no graph


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "methods"),
    [
        ("schedulefree AdamWScheduleFree", ["eval", "train"]),
        ("pytorch-optimizer ScheduleFreeWrapper", ["eval", "train"]),
        ("pytorch-optimizer Lookahead", ["backup_and_load_cache", "clear_and_load_backup"]),
        ("timm AdaBelief", ["reset"]),
    ],
)
def test_real_methods_give_what_they_give_in_fp32(case, methods):
    runs = []
    for precision in "fp32", "bf16-true":
        model, seen = Tables(), []
        stepper = surestep.Stepper(model, optimizer := make(case, model), precision=precision)
        in_train_mode(optimizer)
        for batch in range(1, 7):
            stepper.step(model(batch)["loss"])
            for method in methods if batch == 3 else ():
                getattr(optimizer, method)()
                seen.append(stepper.fp32_weights())
        runs.append([*seen, stepper.fp32_weights()])
    assert_identical(*runs)


def test_the_own_objects_state_dict_has_the_masters_and_still_loads_into_a_stock_optimizer():
    def build():
        model = Point(w=1)
        optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.9)
        return model, optimizer, surestep.Stepper(model, optimizer, precision="bf16-true")

    model, optimizer, stepper = build()
    for _ in range(2):
        stepper.step(model(TINY))
    other, loading, resumed = build()
    loading.load_state_dict(optimizer.state_dict())
    stock = torch.optim.SGD(Point().parameters())
    stock.load_state_dict(optimizer.state_dict())
    assert [list(entry) for entry in stock.state.values()] == [["momentum_buffer"]]
    stepper.step(model(TINY)), resumed.step(other(TINY))
    assert value(resumed) == value(stepper) == pytest.approx(1 - 5.61 * TINY, abs=1e-7)


class Everything(Keyed):
    def __getstate__(self):
        return vars(self)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_an_optimizer_that_pickles_all_its_attributes_has_its_own_methods(duplicate):
    model = Point(w=1 + TINY)
    first = surestep.cast(model, Everything(model.parameters()), "bf16-true")
    second = duplicate(first)
    second.optimizer.double()
    assert (first.total(), second.total()) == (1 + TINY, 2 + 2 * TINY)


def test_masters_keep_no_optimizer_alive():
    model = Point()
    gc.disable()
    try:
        alive = weakref.ref(surestep.cast(model, Keyed(model.parameters()), "bf16-true").optimizer)
        assert alive() is None
    finally:
        gc.enable()


class Shaped(torch.optim.SGD):
    """Its state dict is whatever `pack` makes of torch's."""

    def __init__(self, params, pack, unpack):
        super().__init__(params, lr=1, momentum=0.5)
        self.pack, self.unpack = pack, unpack

    def state_dict(self):
        return self.pack(super().state_dict())

    def load_state_dict(self, packed):
        super().load_state_dict(self.unpack(packed, super().state_dict()))


SHAPES = {
    "nested": (lambda own: {"base": own}, lambda packed, _: packed["base"]),
    "a list": (lambda own: [own], lambda packed, _: packed[0]),
    "no groups": (lambda own: {"moments": own["state"]}, lambda p, own: own | {"state": p["moments"]}),
}


def shaped(shape, precision, order=list):
    model = Point(a=1, b=2)
    optimizer = Shaped(order(list(model.parameters())), *SHAPES[shape])
    return model, surestep.Stepper(model, optimizer, precision=precision)


@pytest.mark.parametrize("precision", ["fp32", "bf16-true"])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_state_dict_of_any_shape_resumes_but_not_in_another_order(shape, precision, tmp_path):
    (model, stepper), (other, resumed) = shaped(shape, precision), shaped(shape, precision)
    stepper.step(model(a=TINY, b=1))
    stepper.optimizers[0].param_groups[0]["lr"] = 2
    surestep.save(tmp_path / "run.pt", stepper)
    surestep.load(tmp_path / "run.pt", resumed)
    resumed.step(other(a=TINY, b=1))
    assert (value(resumed, "a"), value(resumed, "b")) == (1 - 4 * TINY, -2)
    with pytest.raises(surestep.CheckpointError, match=r"Shaped knows its parameters by position"):
        surestep.load(tmp_path / "run.pt", shaped(shape, precision, lambda params: params[::-1])[1])


@pytest.mark.parametrize("precision", ["fp32", "bf16-true"])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_state_dict_of_any_shape_carries_the_stepper_for_a_trainer(shape, precision):
    (model, stepper), (other, resumed) = shaped(shape, precision), shaped(shape, precision)
    for each in stepper, resumed:
        EmbeddedStepper(each, each.optimizers[0])
    stepper.step(model(a=TINY, b=1))
    other.load_state_dict(model.state_dict())
    resumed.optimizers[0].load_state_dict(copy.deepcopy(stepper.optimizers[0].state_dict()))
    resumed.step(other(a=TINY, b=1))
    assert (value(resumed, "a"), resumed.updates) == (1 - 2.5 * TINY, 2)
    assert all("surestep" not in each.optimizers[0].param_groups[0] for each in (stepper, resumed))


def test_an_optimizers_own_entry_called_master_is_left_alone(tmp_path):
    def build():
        model = Point(w=1 + TINY)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        return model, optimizer, surestep.Stepper(model, optimizer, precision="bf16-true")

    model, optimizer, stepper = build()
    optimizer.state[model.w]["master"] = torch.tensor([7.0])
    surestep.save(tmp_path / "run.pt", stepper)
    model, optimizer, stepper = build()
    surestep.load(tmp_path / "run.pt", stepper)
    assert (optimizer.state[model.w]["master"].item(), value(stepper)) == (7, 1 + TINY)


# Without masters


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("limit", [None, 0.3])
@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_without_masters_the_true_gradient_is_rounded_once(backend, dtype, limit, accumulate):
    model, seen = Point(w=[0.0] * 64).to(dtype), []
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)
    optimizer.register_step_pre_hook(lambda *_: seen.append(model.w.grad.clone()))
    options = {"accumulate": accumulate, "clip_value": limit, "loss_scale": 64}
    stepper = surestep.Stepper(model, optimizer, clip_norm=1, foreign_masters=False, **options)
    gradients = torch.randn(accumulate, 64).to(BF16).double()
    for gradient in gradients:
        stepper.step(model(gradient.tolist()))
    true = gradients.mean(0).clamp(-(limit or 9), limit or 9)
    assert_identical(seen, [(true / (true.norm() + 1e-6)).to(dtype)])
    assert stepper.optimizers == [optimizer] and optimizer.state[model.w]["momentum_buffer"].dtype == dtype
    assert stepper.state_dict()["masters"] == {}


def test_without_masters_a_gradient_beyond_fp16_is_cut_and_not_made_infinite(caplog):
    model = Point().half()
    optimizer = torch.optim.SGD(model.parameters(), lr=2**-5)
    stepper = surestep.Stepper(model, optimizer, loss_scale=2**-4, foreign_masters=False)
    stepper.step(model(1e5))
    assert model.w.item() == -65504 / 32


@pytest.mark.parametrize("earlier", ["fp32", "bf16-true"])
def test_without_masters_earlier_state_follows_the_parameters(earlier):
    model = Point()
    optimizer = torch.optim.Adam(model.parameters(), lr=1)
    surestep.Stepper(model, optimizer, precision=earlier).step(model(1))
    assert surestep.cast(model, optimizer, "bf16-true", foreign_masters=False) is optimizer
    surestep.Stepper(model, optimizer, foreign_masters=False).step(model(1))
    assert optimizer.state[model.w]["exp_avg"].dtype == BF16 and model.w.item() == pytest.approx(-2, abs=0.03)
    assert optimizer.state_dict().keys() == {"state", "param_groups"}


@ranks.on(2)
def test_without_masters_zero_takes_a_foreign_optimizer_over_half_parameters():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = ranks.wrap(Point(a=0, b=0).to(BF16))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=1)
    stepper = surestep.Stepper(model, optimizer, accumulate=2, loss_scale=8, foreign_masters=False)
    for _ in range(2):
        ranks.step(stepper, model, a=ranks.mine(1, 3), b=1)
    assert (ranks.value(stepper, "a"), ranks.value(stepper, "b")) == (-2, -1)


def test_foreign_masters_is_a_key_of_a_config_and_takes_only_a_bool():
    config = {"optimizer": {"type": "Adagrad"}, "precision": "bf16-true", "foreign_masters": False}
    assert type(surestep.build(Point(), config).optimizers[0]) is torch.optim.Adagrad
    with pytest.raises(ValueError, match="foreign_masters='no'"):
        keyed(foreign_masters="no")


@pytest.mark.slow
@pytest.mark.parametrize("masters", [True, False])
def test_bitsandbytes_finds_its_overrides_and_without_masters_equals_its_stock_loop(masters, tmp_path):
    import bitsandbytes as bnb

    manager = bnb.optim.GlobalOptimManager.get_instance()

    def build():
        manager.initialize()
        model = Tables().to(BF16)
        manager.register_module_override(model, "tall", {"optim_bits": 32})
        return model, make("bitsandbytes Adam8bit", model)

    try:
        stock, optimizer = build()
        for batch in 1, 2:
            optimizer.zero_grad()
            stock(batch)["loss"].backward()
            optimizer.step()
        for batch in 1, 2:
            model, optimizer = build()
            stepper = surestep.Stepper(model, optimizer, foreign_masters=masters)
            if batch == 2:
                surestep.load(tmp_path / "run.pt", stepper)
            stepper.step(model(batch)["loss"])
            surestep.save(tmp_path / "run.pt", stepper)
    finally:
        manager.initialize()
    assert [optimizer.state[p]["state1"].dtype for p in model.parameters()] == [torch.float32, torch.uint8]
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0.02 if masters else 0)
