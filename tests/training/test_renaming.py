"""Names follow a model whose parameters or layers are renamed, also if their order stays."""

import math

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import surestep
from tests.support.steppers import assert_identical, batches, descend, mlp, mse


@pytest.mark.parametrize("precision", [None, "bf16-true"])
def test_a_model_whose_pruning_was_made_permanent_loads_into_a_plain_one(precision, tmp_path):
    def build():
        model = mlp()
        return model, surestep.Stepper(model, surestep.AdamW(model.parameters()), precision=precision)

    def train(model, stepper, data):
        list(stepper.run(data, lambda batch: mse(model, batch, precision)))

    old, new, data = build(), build(), batches(2)
    prune.l1_unstructured(old[0][0], "weight", 0.5)
    train(*old, data)
    prune.remove(old[0][0], "weight")
    surestep.save(tmp_path / "run.pt", old[1])
    surestep.load(tmp_path / "run.pt", new[1])
    train(*old, data), train(*new, data)
    assert_identical(new[1].fp32_weights(), old[1].fp32_weights())


def test_culprits_and_hooks_get_the_new_names():
    model = nn.ModuleDict({"old": (layer := nn.Linear(1, 1, bias=False))})
    stepper, seen = descend(model), []
    stepper.register_gradient_hook(seen.extend)
    prune.identity(layer, "weight")
    stepper.step(layer(torch.ones(1)).sum())
    model["new"] = model.pop("old")
    stepper.step(layer(torch.ones(1)).sum())
    assert seen == ["old.weight_orig", "new.weight_orig"]

    prune.remove(layer, "weight")
    layer.weight.register_hook(lambda gradient: gradient * math.inf)
    assert stepper.step(layer(torch.ones(1)).sum()).culprits == ["new.weight"]


def test_a_parameter_that_is_added_to_an_empty_layer_is_noticed():
    model = mlp()
    stepper = descend(model)
    model[2].gain = nn.Parameter(torch.ones(1))
    with pytest.warns(UserWarning, match=r"2\.gain: trainable but in no optimizer"):
        stepper.state_dict()
