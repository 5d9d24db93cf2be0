"""State that is saved, copied, moved or edited, and tensors that no kernel covers."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

import surestep
from tests.support.optimizers import ADAM, ADAMW, SGD, every_optimizer
from tests.support.tensors import (
    DTYPES,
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

AMSGRAD = ADAMW.variant(amsgrad=True)

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=short)
every_half = pytest.mark.parametrize("dtype", HALF, ids=short)


def pair(kind, params):
    return kind.make(params, lr=0.1), kind.make_stock(twins_of(params), lr=0.1)


def trained(kind=AMSGRAD, dtype=torch.float32):
    ours, theirs = pair(kind, twins(dtype, [(4, 5), (3,)])[0])
    train(ours, theirs, steps=1)
    return ours, theirs


def assert_go_on_alike(ours, theirs):
    train(ours, theirs, steps=2)
    assert_trained_alike(ours, theirs)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def clones(optimizer):
    return [nn.Parameter(param.detach().clone()) for param in listed(optimizer)]


# State dicts


@every_optimizer
def test_a_state_dict_has_torchs_layout(backend, kind):
    ours, theirs = (each.state_dict() for each in trained(kind))
    torch.testing.assert_close(ours["state"], theirs["state"])
    assert ours["param_groups"][0].items() >= theirs["param_groups"][0].items()


@every_optimizer
def test_our_state_loads_into_torch(backend, kind):
    ours, _ = trained(kind)
    theirs = kind.stock(clones(ours))
    theirs.load_state_dict(through_a_file(ours.state_dict()))
    assert_go_on_alike(ours, theirs)


@every_optimizer
def test_torchs_state_loads_into_ours(backend, kind):
    _, theirs = trained(kind)
    ours = kind.ours(clones(theirs))
    ours.load_state_dict(theirs.state_dict())
    assert_go_on_alike(ours, theirs)


@every_optimizer
@every_dtype
def test_a_loaded_state_goes_on_bit_for_bit(backend, kind, dtype):
    first, _ = trained(kind, dtype)
    second = kind.ours(clones(first))
    second.load_state_dict(through_a_file(first.state_dict()))
    assert_same(snapshot(second), snapshot(first))
    train(first, second, steps=1)
    assert_same(snapshot(second), snapshot(first))


@pytest.mark.parametrize("order", ["optimizer first", "weights first"])
def test_masters_survive_a_resume_in_either_order(backend, order):
    old, new = (parameter(value, torch.float16, grad=2.0**-13) for value in (1.0, 7.0))
    first, second = surestep.SGD([old], lr=1), surestep.SGD([new], lr=1)
    first.step()
    first.step()
    loads = [lambda: second.load_state_dict(first.state_dict()), lambda: new.data.copy_(old)]
    for load in loads if order == "optimizer first" else reversed(loads):
        load()
    second.step()
    second.step()
    assert new.item() == 1 - 2.0**-11


def test_loading_keeps_the_state_of_a_half_parameter_in_fp32(backend):
    first, _ = trained(SGD, torch.float16)
    first.state[listed(first)[0]]["momentum_buffer"].fill_(1 + 2.0**-12)
    second = SGD.make(clones(first), lr=0.1)
    second.load_state_dict(first.state_dict())
    assert_same(second.state[listed(second)[0]]["momentum_buffer"], torch.full((4, 5), 1 + 2.0**-12))


def test_torchs_half_state_is_widened_as_it_loads(backend):
    old, new = parameter([0.0], torch.bfloat16, grad=[1.0]), parameter([0.0], torch.bfloat16, grad=[2.0**-12])
    theirs, ours = torch.optim.SGD([old], lr=1, momentum=0.5), surestep.SGD([new])
    theirs.step()
    ours.load_state_dict(theirs.state_dict())
    ours.step()
    assert ours.state[new]["momentum_buffer"].item() == 0.5 + 2.0**-12


@every_optimizer
def test_a_state_dict_is_neither_changed_nor_aliased_by_loading(backend, kind):
    ours, theirs = trained(kind, torch.bfloat16)
    given = copy.deepcopy(ours.state_dict())
    before = copy.deepcopy(given)
    ours.load_state_dict(given)
    assert_go_on_alike(ours, theirs)
    ours.param_groups[0]["lr"] = 5
    assert_same(given, before)


def test_loading_rolls_back_an_optimizer_that_has_gone_on(backend):
    ours, theirs = trained()
    saved = [copy.deepcopy(each.state_dict()) for each in (ours, theirs)]
    train(ours, theirs, steps=1)
    for each, state in zip((ours, theirs), saved, strict=True):
        each.load_state_dict(state)
    assert_go_on_alike(ours, theirs)


def test_each_tensor_of_a_state_dict_has_a_storage_of_its_own(backend):
    state = trained(dtype=torch.bfloat16)[0].state_dict()["state"]
    tensors = [tensor for entry in state.values() for tensor in entry.values()]
    assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in tensors)


def test_loading_keeps_the_group_keys_that_the_saved_state_lacks():
    ours = surestep.AdamW([{"params": [parameter()], "name": "decay"}])
    ours.load_state_dict(torch.optim.AdamW([parameter()], lr=0.5).state_dict())
    assert ours.param_groups[0].items() >= {"name": "decay", "master": "fp32", "lr": 0.5}.items()


def test_adams_state_does_not_turn_adamw_into_adam(backend):
    _, source = trained(ADAM)
    ours, theirs = pair(AMSGRAD, clones(source))
    for each in ours, theirs:
        each.load_state_dict(copy.deepcopy(source.state_dict()))
    assert_go_on_alike(ours, theirs)


def foreign_state(kind, shapes, **options):
    params, others = twins(shapes=shapes)
    optimizer = kind(params, lr=0.5, **options)
    give_gradients(params, others)
    optimizer.step()
    return optimizer.state_dict()


@pytest.mark.parametrize(
    ("kind", "state", "message"),
    [
        (SGD, lambda: foreign_state(torch.optim.Adam, [(4, 5), (3,)]), "not the state of SGD"),
        (ADAM, lambda: foreign_state(torch.optim.SGD, [(4, 5), (3,)]), "not the state of Adam"),
        (ADAM, lambda: foreign_state(torch.optim.Adamax, [(4, 5), (3,)]), "exp_avg_sq"),
        (ADAM, lambda: foreign_state(torch.optim.Adam, [(4, 5), (2,)]), "parameter 1 has shape"),
        (ADAM, lambda: foreign_state(torch.optim.Adam, [(4, 5)]), "parameters"),
        (ADAM, lambda: nn.Linear(1, 1).state_dict(), "not an optimizer's state"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(backend, kind, state, message):
    ours, theirs = trained(kind)
    before = snapshot(ours)
    with pytest.raises(ValueError, match=message):
        ours.load_state_dict(state())
    assert_same(snapshot(ours), before)
    assert_go_on_alike(ours, theirs)


def test_a_users_own_entries_in_the_state_are_kept(backend):
    ours, theirs = trained()
    extra = {"note": "mine", "seen": torch.arange(3), "slow": torch.ones(3, dtype=torch.bfloat16)}
    ours.state[listed(ours)[1]].update(copy.deepcopy(extra))
    assert_go_on_alike(ours, theirs)
    ours.load_state_dict(ours.state_dict())
    assert_same({key: ours.state[listed(ours)[1]][key] for key in extra}, extra)


# Copies and hooks


@every_optimizer
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_trains_its_own_tensors_and_not_the_originals(backend, kind, duplicate):
    first, _ = trained(kind, torch.bfloat16)
    second = duplicate(first)
    before = snapshot(first)
    give_gradients(listed(second), listed(first))
    second.step()
    assert_same(snapshot(first), before)
    first.step()
    assert_same(snapshot(first), snapshot(second))


@every_optimizer
@pytest.mark.parametrize("step", [lambda optimizer: optimizer.step(), surestep.guarded_step])
def test_step_hooks_run_once_around_the_update(backend, kind, step):
    param, seen = parameter(grad=1.0), []
    optimizer = kind.ours([param], lr=1)
    optimizer.register_step_pre_hook(lambda *_: seen.append(param.item()))
    optimizer.register_step_post_hook(lambda *_: seen.append(param.item()))
    step(optimizer)
    assert seen == pytest.approx([0, -10 if kind.ours is surestep.RMSprop else -1])


def test_state_dict_hooks_see_and_may_replace_the_whole_state(backend):
    ours, _ = trained(SGD)
    param, seen = listed(ours)[0], []

    def doubled(_, packed):
        packed["state"] = {
            at: {"momentum_buffer": s["momentum_buffer"] * 2} for at, s in packed["state"].items()
        }
        return packed

    ours.register_state_dict_pre_hook(lambda _: seen.append("saving"))
    ours.register_state_dict_post_hook(doubled)
    ours.register_load_state_dict_pre_hook(doubled)
    ours.register_load_state_dict_post_hook(lambda o: seen.append(o.state[param]["momentum_buffer"]))
    expected = ours.state[param]["momentum_buffer"] * 4
    ours.load_state_dict(ours.state_dict())
    assert_same(seen, ["saving", expected])


# Tensors that are edited, moved or replaced


@every_dtype
def test_weights_loaded_before_the_first_step_are_the_ones_trained(backend, dtype):
    param = parameter(0.0, dtype, grad=1.0)
    optimizer = surestep.SGD([param], lr=1)
    param.data.fill_(5)
    optimizer.step()
    assert param.item() == 4


@every_half
def test_an_edited_element_is_trained_from_its_new_value_and_the_rest_keep_their_masters(backend, dtype):
    param = parameter([1.0, 1.0, 1.0], dtype, grad=[2.0**-13] * 3)
    optimizer = surestep.SGD([param], lr=1)
    optimizer.step()
    param.data[0], param.data[1] = 5, 0  # through `.data`, which leaves no trace in the version
    optimizer.step()
    assert full_values(optimizer)[0].tolist() == [5 - 2.0**-13, -(2.0**-13), 1 - 2.0**-12]


@every_dtype
def test_a_parameter_given_new_memory_is_followed_and_the_old_is_left_alone(backend, dtype):
    ours, theirs = trained(dtype=dtype)
    param = listed(ours)[0]
    old, before = param.data, param.data.clone()
    param.data = old.clone()
    assert_go_on_alike(ours, theirs)
    assert_same(old, before)


def test_tensors_moved_to_shared_memory_are_followed(backend):
    ours, theirs = trained(dtype=torch.bfloat16)
    for param in listed(ours):
        for tensor in param, *ours.state[param].values():
            tensor.share_memory_()
    assert_go_on_alike(ours, theirs)


@pytest.mark.parametrize("key", ["exp_avg", "master", "step"])
@pytest.mark.parametrize("how", ["entry", "data"])
def test_a_replaced_state_tensor_is_followed_and_the_old_is_left_alone(backend, key, how):
    ours, theirs = trained(dtype=torch.bfloat16)
    state = ours.state[listed(ours)[0]]
    old, before = state[key].data, state[key].clone()
    if how == "entry":
        state[key] = old.clone()
    else:
        state[key].data = old.clone()
    assert_go_on_alike(ours, theirs)
    assert_same(old, before)


@pytest.mark.parametrize(
    "replace",
    [torch.Tensor.double, torch.Tensor.cpu, lambda t: t.t().contiguous().t()],
    ids=["f64", "cpu", "T"],
)
def test_state_put_back_in_another_dtype_device_or_order_keeps_its_values(backend, replace):
    ours, theirs = trained()
    state = ours.state[listed(ours)[0]]
    state.update({key: replace(value) for key, value in state.items()})
    assert_go_on_alike(ours, theirs)


@every_optimizer
def test_deleting_a_parameters_state_starts_it_afresh(backend, kind):
    ours, theirs = trained(kind)
    for each in ours, theirs:
        del each.state[listed(each)[0]]
    assert_go_on_alike(ours, theirs)


@every_optimizer
def test_state_taken_over_from_torch_entry_by_entry_goes_on_as_torchs(backend, kind):
    _, theirs = trained(kind)
    ours = kind.make(clones(theirs), lr=0.1)
    for param, other in zip(listed(ours), listed(theirs), strict=True):
        ours.state[param] = copy.deepcopy(theirs.state[other])
    torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])
    assert_go_on_alike(ours, theirs)


def test_a_change_of_memory_format_between_steps_keeps_each_elements_state(backend):
    model = nn.Conv2d(3, 4, 2).bfloat16()
    ours, theirs = pair(AMSGRAD, list(model.parameters()))
    train(ours, theirs, steps=1)
    model.to(memory_format=torch.channels_last)
    assert_go_on_alike(ours, theirs)
    assert model.weight.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("before", "after"),
    [(torch.float32, torch.bfloat16), (torch.float16, torch.float32), (torch.float32, torch.float64)],
    ids=short,
)
def test_a_model_cast_between_steps_goes_on_from_its_cast_weights(backend, before, after):
    model = nn.Linear(3, 2, dtype=before)
    ours, theirs = pair(AMSGRAD, list(model.parameters()))
    train(ours, theirs, steps=1)
    ours.zero_grad()
    model.to(after)
    for param, other in zip(listed(ours), listed(theirs), strict=True):
        other.data.copy_(ours.state[param].get("master", param) if after in HALF else param)
    train(ours, theirs, steps=1)
    torch.testing.assert_close([value.float() for value in full_values(ours)], full_values(theirs))


def test_a_parameter_replaced_in_its_group_is_the_one_trained(backend):
    old, new = parameter(grad=1.0), parameter(grad=1.0)
    optimizer = surestep.SGD([old], lr=1)
    optimizer.step()
    optimizer.param_groups[0]["params"][0] = new
    optimizer.step()
    assert (old.item(), new.item()) == (-1, -1)


def test_a_resized_parameter_is_refused_by_name_before_anything_moves(backend):
    ours, _ = trained()
    param = listed(ours)[1]
    param.data = torch.zeros(50)
    param.grad = torch.ones(50)
    before = snapshot(ours)
    with pytest.raises(RuntimeError, match="parameter 1 has shape"):
        ours.step()
    assert_same(snapshot(ours), before)


@pytest.mark.parametrize("option", ["master", "moments"])
def test_a_bad_storage_option_written_into_a_group_is_refused_at_the_next_step(backend, option):
    ours, _ = trained()
    ours.param_groups[0][option] = "fp8"
    with pytest.raises(ValueError, match=option):
        ours.step()


# Tensors that no kernel covers


class Marked(torch.Tensor):
    pass


UNUSUAL = {
    "float64": lambda: torch.randn(4, 5, dtype=torch.float64),
    "complex64": lambda: torch.randn(4, 5, dtype=torch.complex64),
    "transposed": lambda: torch.randn(4, 5).t(),
    "with gaps": lambda: torch.randn(4, 10)[:, ::2],
    "bf16 with gaps": lambda: torch.randn(4, 10, dtype=torch.bfloat16)[:, 1:4],
    "subclass": lambda: torch.randn(4, 5).as_subclass(Marked),
}


@pytest.mark.independent_parameters
@every_optimizer
@pytest.mark.parametrize("oddity", UNUSUAL)
def test_an_unusual_parameter_beside_a_plain_one_is_updated_as_torch_does(backend, kind, oddity):
    params = [nn.Parameter(UNUSUAL[oddity]()), nn.Parameter(torch.randn(3))]
    strides = params[0].stride()
    assert_go_on_alike(*pair(kind, params))
    assert params[0].stride() == strides


def test_the_gaps_of_a_strided_parameter_are_not_written(backend):
    whole = torch.zeros(6)
    param = nn.Parameter(whole[::2])
    param.grad = torch.ones(3)
    surestep.SGD([param], lr=1).step()
    assert whole.tolist() == [-1, 0, -1, 0, -1, 0]


@pytest.mark.parametrize(
    "gradient",
    [
        lambda: torch.randn(5, 4).t(),
        lambda: torch.randn(5).expand(4, 5),
        lambda: torch.randn(4, 10)[:, ::2],
        lambda: torch.randn(21)[1:].view(4, 5),
    ],
    ids=["transposed", "expanded", "with gaps", "misaligned"],
)
def test_a_gradient_may_change_its_strides_between_steps(backend, gradient):
    ours, theirs = trained()
    listed(ours)[0].grad = listed(theirs)[0].grad = gradient()
    ours.step()
    theirs.step()
    assert_go_on_alike(ours, theirs)


def test_parameters_that_share_memory_each_get_their_update(backend):
    whole = torch.zeros(6)
    params = [nn.Parameter(whole[:4]), nn.Parameter(whole[2:])]
    for param in params:
        param.grad = torch.ones(4)
    surestep.SGD(params, lr=1).step()
    assert whole.tolist() == [-1, -1, -2, -2, -1, -1]


@pytest.mark.parametrize("options", [{}, {"momentum": 0.9, "dampening": 0.3}, {"maximize": True}], ids=str)
def test_sgd_takes_sparse_gradients_as_torch_does(backend, options):
    (param,), (other,) = twins(shapes=[(4, 3)])
    ours, theirs = surestep.SGD([param], lr=0.1, **options), torch.optim.SGD([other], lr=0.1, **options)
    for rows in [1, 1, 2], [0], [3, 1]:
        for optimizer, table in (ours, param), (theirs, other):
            optimizer.zero_grad()
            nn.functional.embedding(torch.tensor(rows), table, sparse=True).square().sum().backward()
            optimizer.step()
    assert_trained_alike(ours, theirs)
    ours.load_state_dict(theirs.state_dict())
    param.grad = other.grad.clone()
    ours.step()
    theirs.step()
    assert_trained_alike(ours, theirs)


@pytest.mark.parametrize("kind", [ADAM, ADAMW], ids=repr)
def test_adam_refuses_a_sparse_gradient_by_name_before_anything_moves(backend, kind):
    dense, table = parameter([1.0], grad=[1.0]), parameter([1.0, 1.0])
    table.grad = torch.tensor([0.0, 1.0]).to_sparse()
    with pytest.raises(RuntimeError, match="table has a sparse gradient"):
        kind.ours([("dense", dense), ("table", table)]).step()
    assert dense.item() == 1


def test_a_recurrent_model_under_training_saves_as_safetensors(backend, tmp_path):
    from safetensors.torch import load_model, save_model

    model, other = nn.RNNCell(2, 2), nn.RNNCell(2, 2)
    train(*pair(AMSGRAD, list(model.parameters())), steps=1)
    save_model(model, tmp_path / "model.safetensors")
    load_model(other, tmp_path / "model.safetensors")
    assert_same(other.state_dict(), model.state_dict())
