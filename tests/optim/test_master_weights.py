"""`MasterWeights` around foreign optimizers, against the same optimizers on fp32 parameters."""

import copy
import pickle
import warnings
from functools import partial

import pytest
import torch
from torch import nn

import surestep
from surestep import MasterWeights
from tests.support.tensors import (
    HALF,
    assert_same,
    assert_trained_alike,
    full_values,
    give_gradients,
    listed,
    parameter,
    short,
    snapshot,
    train,
    twins,
    twins_of,
)

FOREIGN = {
    "AdamW": partial(torch.optim.AdamW, lr=0.1),
    "fused AdamW": partial(torch.optim.AdamW, lr=0.1, fused=True),
    "foreach SGD": partial(torch.optim.SGD, lr=0.1, momentum=0.9, foreach=True),
    "Adagrad": partial(torch.optim.Adagrad, lr=0.1, initial_accumulator_value=0.5),  # makes its state at once
    "Adafactor": partial(torch.optim.Adafactor, lr=0.1),  # its state has other shapes
    "Muon": partial(torch.optim.Muon, lr=0.1),
}
MATRICES = [(4, 5), (3, 2)]

every_foreign = pytest.mark.parametrize("name", FOREIGN)
every_half = pytest.mark.parametrize("dtype", HALF, ids=short)


def trained(name="AdamW", dtype=torch.bfloat16):
    """Over a half and an fp32 parameter."""
    params = [nn.Parameter(torch.randn(4, 5, dtype=dtype)), nn.Parameter(torch.randn(3, 2))]
    ours, theirs = MasterWeights(FOREIGN[name](params)), FOREIGN[name](twins_of(params))
    train(ours, theirs, steps=2)
    return ours, theirs


def sgd(*params, **options):
    return MasterWeights(torch.optim.SGD(params, lr=1, **options))


@pytest.mark.independent_parameters
@every_foreign
@every_half
def test_masters_and_state_are_those_of_training_in_fp32(backend, name, dtype):
    ours, theirs = trained(name, dtype)
    assert_same(full_values(ours), full_values(theirs))
    assert_same([ours.state[p] for p in listed(ours)], [theirs.state[p] for p in listed(theirs)])
    assert listed(ours)[0].dtype == dtype


@every_foreign
def test_a_guarded_step_unscales_and_clips_in_fp32(backend, name):
    ours, theirs = trained(name, torch.float16)
    give_gradients(listed(ours), listed(theirs), scale=1024)
    norm = float(nn.utils.get_total_norm([param.grad.double() for param in listed(theirs)]))
    for param in listed(theirs):
        param.grad *= 1 / (norm + 1e-6)
    outcome = surestep.guarded_step(ours, clip_norm=1, loss_scale=1024)
    theirs.step()
    assert outcome.grad_norm == pytest.approx(norm)
    assert_trained_alike(ours, theirs)


def test_a_true_gradient_below_the_range_of_fp16_reaches_the_master(backend):
    optimizer = sgd(parameter(0.0, torch.float16, grad=2.0**-14))
    surestep.guarded_step(optimizer, loss_scale=2.0**16)
    assert full_values(optimizer)[0].item() == -(2.0**-30)


def test_a_skip_moves_nothing(backend):
    ours, _ = trained()
    before = snapshot(ours)
    listed(ours)[0].grad[0, 0] = torch.inf
    assert surestep.guarded_step(ours).culprits == ["group 0, parameter 0"]
    assert_same(snapshot(ours), before)


def test_the_groups_are_the_inner_optimizers_and_list_the_models_parameters(backend):
    param, seen = parameter(1.0, torch.bfloat16, grad=1.0), []
    inner = torch.optim.SGD([param], lr=1, momentum=0.5)
    inner.register_step_pre_hook(lambda *_: seen.append(listed(inner)[0].dtype))
    optimizer = MasterWeights(inner)
    optimizer.step()
    assert isinstance(optimizer, torch.optim.Optimizer)
    assert optimizer.param_groups is inner.param_groups
    assert listed(inner)[0] is param and next(iter(inner.state)) is param
    assert seen == [torch.float32]
    optimizer.zero_grad()
    assert param.grad is None


def test_an_inner_step_that_raises_leaves_the_models_parameters_in_the_groups(backend):
    param = parameter(1.0, torch.bfloat16, grad=1.0)
    optimizer = sgd(param)
    with optimizer.optimizer.register_step_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        optimizer.step()
    assert listed(optimizer)[0] is param
    optimizer.step()
    assert param.item() == 0


def test_frozen_and_fp32_parameters_take_no_master_even_after_a_load(backend):
    frozen = parameter([0.0] * 1000, torch.bfloat16).requires_grad_(False)
    params = [frozen, parameter([0.0] * 10, torch.bfloat16, grad=[1.0] * 10), parameter(grad=1.0)]
    optimizer = MasterWeights(torch.optim.Adagrad(params))
    optimizer.step()
    for _ in range(2):
        state = optimizer.state_dict()
        assert sum(entry["master"].nbytes for entry in state["state"].values() if "master" in entry) == 40
        optimizer.load_state_dict(state)


def test_a_parameter_without_a_gradient_this_time_is_left_alone(backend):
    param = parameter(1.0, torch.bfloat16, grad=0.5)
    optimizer = sgd(param, momentum=0.9)
    optimizer.step()
    optimizer.zero_grad()
    optimizer.step()
    assert param.item() == 0.5


@every_half
def test_an_edited_element_is_trained_from_its_new_value_and_the_rest_keep_their_masters(backend, dtype):
    param = parameter([1.0, 1.0], dtype, grad=[2.0**-13] * 2)
    optimizer = sgd(param)
    optimizer.step()
    param.data[0] = 5
    optimizer.step()
    assert full_values(optimizer)[0].tolist() == [5 - 2.0**-13, 1 - 2.0**-12]


def test_parameters_keep_their_storage_and_an_old_graph_is_refused(backend):
    w, x = parameter([2.0], torch.bfloat16, grad=[1.0]), parameter([3.0], torch.bfloat16)
    address, output = w.data_ptr(), (w * x).sum()
    sgd(w).step()
    assert (w.item(), w.data_ptr()) == (1, address)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.backward()


def test_a_closure_runs_on_the_models_parameters(backend):
    param = parameter(3.0, torch.bfloat16)

    def closure():
        (loss := param * 2).backward()
        return loss

    assert sgd(param).step(closure).item() == 6
    assert param.item() == 1


def test_a_group_added_later_gets_masters(backend):
    optimizer, late = sgd(parameter()), parameter(1.0, torch.bfloat16, grad=2.0**-12)
    optimizer.add_param_group({"params": [late], "lr": 0.5})
    optimizer.step()
    assert full_values(optimizer)[1].item() == 1 - 2.0**-13


def test_a_sparse_half_gradient_is_unscaled_into_its_rows(backend):
    table = parameter([[0.0]] * 3, torch.float16)
    (nn.functional.embedding(torch.tensor([1, 1]), table, sparse=True).sum() * 40000).backward()
    assert surestep.guarded_step(sgd(table), loss_scale=80000).applied
    assert table.flatten().tolist() == [0, -1, 0]


@pytest.mark.parametrize("scheduled", ["wrapper", "inner"])
def test_a_scheduler_works_on_the_wrapper_or_the_inner_optimizer(backend, scheduled):
    param = parameter(0.0, torch.bfloat16, grad=1.0)
    optimizer = sgd(param)
    target = optimizer if scheduled == "wrapper" else optimizer.optimizer
    scheduler = torch.optim.lr_scheduler.ExponentialLR(target, 0.5)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(3):
            optimizer.step()
            scheduler.step()
    assert param.item() == -1.75


def test_a_rate_set_through_the_wrapper_after_a_load_reaches_the_inner_optimizer(backend):
    param = parameter(0.0, torch.bfloat16, grad=1.0)
    optimizer = sgd(param)
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.param_groups[0]["lr"] = 0.5
    optimizer.step()
    assert param.item() == -0.5


@every_foreign
def test_a_loaded_state_goes_on_bit_for_bit_and_is_not_aliased(backend, name):
    first, _ = trained(name)
    params = [nn.Parameter(torch.zeros_like(param)) for param in listed(first)]
    second = MasterWeights(FOREIGN[name](params))
    given = copy.deepcopy(first.state_dict())
    before = copy.deepcopy(given)
    second.load_state_dict(given)
    for param, source in zip(params, listed(first), strict=True):
        param.data.copy_(source)
    train(first, second, steps=1)
    assert_same(snapshot(second), snapshot(first))
    assert_same(given, before)


def test_the_state_passes_between_a_wrapped_adamw_and_ours(backend):
    wrapped, theirs = trained()
    ours = surestep.AdamW(listed(wrapped))
    ours.load_state_dict(wrapped.state_dict())
    train(ours, theirs, steps=1)
    wrapped.load_state_dict(ours.state_dict())
    train(wrapped, theirs, steps=1)
    assert_trained_alike(wrapped, theirs)


@pytest.mark.parametrize(
    ("saved", "loading"), [("AdamW", "foreach SGD"), ("foreach SGD", "AdamW"), ("Adagrad", "Muon")]
)
def test_the_state_of_another_kind_of_optimizer_is_refused_and_changes_nothing(backend, saved, loading):
    ours, theirs = trained(loading)
    before = snapshot(ours)
    with pytest.raises(ValueError, match="not the state of"):
        ours.load_state_dict(trained(saved)[0].state_dict())
    assert_same(snapshot(ours), before)
    train(ours, theirs, steps=1)
    assert_trained_alike(ours, theirs)


def test_a_state_from_before_an_option_existed_still_loads(backend):
    ours, theirs = trained()
    state = ours.state_dict()
    del state["param_groups"][0]["maximize"]
    state["param_groups"][0]["initial_lr"] = 0.1
    ours.load_state_dict(state)
    train(ours, theirs, steps=1)
    assert_trained_alike(ours, theirs)


def test_the_state_of_another_model_is_refused_and_changes_nothing(backend):
    ours = MasterWeights(torch.optim.AdamW(twins(torch.bfloat16, MATRICES[::-1])[0]))
    before = snapshot(ours)
    with pytest.raises(ValueError, match="parameter 0 has shape"):
        ours.load_state_dict(trained()[0].state_dict())
    assert_same(snapshot(ours), before)


def test_state_dict_hooks_on_the_wrapper_run():
    optimizer, seen = sgd(parameter()), []
    optimizer.register_state_dict_pre_hook(lambda _: seen.append("saving"))
    optimizer.register_state_dict_post_hook(lambda _, packed: {**packed, "tag": "saved"})
    optimizer.register_load_state_dict_pre_hook(lambda _, packed: seen.append(packed.pop("tag")))
    optimizer.register_load_state_dict_post_hook(lambda _: seen.append("loaded"))
    optimizer.load_state_dict(state := optimizer.state_dict())
    assert seen == ["saving", "saved", "loaded"] and "tag" in state


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_masters_of_its_own(backend, duplicate):
    first, theirs = trained()
    second, before = duplicate(first), snapshot(first)
    train(second, theirs, steps=1)
    assert_trained_alike(second, theirs)
    assert_same(snapshot(first), before)


@pytest.mark.parametrize("duplicate", [lambda x: x, copy.deepcopy], ids=["itself", "a copy"])
def test_an_optimizer_wrapped_again_goes_on_from_the_same_masters(backend, duplicate):
    first, theirs = trained()
    second = MasterWeights(duplicate(first).optimizer)
    train(second, theirs, steps=1)
    assert_trained_alike(second, theirs)


class Shifting(torch.optim.SGD):
    """Writes the weights in `eval` and `train`, as schedule-free optimizers do."""

    @torch.no_grad()
    def eval(self):
        listed(self)[0].add_(1)

    @torch.no_grad()
    def train(self):
        listed(self)[0].sub_(1)


def test_eval_and_train_of_a_schedule_free_optimizer_lose_no_precision(backend):
    param = parameter(1.0, torch.bfloat16, grad=2.0**-12)
    optimizer = MasterWeights(Shifting([param], lr=1))
    optimizer.step()
    optimizer.eval()
    assert param.item() == 2
    optimizer.train()
    assert full_values(optimizer)[0].item() == 1 - 2.0**-12
    assert not hasattr(sgd(param), "eval")


class Wrapper(torch.optim.Optimizer):
    """Like Lookahead, it shares its groups with an inner optimizer, but not its state."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner = inner

    def step(self):
        self.inner.step()

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)
        self.param_groups = self.inner.param_groups


def test_an_optimizer_inside_a_wrapper_keeps_its_state_through_loads(backend):
    param = parameter(0.0, torch.float16, grad=1.0)
    optimizer = MasterWeights(Wrapper(torch.optim.SGD([param], lr=1, momentum=1)))
    for _ in range(3):
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
    assert param.item() == -(1 + 2 + 3)


@pytest.mark.parametrize(
    ("inner", "message"),
    [
        (lambda p: surestep.AdamW([p]), "keeps its own masters"),
        (sgd, "keeps its own masters"),
        (lambda p: torch.optim.LBFGS([p]), "closure"),
        (lambda p: nn.Linear(1, 1), "Linear"),
        (lambda p: torch.optim.SGD([p, p]), "twice"),
    ],
)
@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_what_cannot_be_wrapped_is_refused(inner, message):
    with pytest.raises(ValueError, match=message):
        MasterWeights(inner(parameter(0.0, torch.bfloat16)))
