"""Random expressions, traced into kernels, against the same code in float64."""

import math
import random

import pytest
import torch
from torch import nn

import surestep
from tests.support.custom import Exact

# {t} is a tensor, {s} a tensor of one number, {n} an option or the step, {f} a comparison, and {a} any of
# the first three. The first line of each has no operands. All stay finite for finite inputs.
FORMS = {
    "t": (
        ["weight", "gradient", "state['last']"],
        [
            "({t} + {a})",
            "({a} - {t})",
            "({t} * {a})",
            "({t} / (abs({a}) + 0.5))",
            "({a} / ({t}.square() + 1))",
        ],
        [
            "(-{t})",
            "{t}.abs().sqrt()",
            "torch.rsqrt({t} ** 2 + 1)",
            "({t}.abs() + 0.5) ** -1.5",
            "torch.sign({t})",
        ],
        ["torch.lerp({t}, {t}, {a})", "torch.maximum({t}, {t})", "{t}.minimum({s})", "{t}.clamp(min={n})"],
        ["torch.where({f}, {t}, {a})", "torch.where({s} > {n}, {a}, {t})", "({f}.float() + 0 * weight)"],
    ),
    "s": (
        ["state['total']", "gradient.mean()", "weight.norm()"],
        [
            "({t}.sum() / 512)",
            "torch.mean({t})",
            "(torch.norm({t}) / 32)",
            "({f}.sum() * weight.norm() / 16384)",
        ],
        ["({s} * {n})", "({s} - {s})", "{s}.abs().sqrt()", "{s}.clamp(-1, 1)", "{s}.sign()", "{s}.norm()"],
        ["torch.where(~({s} < {n}) | ({s} >= 1), {s}, {n})", "{s}.lerp({s}, 0.25)"],
    ),
    "n": (
        ["group['a']", "group['b']", "step", "0.375"],
        [
            "({n} * {n})",
            "({n} - {n})",
            "math.sqrt(abs({n}))",
            "math.exp(-abs({n}))",
            "math.log(abs({n}) + 1)",
        ],
        ["(1 - group['a'] ** step)", "({n} * (step > 1))"],
    ),
    "f": (["(gradient > 0)"], ["({t} < {a})", "({t} >= {a})", "({f} & {f})", "({f} | ~{f})"]),
}


def expression(draw, kind, depth):
    kind = draw.choice("ttsn") if kind == "a" else kind
    leaves, *others = FORMS[kind]
    first, *rest = draw.choice([form for line in others for form in line] if depth else leaves).split("{")
    return first + "".join(
        f"({expression(draw, part[0], draw.randrange(depth // 2, depth))}){part[2:]}" for part in rest
    )


def rule_of(expressions):
    """Each expression is stored as a moment."""

    def update(weight, gradient, state, group, step):
        names = {"weight": weight, "gradient": gradient, "state": state, "group": group, "step": step}
        for each in expressions:
            state[each] = eval(each, {"torch": torch, "math": math}, names)
        state["last"], state["total"] = gradient * 0.5, state["total"] + gradient.mean()
        return weight - gradient * 0.25

    kinds = {"last": "signed", "total": "scalar", **expressions}
    members = {"update": staticmethod(update), "moment_kinds": kinds, "options": {"a": 0.8, "b": -1.3}}
    return type("Random", (surestep.CustomOptimizer,), members)


def check(seed):
    draw = random.Random(seed)
    expressions = {expression(draw, kind, 3): "signed" if kind == "t" else "scalar" for kind in "tttts"}
    param = nn.Parameter(torch.randn(1061))
    optimizer = rule_of(expressions)([param])
    exact, single = (
        Exact(optimizer, optimizer.param_groups[0], param, dtype) for dtype in (torch.float64, torch.float32)
    )
    for _ in range(2):
        param.grad = torch.randn_like(param) + 0.25
        exact.step(param.grad), single.step(param.grad), optimizer.step()
    for key in expressions:
        # Where fp32 cannot do better, as after a cancellation, torch's own error in fp32 is allowed for.
        wanted = exact.state[key].double()
        allowed = 1e-5 * (1 + wanted.abs()) + 4 * (single.state[key] - wanted).abs()
        assert wanted.isfinite().all() and allowed.median() < 1e-3, key
        assert ((optimizer.state[param][key] - wanted).abs() <= allowed).all(), key


@pytest.mark.parametrize("seed", range(2))
def test_a_random_rules_kernels_give_what_its_code_gives(backend, seed):
    check(seed)


def test_a_random_rules_graph_gives_what_its_code_gives(monkeypatch):
    """The reference back end computes the traced graph, and compiles nothing, so it can try many more."""
    monkeypatch.setenv("SURESTEP_BACKEND", "reference")
    for seed in range(2, 102):
        check(seed)
