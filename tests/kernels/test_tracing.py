"""What tracing refuses, and which groups it tells apart. Nothing here compiles."""

import math

import numpy as np
import pytest
import torch

from surestep.kernels.tracing.formula import Groups, formula_of
from surestep.kernels.tracing.rule import Rule
from tests.kernels.toy_rules import toy
from tests.support.tensors import parameter

REFUSED = {
    "w if g > 0 else -w": "use torch.where",
    "max(w, g)": "use torch.where",
    "w if step == 1 else g": "cannot branch on step",
    "w if group['lr'] > 0.5 else g": "only on whether a number is zero",
    "w.tanh()": "tanh is not available",
    "torch.zeros_like(w)": "zeros_like is not available",
    "w.mul_(2)": "mul_ is not available",
    "w.add(g, alpha=2)": "alpha",
    "w[0]": "not subscriptable",
    "w * math.cos(step)": "only sqrt, exp and log",
    "math.sqrt(g)": "only sqrt, exp and log",
    "w * float(group['lr'])": "not known until the update",
    "w * torch.ones(1)": "Tensor cannot be an operand",
    "w * torch.sqrt(group['lr'])": "are Python numbers",
    "torch.where(step > 1, w, g)": "are Python numbers",
    "w.maximum(0)": "use clamp",
    "1 - (w > 0)": "call .float",
    "w & g": "take comparisons",
    "w * group['rate']": "no option 'rate'",
    "w * group['table']": "is a dict",
    "w * dict(group)['lr']": "by its name",
    "state['other']": "declare it in moment_kinds",
    "state.get('m')": "starts at zero",
    "w if 'm' in state else g": "starts at zero",
    "state.__setitem__('m', 0.0)": "must be set to a tensor",
    "w * g.sum(0)": "only on the whole tensor",
    "w * torch.mean(g, dim=1)": "only on the whole tensor",
    "w * g.norm(1)": "only the 2-norm",
    "w * (g > 0).mean()": "call .float",
    "w if g.norm() > 1 else g": "use torch.where",
    "w * g.sum().item()": "item is not available",
    "w * g.sum().__iadd__(g)": "has no room",
    "state.__setitem__('m', g.sum())": "declare it 'scalar'",
    "state.__setitem__('s', g)": "is declared 'scalar'",
    "w.mean()": "must return the new weight",
    "None": "must return the new weight",
}


@pytest.mark.parametrize(("expression", "advice"), REFUSED.items(), ids=list(REFUSED))
def test_the_constructor_refuses_what_no_kernel_can_do(expression, advice):
    update = eval(f"lambda w, g, state, group, step: {expression}")
    with pytest.raises(ValueError, match=advice):
        toy(update, m="signed", s="scalar")([parameter()], table={})
    assert type(math.sqrt) is type(math.floor)


def test_a_refusal_shows_the_line_even_inside_a_helper():
    def helper(x):
        return x if x > 0 else -x

    with pytest.raises(ValueError) as caught:
        toy(lambda weight, *_: helper(weight))([parameter()])
    line = helper.__code__.co_firstlineno + 1
    assert str(caught.value).endswith(f"{__file__}:{line}  return x if x > 0 else -x")


def test_a_branch_is_refused_once_a_group_takes_it_and_before_anything_moves():
    param = parameter(grad=1.0)
    optimizer = toy(lambda w, g, state, group, step: w.tanh() if group["mode"] else w - g)([param])
    with pytest.raises(ValueError, match="tanh"):
        optimizer.add_param_group({"params": [parameter()], "mode": "tanh"})
    assert len(optimizer.param_groups) == 1
    optimizer.param_groups[0]["mode"] = "tanh"
    with pytest.raises(ValueError, match="tanh"):
        optimizer.step()
    assert param.item() == 0 and not optimizer.state


@pytest.mark.parametrize(
    ("kinds", "message"),
    [({"m": "unsigned"}, "use 'signed', 'positive' or 'scalar'"), ({"step": "signed"}, "rename the moment")],
)
def test_a_bad_declaration_is_refused(kinds, message):
    with pytest.raises(ValueError, match=message):
        toy(lambda weight, *_: weight, **kinds)([parameter()])


def branching(weight, gradient, state, group, step):
    if group.get("bound") is not None:
        gradient = gradient.clamp(max=group["bound"])
    if group["lr"] * group["decay"] != 0:
        weight = weight * group["decay"]
    for beta in group["betas"]:
        gradient = gradient * beta
    return weight - gradient * (2 if group["mode"] == "double" else 1)


BASE = {"lr": 0.1, "decay": 0.0, "betas": (0.5, 0.25), "mode": "single"}
ALIKE = [
    {"lr": 3},
    {"lr": torch.tensor([0.5])},
    {"lr": np.float32(2)},
    {"lr": 0.0, "decay": 0.5},
    {"betas": [0.1, 0.2]},
    {"betas": np.array([0.1, 0.2])},
    {"bound": None},
    {"mode": None},
]
DIFFERENT = [{"decay": 0.5}, {"bound": 1.0}, {"betas": (0.5,)}, {"mode": "double"}]


def test_groups_share_a_variant_exactly_when_the_rule_does_the_same_for_them():
    rule = Rule(branching, {})
    for _ in range(2):  # traced, then looked up
        assert {rule.variant(BASE | change) for change in ALIKE} == {rule.variant(BASE)}
        assert len({rule.variant(BASE | change) for change in [{}, *DIFFERENT]}) == 1 + len(DIFFERENT)
    assert Rule(branching, {}).variant(BASE) is rule.variant(BASE)


def test_a_rule_is_not_run_again_for_other_numbers():
    calls = []
    rule = Rule(lambda *arguments: calls.append(1) or branching(*arguments), {})
    for lr in 0.1, 0.2, 0.3:
        rule.variant(BASE | {"lr": lr})
    assert len(calls) == 1


def test_a_row_has_its_case_and_only_the_options_that_this_case_reads():
    rule, groups = Rule(branching, {}), [BASE, BASE | {"bound": 7.0}]
    variants = list(map(rule.variant, groups))
    formula = formula_of(variants)
    rows = np.reshape(formula.rows(Groups(variants, groups)), (2, -1))
    assert [formula.cases[int(row[0])] for row in rows] == variants
    assert [sorted(row[1:]) for row in rows] == [[0, 0.25, 0.5], [0.25, 0.5, 7]]
    assert formula_of(variants[::-1] * 2) is formula
