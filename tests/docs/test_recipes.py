"""The recipes' functions, in cases that the page does not show."""

import ast
import copy
import math

import pytest
import torch
from torch import nn

import surestep
from tests.support.pages import DOCS, examples


@pytest.fixture(scope="module")
def recipes():
    page, found = ast.parse(examples(DOCS / "recipes.md")), {"torch": torch, "nn": nn, "F": nn.functional}
    page.body = [each for each in page.body if isinstance(each, ast.FunctionDef)]
    exec(compile(page, "recipes.md", "exec"), found)
    return found


@pytest.mark.parametrize("precision", ["fp32", "fp16-true", "bf16-true"])
@pytest.mark.parametrize(("overflowing", "end"), [(None, 0.25), (0, 1), (1, 1)])
def test_sam_ends_at_a_quarter_unless_a_pass_overflows(recipes, precision, overflowing, end):
    w, passes, scale = nn.Parameter(torch.ones(1)), iter(range(2)), surestep.DynamicLossScale(1024.0)
    model, optimizer = nn.ParameterList([w]), surestep.SGD([w], lr=0.5)
    stepper = surestep.Stepper(model, optimizer, precision=precision, loss_scale=scale)

    def compute_loss():
        x = w.float() * 1
        if next(passes) == overflowing:
            x.register_hook(lambda gradient: gradient * math.inf)
        return x.square().sum() / 2

    report = recipes["sam_step"](stepper, [w], compute_loss, radius=0.5)
    assert (w.item(), stepper.fp32_weights()["0"].item()) == (end, end)
    assert (report.reason, stepper.loss_scale) == ((None, 1024) if overflowing is None else ("gradient", 512))


def test_the_contrastive_step_is_the_big_batchs_with_dropout_too(recipes):
    model, parts = (
        nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.3), nn.Linear(8, 4)),
        torch.randn(12, 2, 6).split(5),
    )
    twin = copy.deepcopy(model)
    with torch.random.fork_rng():
        loss = recipes["info_nce"](torch.cat(list(map(twin, parts))))
    loss.backward()
    torch.optim.SGD(twin.parameters(), lr=0.1).step()
    stepper = surestep.Stepper(model, surestep.SGD(model.parameters(), lr=0.1), loss_scale=256.0)
    assert recipes["contrastive_step"](stepper, model, parts).loss == pytest.approx(loss.item())
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
