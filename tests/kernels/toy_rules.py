"""Optimizers that exist only for the tests of tracing, and a way to run their rules in float64."""

# ruff: noqa: RUF012

import math
from collections import defaultdict

import torch

from surestep.optim.fused import Fused


class Toy(Fused):
    def __init__(self, params, master="fp32", moments="fp32", **options):
        defaults = {"lr": 0.1, "betas": (0.9, 0.6), "decay": 0.0, "mode": None}
        super().__init__(params, {**defaults, **options, "master": master, "moments": moments})


class NoMoment(Toy):
    @staticmethod
    def update(weight, gradient, state, group, step):
        if group["decay"]:
            weight = weight * (1 - group["decay"])
        return weight - group["lr"] / math.sqrt(step) * gradient.clamp(-1, 1)


class OneMoment(Toy):
    moment_kinds = {"scale": "positive"}

    @staticmethod
    def update(weight, gradient, state, group, step):
        if group["decay"] > 0:
            gradient += group["decay"] * weight
        state["scale"] += gradient.square()
        return weight - group["lr"] * gradient * (state["scale"] + 1).rsqrt()


class FourMoments(Toy):
    """Its moments are out of Adam's order, and one is another's old value. `spare` is for one mode only."""

    moment_kinds = {
        "var": "positive",
        "spare": "signed",
        "mean": "signed",
        "peak": "positive",
        "old": "signed",
    }

    @staticmethod
    def update(weight, gradient, state, group, step):
        beta1, beta2 = group["betas"]
        state["old"] = state["mean"]
        state["mean"] = torch.lerp(gradient + group["decay"] * weight, state["mean"], beta1)
        state["var"] = beta2 * state["var"] + (1 - beta2) * (gradient - state["old"]) ** 2
        state["peak"] = torch.maximum(state["peak"] * beta2, weight.abs())
        if group["mode"] == "spare":
            state["spare"] = weight
        direction = (state["mean"] + state["old"]) / (state["var"].sqrt() + state["peak"] + 1)
        return weight - group["lr"] / (1 - beta1**step) * direction


def toy(update, **moment_kinds):
    return type("Anonymous", (Toy,), {"update": staticmethod(update), "moment_kinds": moment_kinds})


# x and y are tensors, a is 1.5, b is -2, and t is the step.
OPERATIONS = {
    "arithmetic": [
        "a + x - y * b",
        "(a - x) / y + a / x",
        "1 / -x",
        "torch.add(x, y).sub(a).mul(y).div(b).neg()",
        "x**2 + x**3 + y**1",
        "x**0.5 + x**-0.5",
        "x**-1 + y**-2",
        "x**a",
        "torch.pow(x, b - 1)",
        "a**x",
        "x.pow(y)",
        "x**0",
    ],
    "functions": [
        "torch.sqrt(x) + y.rsqrt()",
        "torch.square(x) + abs(y)",
        "torch.sign(x) + 4 * y.sign()",
        "torch.lerp(x.clamp(-9, 9), y.clamp(-9, 9), a / 6)",
        "x.clamp(-9, 9).lerp(y.clamp(-9, 9), weight=y.abs().clamp(max=1))",
        "torch.maximum(x, y)",
        "x.minimum(y)",
        "torch.clamp(x, min=b, max=1.0)",
        "torch.clamp(input=x, max=y)",
        "torch.where(x > y, x, b)",
        "torch.where(x <= 0, 1.0, a)",
        "x.where(y >= 1, y)",
    ],
    "flags and numbers": [
        "(x == y).float() + 2 * (x != y)",
        "((x < a) & ~(y > 0)).float()",
        "((x > 0) | torch.lt(y, b)) * x",
        "((x > 0) & (a > t)).float() + 2 * ((y > 0) | (b > t))",
        "x * ((a > 1) & (t == 1)) + y * ((b >= 0) | (t != 1))",
        "x * math.sqrt(a) + math.exp(b) * math.log(a + t)",
        "x * (b ** (t + 2) + (a - a) ** (t - 1) + 2**t)",
        "x * abs(b) * -a",
        "x.clamp(-math.inf, math.inf)",
    ],
}


def rule_of(expressions):
    """It stores each expression as a moment."""

    def update(weight, gradient, state, group, step):
        names = {"x": weight, "y": gradient, "a": group["a"], "b": group["b"], "t": step}
        for expression in expressions:
            state[expression] = eval(expression, {"torch": torch, "math": math}, names)
        return weight

    return toy(update, **dict.fromkeys(expressions, "signed"))


class Float64:
    """One parameter, trained by calling an optimizer's `update` on float64 tensors."""

    def __init__(self, optimizer, group):
        (self.param,), self.update, self.group = group["params"], optimizer.update, group
        self.weight, self.steps = self.param.detach().double(), 0
        self.state = defaultdict(lambda: torch.zeros_like(self.weight))

    def step(self, factor=1.0):
        self.steps += 1
        gradient = self.param.grad.double() * factor
        self.weight = self.update(self.weight, gradient, self.state, self.group, self.steps)
