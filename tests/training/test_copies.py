"""A whole stepper can be pickled and deep-copied, within one version."""

import copy
import pickle

import pytest
import torch

import surestep
from tests.support import stand_in
from tests.support.steppers import INF, Point, assert_identical, batches, mlp, mse, value

each_way = pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"]
)


@each_way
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


@each_way
@pytest.mark.filterwarnings("ignore:Seems like")  # a copy of an optimizer lacks its scheduler's call counter
@pytest.mark.parametrize(("assigned", "end"), [(None, -1), (0.25, -0.25)])
def test_a_copy_takes_back_its_own_schedule_when_it_learns_of_a_skip_on_a_gpu(clone, assigned, end):
    with stand_in.accelerator():
        optimizer = surestep.SGD((model := Point()).parameters(), lr=1.0)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        stepper = surestep.Stepper(model, optimizer, scheduler=scheduler)
        stepper.step(model(INF))
        if assigned:
            optimizer.param_groups[0]["lr"] = assigned
        for each, its_stepper in clone((model, stepper)), (model, stepper):
            its_stepper.step(each(1))
            assert (value(its_stepper), its_stepper.schedulers[0].last_epoch) == (end, 1)
