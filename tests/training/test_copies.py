"""A whole stepper can be pickled and deep-copied, within one version."""

import copy
import pickle

import pytest
import torch

import surestep
from tests.support.steppers import assert_identical, batches, mlp, mse


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"]
)
@pytest.mark.parametrize("library", [surestep, torch.optim], ids=["ours", "foreign"])
@pytest.mark.parametrize("precision", ["fp32", "fp16-true"])
@pytest.mark.parametrize("before", [3, 5], ids=["between windows", "inside one"])
def test_a_copy_of_a_whole_stepper_goes_on_as_the_original(backend, clone, library, precision, before):
    model, data = mlp(), batches(9)
    optimizer = library.AdamW(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    scale = surestep.DynamicLossScale(8, growth_interval=1)
    stepper = surestep.Stepper(
        model, optimizer, precision=precision, accumulate=3, scheduler=scheduler, loss_scale=scale
    )
    for batch in data[:before]:
        stepper.step(mse(model, batch, precision))
    assert stepper.updates == 1
    ends = []
    for each, its_stepper in clone((model, stepper)), (model, stepper):
        for batch in data[before:]:
            its_stepper.step(mse(each, batch, precision))
        ends.append((its_stepper.updates, its_stepper.loss_scale, its_stepper.fp32_weights()))
    assert_identical(*ends)
    assert ends[0][:2] == (3, 64)
