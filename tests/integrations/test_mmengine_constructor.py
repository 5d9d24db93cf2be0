"""YOLOv5OptimizerConstructor: mmyolo's results where those are right, and the right ones where not."""

import copy
import sys

import numpy as np
import pytest
import torch
from mmengine.hooks import Hook
from mmengine.optim import OptimWrapper, build_optim_wrapper
from mmengine.registry import OPTIM_WRAPPER_CONSTRUCTORS
from torch import nn

from surestep.integrations.mmengine import YOLOv5OptimizerConstructor, constructor
from tests.support.mmengine import OURS, Net, images, log_of, train, weights
from tests.support.steppers import assert_identical

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Environment variable TORCH_FORCE")]


def config(**options):
    optimizer = {"type": "SGD", "lr": 1.0, "weight_decay": 0.5} | options
    return {"type": "OptimWrapper", "constructor": "YOLOv5OptimizerConstructor", "optimizer": optimizer}


def names(model):
    return [group["param_names"] for group in build_optim_wrapper(model, config()).optimizer.param_groups]


def stepped(model, gradient, **options):
    """Each parameter, from 1, after one step with that gradient."""
    wrapper = build_optim_wrapper(model, config(**options))
    for param in model.parameters():
        nn.init.ones_(param)
        param.grad = torch.full_like(param, gradient)
    wrapper.step()
    return {name: param.unique().item() for name, param in model.named_parameters()}


class WarmUp(Hook):
    """As YOLOv5's: the biases, at index 2, come down to the rate while the others rise, by NumPy's floats."""

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        for index, group in enumerate(runner.optim_wrapper.optimizer.param_groups):
            group["lr"] = np.interp(runner.iter, [0, 6], [0.1 if index == 2 else 0, 0.01])
            group["momentum"] = np.interp(runner.iter, [0, 6], [0.8, 0.937])


def test_the_published_recipe_equals_torch_on_groups_made_by_hand_and_resumes(tmp_path):
    options = {"lr": 0.01, "momentum": 0.937, "nesterov": True}
    recipe = config(type="SurestepSGD", weight_decay=5e-4, batch_size_per_gpu=24, **options)
    recipe |= {"type": OURS, "accumulative_counts": 3}
    found = train(tmp_path, Net, images(8), recipe, hooks=[WarmUp()], save_every=4)

    torch.manual_seed(0)
    model = Net()
    groups = [
        {"params": [model.conv.weight, model.head.weight], "weight_decay": 5e-4 * 24 * 3 / 64},
        {"params": [model.norm.weight]},
        {"params": [model.conv.bias, model.norm.bias, model.head.bias]},
    ]
    by_hand = OptimWrapper(torch.optim.SGD(groups, **options), accumulative_counts=3)
    wanted = train(tmp_path, lambda: model, images(8), by_hand, hooks=[WarmUp()])
    torch.testing.assert_close(weights(found), weights(wanted))

    resumed = train(tmp_path, Net, images(8), recipe, hooks=[WarmUp()], resume=tmp_path / "iter_4.pth")
    assert_identical(weights(resumed), weights(found))
    log = log_of(found)
    assert "Optimizer groups: 2 weights, 1 norms, 3 biases" in log
    assert "Scaled weight_decay to 0.0005625" in log
    assert "accumulative_counts is" not in log


@pytest.mark.parametrize(
    ("batch_size", "base", "factor"),
    [(None, 64, 1), (16, 64, 1), (24, 64, 1.125), (48, 64, 0.75), (128, 64, 2), (128, 32, 4)],
)
def test_the_decay_follows_the_published_formula(batch_size, base, factor):
    given = config(**{"batch_size_per_gpu": batch_size} if batch_size else {})
    wrapper = build_optim_wrapper(Net(), given | {"paramwise_cfg": {"base_total_batch_size": base}})
    assert [group["weight_decay"] for group in wrapper.optimizer.param_groups] == [0.5 * factor, 0, 0]


def test_accumulation_is_left_to_the_config_with_a_warning(tmp_path):
    found = train(tmp_path, Net, images(1), config(batch_size_per_gpu=16))
    assert found.optim_wrapper.should_update()
    assert "windows of 4 batches of 16, but accumulative_counts is 1" in log_of(found)


@pytest.mark.parametrize("kind", ["AdamW", "SurestepAdamW"])
def test_adamws_default_decay_stays_out_of_the_undecayed_groups(kind):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    assert stepped(model, 0, type=kind) == {"0.weight": 0.5, "0.bias": 1, "1.weight": 1, "1.bias": 1}


def test_attention_recurrent_and_bare_parameters_are_trained():
    model = nn.ModuleDict({"attention": nn.MultiheadAttention(2, 1), "lstm": nn.LSTM(2, 2)})
    model.token = nn.Parameter(torch.ones(1, 2))
    assert set(stepped(model, 1, weight_decay=0).values()) == {0}
    assert names(model)[2] == [
        "attention.in_proj_bias",
        "attention.out_proj.bias",
        "lstm.bias_ih_l0",
        "lstm.bias_hh_l0",
    ]


def test_layer_and_group_norms_are_not_decayed():
    assert set(stepped(nn.Sequential(nn.LayerNorm(2), nn.GroupNorm(1, 2)), 0).values()) == {1}


def test_a_norm_without_parameters_leaves_the_biases_at_index_2():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2, affine=False), nn.InstanceNorm1d(2))
    assert names(model) == [["0.weight"], [], ["0.bias"]]


def test_a_tied_weight_is_updated_once():
    model = nn.Sequential(nn.Embedding(2, 2), nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    assert stepped(model, 1, weight_decay=0) == {"0.weight": 0}


def test_the_callers_config_is_left_as_it_was_and_serves_twice():
    given = {
        "optimizer": config(batch_size_per_gpu=128)["optimizer"],
        "clip_grad": {"type": "value", "clip_value": 1},
    }
    before, build = copy.deepcopy(given), YOLOv5OptimizerConstructor(given)
    for wrapper in (build(Net()), build(Net())):
        assert (wrapper.grad_name, wrapper.param_groups[0]["weight_decay"]) == ("grad_value", 1)
    assert given == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([],), "got a list"),
        (({},), "optimizer=dict"),
        ((config(), {}), "base_total_batch_size"),
        ((config(), {"base_total_batch_size": 64, "bias_lr_mult": 2}), "bias_lr_mult"),
        ((config(), {"base_total_batch_size": 0}), "base_total_batch_size=0"),
        ((config(batch_size_per_gpu=1.5),), "batch_size_per_gpu=1.5"),
    ],
)
def test_a_bad_config_is_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        YOLOv5OptimizerConstructor(*arguments)(Net())


@pytest.mark.parametrize("arguments", [({},), (config(), {"a": 64})])
def test_where_mmyolo_asserts_the_error_is_an_assertion_error_too(arguments):
    with pytest.raises(AssertionError):
        YOLOv5OptimizerConstructor(*arguments)


@pytest.fixture
def mmyolo(tmp_path, monkeypatch):
    """A package like mmyolo, which cannot be imported beside mmcv 1: a child registry that fills lazily."""
    package = tmp_path / "mmyolo"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "registry.py").write_text(
        "from mmengine import registry\n"
        "OPTIM_WRAPPER_CONSTRUCTORS = registry.Registry(\n"
        "    'constructor', parent=registry.OPTIM_WRAPPER_CONSTRUCTORS, locations=['mmyolo.optimizers']\n"
        ")\n"
    )
    (package / "optimizers.py").write_text(
        "from mmyolo.registry import OPTIM_WRAPPER_CONSTRUCTORS\n"
        "@OPTIM_WRAPPER_CONSTRUCTORS.register_module()\n"
        "class YOLOv5OptimizerConstructor: ...\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    yield package
    OPTIM_WRAPPER_CONSTRUCTORS.children.pop("mmyolo", None)
    for name in ("mmyolo", "mmyolo.registry", "mmyolo.optimizers"):
        sys.modules.pop(name, None)


def test_it_takes_the_place_of_mmyolos_own(mmyolo):
    constructor.register()
    assert OPTIM_WRAPPER_CONSTRUCTORS.get("mmyolo.YOLOv5OptimizerConstructor") is YOLOv5OptimizerConstructor


def test_an_mmyolo_that_cannot_be_imported_is_only_a_warning(mmyolo, caplog):
    (mmyolo / "__init__.py").write_text("assert False, 'MMCV is incompatible'")
    constructor.register()
    assert "MMCV is incompatible" in caplog.text
