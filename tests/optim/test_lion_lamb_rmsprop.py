"""The optimizers that are written as a `CustomOptimizer`, against timm's and torch's."""

import copy
from functools import partial
from importlib import import_module

import pytest
import torch
from torch import nn

import surestep
from tests.support.tensors import assert_trained_alike, listed, parameter, train, twins


def timms(name, **options):
    return partial(getattr(pytest.importorskip("timm.optim"), name), **options)


def two_groups(params):
    return [{"params": params[::2], "weight_decay": 0.25}, {"params": params[1::2], "weight_decay": 0.0}]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("name", "theirs", "options"), [("Lion", "Lion", {}), ("LAMB", "Lamb", {"max_grad_norm": None})]
)
def test_weights_and_moments_are_timms(backend, name, theirs, options, dtype):
    params, others = twins(dtype, [(5, 7), (3,), (), (33,), (1100,), (2,), (4,)])
    with torch.no_grad():
        params[-1].zero_(), others[-1].zero_()  # a weight of norm 0 gets no trust ratio
    ours, theirs = (
        getattr(surestep, name)(two_groups(params), lr=0.1),
        timms(theirs, **options)(two_groups(others), lr=0.1),
    )
    train(ours, theirs, steps=4)
    assert_trained_alike(ours, theirs)
    for param, other in zip(params, others, strict=True):
        torch.testing.assert_close(
            {key: ours.state[param][key] for key in ours.moment_kinds}, theirs.state[other]
        )


def test_lion_goes_on_from_timms_state(backend):
    params, others = twins()
    ours, theirs = surestep.Lion(params), timms("Lion")(others, lr=0.1, weight_decay=0.1)
    train(copy.deepcopy(theirs), theirs, steps=2)
    ours.load_state_dict(theirs.state_dict())
    for param, other in zip(params, others, strict=True):
        param.data.copy_(other)
    train(ours, theirs)
    assert_trained_alike(ours, theirs)


def test_rmsprop_with_every_option_is_torchs(backend):
    options = {"lr": 0.1, "alpha": 0.5, "eps": 1e-3, "momentum": 0.5, "centered": True, "maximize": True}
    params, others = twins()
    ours, theirs = (
        surestep.RMSprop(two_groups(params), **options),
        torch.optim.RMSprop(two_groups(others), **options),
    )
    train(ours, theirs)
    assert_trained_alike(ours, theirs)
    torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("Lion", {"betas": (0.9, 1.0)}, r"betas\[1\]"),
        ("LAMB", {"betas": 0.9}, "two numbers"),
        ("LAMB", {"eps": -1}, "eps"),
        ("RMSprop", {"alpha": -1}, "alpha"),
        ("RMSprop", {"differentiable": True}, "differentiable"),
        ("RMSprop", {"centered": True, "moments": "int8"}, "use moments='fp32'"),
    ],
)
def test_a_bad_option_is_refused(name, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(surestep, name)([parameter()], **options)


TYPES = {
    "Lion": surestep.Lion,
    "LAMB": surestep.LAMB,
    "surestep.RMSprop": surestep.RMSprop,
    "RMSprop": torch.optim.RMSprop,
}


def test_a_config_names_them():
    for name, kind in TYPES.items():
        config = {
            "optimizer": {"type": name.lower(), "lr": "1e-2", "weight_decay": 0.1},
            "groups": "no_decay",
        }
        (optimizer,) = surestep.build(nn.Linear(2, 2), config).optimizers
        assert type(optimizer) is kind
        assert [(group["lr"], group["weight_decay"]) for group in optimizer.param_groups] == [
            (0.01, 0.1),
            (0.01, 0),
        ]
    with pytest.raises(ValueError, match=r"optimizer\.betas: .* 2 items"):
        surestep.build(nn.Linear(2, 2), {"optimizer": {"type": "LAMB", "betas": [0.9, 0.9, 0.9]}})


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["mmengine", "mmcv", "modelscope"])
def test_a_trainers_config_names_them(trainer):
    pytest.importorskip(trainer)
    import_module(f"surestep.integrations.{trainer}")
    model = nn.Linear(2, 2)
    for name, kind in TYPES.items():
        config = {"type": name, "lr": 0.5}
        if trainer == "mmengine":
            wrapper = {"type": "SurestepOptimWrapper", "optimizer": config}
            optimizer = import_module("mmengine.optim").build_optim_wrapper(model, wrapper).optimizer
        else:
            home = "mmcv.runner" if trainer == "mmcv" else "modelscope.trainers.optimizer.builder"
            optimizer = import_module(home).build_optimizer(model, config)
        assert (type(optimizer), optimizer.defaults["lr"], len(listed(optimizer))) == (kind, 0.5, 2)
