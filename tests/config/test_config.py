"""What `build` makes of a config."""

import copy
import inspect
import math

import pytest
import torch
from torch import nn

import surestep


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Linear(4, 1))


def build(**config):
    return surestep.build(net(), {"optimizer": {"type": "SGD", "lr": 1}} | config)


def rates(scheduler, updates):
    """The rate that each update uses, seen in how far a unit gradient moves a weight."""
    model = nn.Linear(1, 1, bias=False, dtype=torch.float64)
    stepper = surestep.build(model, {"optimizer": {"type": "SGD", "lr": 1}, "scheduler": scheduler})
    moves = []
    for _ in range(updates):
        before = model.weight.item()
        stepper.step(model.weight.sum())
        moves.append(before - model.weight.item())
    return pytest.approx(moves, abs=1e-6)


def test_a_config_trains_like_the_same_recipe_in_stock_torch():
    config = {
        "accumulate": "auto",
        "reduction": "sum",
        "clip_norm": 2,
        "optimizer": {"type": "SGD", "lr": "1e-2", "momentum": 0.937, "nesterov": True, "weight_decay": 0.5},
        "groups": {"type": "yolov5", "batch_size": 24},
        "scheduler": {"type": "CosineAnnealingLR", "T_max": 4},
    }
    untouched = copy.deepcopy(config)
    ours, stock = net(), net()
    stepper = surestep.build(ours, config)
    groups = [
        {"params": [stock[0].weight, stock[2].weight], "weight_decay": 0.5 * 1.125},
        {"params": [stock[0].bias, stock[1].weight, stock[1].bias, stock[2].bias]},
    ]
    optimizer = torch.optim.SGD(groups, lr=0.01, momentum=0.937, nesterov=True)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)
    for window in torch.randn(4, 3, 5, 3):
        for batch in window:
            stepper.step(ours(batch).square().mean())
            stock(batch).square().mean().backward()
        nn.utils.clip_grad_norm_(stock.parameters(), 2)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())
    assert config == untouched


def test_every_argument_of_the_stepper_can_be_set():
    config = {
        "optimizer": "AdamW",
        "precision": "fp16-weights",
        "keep_fp32": "2.*",
        "accumulate": 2,
        "reduction": "sum",
        "clip_norm": 1,
        "norm_type": "inf",
        "clip_value": 3,
        "scheduler": {"warmup": 2},
        "loss_scale": {"init_scale": 8, "backoff_factor": 0.25},
        "max_skips": 2,
        "foreign_masters": True,
        "ema": 0.5,
        "spikes": {"ratio": 3},
        "sums": "bf16",
        "release": None,
        "replicas": False,
    }
    assert {"model", *config} == set(inspect.signature(surestep.Stepper).parameters)
    model = net()
    stepper = surestep.build(model, config)
    assert (model[0].weight.dtype, model[2].weight.dtype) == (torch.float16, torch.float32)

    def window(gradient):
        for _ in range(2):
            model[2].weight.data.zero_()
            report = stepper.step((model[2].weight * gradient).sum())
        return report

    assert window(1).grad_norm == 2
    assert not window(3e38).applied
    assert stepper.loss_scale == 2
    with pytest.raises(surestep.DivergenceError):
        window(3e38)


@pytest.mark.parametrize(
    ("name", "kind"), [("adamw", surestep.AdamW), ("ADAM", surestep.Adam), ("Sgd", surestep.SGD)]
)
def test_our_optimizers_come_before_torchs(name, kind):
    assert type(build(optimizer={"type": name, "master": "fp32"}).optimizers[0]) is kind


@pytest.mark.parametrize("name", ["Adafactor", "Adagrad", "Muon", "NAdam", "RAdam", "RMSprop", "Rprop"])
def test_torchs_optimizers_keep_their_own_defaults(name):
    ours = nn.Linear(3, 3, bias=False)
    stock = copy.deepcopy(ours)
    surestep.build(ours, {"optimizer": name.lower()}).step(ours.weight.square().sum())
    stock.weight.square().sum().backward()
    getattr(torch.optim, name)(stock.parameters()).step()
    torch.testing.assert_close(ours.weight, stock.weight)


def test_rules_take_their_rate_and_decay_from_the_optimizers_defaults():
    rules = [
        {"match": "2.*", "lr_mult": "1e1", "options": {"betas": ["5e-1", 0.5]}},
        {"role": "bias", "decay_mult": 0},
    ]
    groups = build(optimizer="AdamW", groups=rules).optimizers[0].param_groups
    assert [(g["lr"], g["weight_decay"], g["betas"]) for g in groups] == [
        (0.01, 0.01, (0.5, 0.5)),
        (0.001, 0, (0.9, 0.999)),
        (0.001, 0.01, (0.9, 0.999)),
    ]


def test_the_model_may_be_a_container_as_for_the_stepper():
    stepper = surestep.build({"body": net()}, {"optimizer": "SGD", "groups": [{"match": "body.2.b*"}]})
    assert stepper.optimizers[0].param_groups[0]["param_names"] == ["body.2.bias"]


def test_layer_decay_takes_its_blocks_by_name():
    stepper = build(groups={"type": "layer_decay", "layers": ["0", "1"], "decay": 0.5})
    assert [group["lr"] for group in stepper.optimizers[0].param_groups] == [0.25, 0.25, 0.5, 1, 1]


def test_a_window_that_the_decay_was_not_scaled_for_draws_a_warning():
    with pytest.warns(UserWarning, match="accumulate=4, but accumulate is 1") as caught:
        build(groups={"type": "yolov5", "batch_size": 16})
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ({}, [1, 1, 1, 1]),
        ({"type": "CosineAnnealingLR", "T_max": 3}, [1, 0.75, 0.25, 0]),
        ({"type": "CosineAnnealingWarmRestarts", "T_0": 2}, [1, 0.5, 1, 0.5]),
        ({"type": "LinearLR", "start_factor": 1, "end_factor": 0, "total_iters": 4}, [1, 0.75, 0.5, 0.25]),
        ({"type": "PolynomialLR", "total_iters": 2, "power": 2}, [1, 0.25, 0, 0]),
        ({"type": "ConstantLR", "factor": 0.5, "total_iters": 2}, [0.5, 0.5, 1, 1]),
        ({"type": "ExponentialLR", "gamma": 0.5}, [1, 0.5, 0.25, 0.125]),
        ({"type": "StepLR", "step_size": 2, "gamma": 0.5}, [1, 1, 0.5, 0.5]),
        ({"type": "MultiStepLR", "milestones": [1, 3], "gamma": 0.5}, [1, 0.5, 0.5, 0.25]),
        ({"type": "LambdaLR", "lr_lambda": lambda update: 1 / (update + 1)}, [1, 1 / 2, 1 / 3, 1 / 4]),
    ],
)
def test_a_warmup_is_linear_and_the_schedule_starts_after_it(schedule, expected):
    assert rates(schedule | {"warmup": 0}, 4) == expected
    assert rates(schedule | {"warmup": 3}, 7) == [0.25, 0.5, 0.75, *expected]


def test_schedulers_combine_side_by_side_or_in_sequence():
    halve = {"type": "ExponentialLR", "gamma": 0.5}
    assert rates([{"warmup": 1}, halve], 4) == [0.5, 0.5, 0.25, 0.125]
    phases = {"type": "SequentialLR", "schedulers": [{"warmup": 1}, halve], "milestones": [3]}
    assert rates(phases, 5) == [0.5, 1, 1, 1, 0.5]


def test_a_cycle_sets_its_own_rates():
    assert rates(
        {"type": "CyclicLR", "base_lr": 1, "max_lr": 3, "step_size_up": 2, "cycle_momentum": False}, 4
    ) == [1, 2, 3, 2]


def test_a_warmup_reaches_a_foreign_optimizer_behind_its_masters():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = {"type": "RMSprop", "lr": 1, "alpha": 0}  # moves by the rate, whatever the gradient
    stepper = surestep.build(
        model, {"precision": "bf16-true", "optimizer": optimizer, "scheduler": {"warmup": 3}}
    )
    for _ in range(4):
        stepper.step(model.weight.sum())
    assert model.weight.item() == -(0.25 + 0.5 + 0.75 + 1)


def sgd(**options):
    return {"optimizer": {"type": "SGD", **options}}


BAD = [
    ({"clipnorm": 1}, "clipnorm: unknown key; did you mean 'clip_norm'"),
    ({"lr": 1}, "lr: unknown key; put it under optimizer"),
    ({"precision": "bf16_mixed"}, "precision: .* did you mean 'bf16-mixed'"),
    ({"reduction": "Sum"}, "reduction.*'sum'"),
    ({"keep_fp32": [1]}, "keep_fp32: got"),
    ({"keep_fp32": ["head.*"]}, "keep_fp32"),
    ({"accumulate": 0}, "accumulate: got 0"),
    ({"accumulate": 2.5}, "accumulate: got 2.5"),
    ({"accumulate": True}, "accumulate: got True"),
    ({"accumulate": "auto"}, "accumulate: 'auto' .* batch_size"),
    ({"clip_norm": -1}, "clip_norm"),
    ({"clip_value": 0}, "clip_value"),
    ({"norm_type": math.nan}, "norm_type"),
    ({"max_skips": 0}, "max_skips"),
    ({"loss_scale": "dynamic"}, "loss_scale: got 'dynamic'.*'auto'"),
    ({"loss_scale": -1}, "loss_scale"),
    ({"loss_scale": {"initial_scale": 1}}, "loss_scale.initial_scale: .* 'init_scale'"),
    ({"loss_scale": {"backoff_factor": 2}}, "loss_scale: backoff_factor"),
    ({"optimizer": None}, "optimizer: got None"),
    ({"optimizer": "AdamWW"}, "optimizer.type: .* did you mean 'AdamW'"),
    ({"optimizer": {"Type": "SGD"}}, "optimizer.Type: .* did you mean 'type'"),
    ({"optimizer": {"lr": 1}}, "optimizer.type: is missing"),
    ({"optimizer": ["SGD", "Adam"]}, "optimizer: a config holds one"),
    ({"optimizer": "LBFGS"}, "closure"),
    ({"optimizer": {"type": "Adam", "betas": [0.9]}}, "optimizer.betas: .* more items"),
    ({"optimizer": {"type": "Adam", "betas": [0.9, 1.5]}}, "optimizer: .*beta"),
    (sgd(lr="fast"), "optimizer.lr: got 'fast'; should be a valid number"),
    (sgd(lr=True), "optimizer.lr: got True"),
    (sgd(lr=math.inf), "optimizer.lr: .* finite"),
    (sgd(lr=-1), "optimizer: "),
    (sgd(nesterov=0.9), "optimizer.nesterov: .* true or false"),
    (sgd(master="split") | {"precision": "fp16-true"}, "split"),
    ({"groups": "nodecay"}, "groups.type: .* did you mean 'no_decay'"),
    (
        {"groups": {"type": "no_decay", "weight_decay": 1}},
        "groups.weight_decay: .* set optimizer.weight_decay",
    ),
    ({"groups": {"type": "yolov5", "batch_size": 0}}, "groups: batch_size=0"),
    ({"groups": {"type": "layer_decay", "decay": 0.5}}, "groups.layers: is missing"),
    ({"groups": [{"match": "head.*"}]}, "groups: rule 0 .* matches nothing"),
    ({"groups": [{"role": "biases"}]}, r"groups\[0\].role: .* did you mean 'bias'"),
    ({"groups": {"type": "layer_decay", "layers": [0], "decay": 1}}, "groups.layers: .* put 0 in quotes"),
    ({"groups": [{"lr": 1}]}, r"groups\[0\].lr: .* use lr_mult"),
    ({"groups": [{"momentum": 1}]}, r"groups\[0\].momentum: .* under options"),
    ({"groups": [{"options": {"momentun": 1}}]}, r"groups\[0\].options.momentun: .* 'momentum'"),
    ({"optimizer": "RAdam", "groups": [{"options": {"eps": -1}}]}, r"groups\[0\].options: .*epsilon"),
    ({"scheduler": {"type": "CosineAnnealing"}}, "scheduler.type: .* did you mean 'CosineAnnealingLR'"),
    ({"scheduler": {"type": "CosineAnnealingLR", "t_max": 1}}, "scheduler.t_max: .* 'T_max'"),
    ({"scheduler": {"type": "CosineAnnealingLR", "T_max": 0}}, "scheduler.T_max: got 0"),
    ({"scheduler": {"warmup_steps": 5}}, "scheduler.warmup_steps: .* 'warmup'"),
    ({"scheduler": {"type": "ExponentialLR", "gamma": -1}}, "scheduler.gamma: got -1"),
    ({"scheduler": {"warmup": 0.1}}, "scheduler.warmup: got 0.1"),
    ({"scheduler": "ReduceLROnPlateau"}, "needs a metric"),
    ({"scheduler": {"type": "LambdaLR", "lr_lambda": "lambda k: 1"}}, "scheduler.lr_lambda: .* a function"),
    ({"scheduler": {"type": "OneCycleLR", "max_lr": 1}}, "scheduler: .*total_steps"),
    ({"scheduler": {"type": "OneCycleLR", "max_lr": 1, "warmup": 1}}, "a warm-up of its own"),
    ({"scheduler": [{"type": "LinearLR", "warmup": 1}, "LinearLR"]}, r"scheduler\[0\].warmup"),
    (
        {"groups": [{"role": "bias", "lr_mult": 2}], "scheduler": {"type": "OneCycleLR", "max_lr": 1}},
        "scheduler.max_lr: one number would erase",
    ),
]


@pytest.mark.parametrize(("change", "message"), BAD, ids=[message for _, message in BAD])
def test_a_bad_config_is_refused_by_key_before_the_model_is_cast(change, message):
    model = net()
    with pytest.raises(ValueError, match=f"^config: .*{message}"):
        surestep.build(model, {"precision": "bf16-true", "optimizer": "SGD"} | change)
    torch.testing.assert_close(model.state_dict(), net().state_dict(), rtol=0, atol=0)
