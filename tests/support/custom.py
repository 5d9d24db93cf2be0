"""Optimizers as a user would write them, and their rules run as plain torch in float64."""

# ruff: noqa: RUF012

import torch

import surestep


class Layered(surestep.CustomOptimizer):
    """It has all that a rule can ask of a whole tensor: two passes, a size, and scalar moments."""

    options = {"lr": 0.1, "beta": 0.75, "centered": True}
    moment_kinds = {"power": "scalar", "velocity": "signed", "spread": "scalar"}

    @staticmethod
    def update(weight, gradient, state, group, step):
        beta = group["beta"]
        if group["centered"]:
            gradient = gradient - gradient.mean()
            state["spread"] = torch.maximum(state["spread"], (gradient + weight + 1).abs().sum())
        power = gradient.norm() ** 2
        state["power"] = torch.where(state["power"] == 0, power, beta * state["power"] + (1 - beta) * power)
        state["velocity"] = beta * state["velocity"] + gradient / (state["power"].sqrt() + 1)
        return weight - group["lr"] / (1 - beta**step) * state["velocity"]


class _Zeros(dict):
    def __init__(self, kinds, weight):
        self.kinds, self.weight = kinds, weight

    def __missing__(self, key):
        return self.weight.new_zeros(() if self.kinds[key] == "scalar" else self.weight.shape)


class Exact:
    """One weight, trained by calling an optimizer's `update` on float64 tensors."""

    def __init__(self, optimizer, group, weight, dtype=torch.float64):
        self.update, self.group, self.steps = optimizer.update, group, 0
        self.weight = weight.detach().to(dtype, copy=True)
        self.state = _Zeros(optimizer.moment_kinds, self.weight)

    def step(self, gradient):
        self.steps += 1
        gradient = gradient.to(self.weight.dtype, copy=True)
        self.weight = self.update(self.weight, gradient, self.state, self.group, self.steps)


def exact_twins(optimizer, whole=lambda param: param):
    groups = optimizer.param_groups
    return [Exact(optimizer, group, whole(param)) for group in groups for param in group["params"]]
