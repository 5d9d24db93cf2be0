"""The builders, on models small enough to work out by hand."""

import random

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

from surestep.groups import Rule, describe, from_rules, layer_decay, no_decay, nominal_accumulate, yolov5

BUILDERS = {
    "no_decay": lambda model: no_decay(model, 0.1),
    "yolov5": lambda model: yolov5(model, 0.1, batch_size=24),
    "from_rules": lambda model: from_rules(model, [Rule(role="weight")], 1.0, 0.1),
    "layer_decay": lambda model: layer_decay(model, [model], 1.0, 0.5, 0.1),
}
every_builder = pytest.mark.parametrize("builder", BUILDERS.values(), ids=BUILDERS)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(5, 2)
        self.blocks = nn.ModuleList(nn.Linear(2, 2) for _ in range(2))
        self.norm = nn.LayerNorm(2)
        self.head = nn.Linear(2, 5, bias=False)


def names(groups):
    return [group["param_names"] for group in groups]


def setting(groups, key):
    return {name: group[key] for group in groups for name in group["param_names"]}


def roles(model):
    """Each parameter's role, as rules see it."""
    found = {}
    for role in ("weight", "embedding", "norm", "bias"):
        try:
            found |= dict.fromkeys(from_rules(model, [Rule(role=role)], 1, 0)[0]["param_names"], role)
        except ValueError as error:
            assert "matches nothing" in str(error)
    return found


def test_no_decay_decays_weights_and_embeddings_only():
    groups = no_decay(Net(), 0.1)
    assert names(groups) == [
        ["embed.weight", "blocks.0.weight", "blocks.1.weight", "head.weight"],
        ["blocks.0.bias", "blocks.1.bias", "norm.weight", "norm.bias"],
    ]
    assert [(group["name"], group["weight_decay"]) for group in groups] == [("decay", 0.1), ("no_decay", 0)]


@every_builder
def test_a_custom_parameter_is_trained_too(builder):
    model = nn.Linear(1, 1)
    model.custom = nn.Parameter(torch.zeros(1))
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(nn.init.zeros_(parameter))
    torch.optim.SGD(builder(model), lr=1).step()
    assert [parameter.item() for parameter in model.parameters()] == [-1, -1, -1]


@every_builder
def test_a_shared_layer_is_updated_once(builder):
    layer = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(layer.weight)
    model = nn.ModuleList([layer, layer])
    optimizer = torch.optim.SGD(builder(model), lr=1)
    sum(use(torch.ones(1)) for use in model).backward()
    optimizer.step()
    assert layer.weight.item() == -2


@pytest.mark.parametrize("builder", ["no_decay", "yolov5", "layer_decay"])
def test_adamws_default_decay_does_not_reach_undecayed_groups(builder):
    model = nn.LayerNorm(1)
    model.weight.grad = torch.zeros(1)
    torch.optim.AdamW(BUILDERS[builder](model), lr=1).step()
    assert model.weight.item() == 1


@pytest.mark.parametrize(
    ("batch_size", "accumulate", "factor"),
    [(16, 4, 1), (24, 3, 1.125), (40, 2, 1.25), (48, 1, 0.75), (128, 1, 2)],
)
def test_yolov5_scales_decay_to_the_window(batch_size, accumulate, factor):
    assert nominal_accumulate(batch_size) == accumulate
    assert [group["weight_decay"] for group in yolov5(Net(), 0.5, batch_size)] == [0.5 * factor, 0, 0]


def test_yolov5_follows_another_base_and_scales_nothing_without_a_batch_size():
    assert yolov5(Net(), 1.0, 48, base_batch_size=128)[0]["weight_decay"] == 48 * 3 / 128
    assert yolov5(Net(), 1.0, base_batch_size=128)[0]["weight_decay"] == 1


def test_biases_are_group_2_even_beside_an_empty_group():
    model = nn.Sequential(nn.Conv2d(1, 1, 1), nn.BatchNorm2d(1, affine=False))
    optimizer = torch.optim.SGD(yolov5(model, 0.1), lr=1)
    optimizer.load_state_dict(optimizer.state_dict())
    assert names(optimizer.param_groups) == [["0.weight"], [], ["0.bias"]]


def test_recurrent_and_attention_biases_are_biases():
    assert roles(nn.LSTM(2, 3, proj_size=2)) == {
        **dict.fromkeys(["weight_ih_l0", "weight_hh_l0", "weight_hr_l0"], "weight"),
        **dict.fromkeys(["bias_ih_l0", "bias_hh_l0"], "bias"),
    }
    assert roles(nn.MultiheadAttention(2, 1, add_bias_kv=True)) == {
        **dict.fromkeys(["in_proj_weight", "out_proj.weight"], "weight"),
        **dict.fromkeys(["in_proj_bias", "bias_k", "bias_v", "out_proj.bias"], "bias"),
    }


def test_a_gain_is_a_norm_whatever_its_shape():
    class HeadRMSNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(2, 2))

    class NormedLinear(nn.Linear):
        pass

    gains = [nn.LayerNorm((2, 2), bias=False), nn.RMSNorm((2, 2)), HeadRMSNorm(), nn.PReLU()]
    assert [roles(layer) for layer in gains] == [{"weight": "norm"}] * 4
    assert roles(NormedLinear(2, 2, bias=False)) == {"weight": "weight"}


def test_a_parametrized_parameter_keeps_its_role():
    linear = parametrizations.weight_norm(nn.Linear(2, 2))
    parametrize.register_parametrization(linear, "bias", nn.Tanh())
    assert roles(linear) == {
        "parametrizations.weight.original0": "weight",
        "parametrizations.weight.original1": "weight",
        "parametrizations.bias.original": "bias",
    }
    embedding = parametrizations.spectral_norm(nn.Embedding(2, 2))
    assert roles(embedding) == {"parametrizations.weight.original": "embedding"}
    with pytest.warns(FutureWarning):
        hooked = nn.utils.weight_norm(nn.Linear(2, 2))
    assert roles(hooked) == {"bias": "bias", "weight_g": "weight", "weight_v": "weight"}


def test_a_tied_embedding_is_an_embedding_and_answers_to_both_names():
    model = nn.ModuleDict({"head": nn.Linear(2, 5, bias=False), "embed": nn.Embedding(5, 2)})
    model.head.weight = model.embed.weight
    assert roles(model) == {"head.weight": "embedding"}
    assert names(from_rules(model, [Rule("embed.*")], 1, 0)) == [["head.weight"]]


@every_builder
def test_lazy_modules_are_refused_until_initialised(builder):
    model = nn.Sequential(nn.LazyLinear(2))
    with pytest.raises(ValueError, match=r"0\.weight, 0\.bias: .* run one forward pass"):
        builder(model)
    model(torch.ones(3))
    assert set(setting(builder(model), "name")) == {"0.weight", "0.bias"}


def test_the_first_rule_wins_and_the_rest_get_the_defaults():
    rules = [
        Rule("blocks.1.*", lr_mult=4, options={"betas": (0.5, 0.5), "name": "last"}),
        Rule(role="bias", decay_mult=0),
        Rule("blocks.*", "weight", 0.5, 2),
    ]
    groups = torch.optim.AdamW(from_rules(Net(), rules, 1.0, 0.25)).param_groups
    assert [(g["name"], g["lr"], g["weight_decay"], g["betas"][0], g["param_names"]) for g in groups] == [
        ("last", 4, 0.25, 0.5, ["blocks.1.weight", "blocks.1.bias"]),
        ("bias", 1, 0, 0.9, ["blocks.0.bias", "norm.bias"]),
        ("blocks.* weight", 0.5, 0.5, 0.9, ["blocks.0.weight"]),
        ("default", 1, 0.25, 0.9, ["embed.weight", "norm.weight", "head.weight"]),
    ]


def test_a_rules_options_are_not_aliased():
    options = {"betas": [0.5, 0.5]}
    rule = Rule(options=options)
    options["betas"][0] = 0
    from_rules(Net(), [rule], 1, 0)[0]["betas"][1] = 0
    assert rule.options == {"betas": [0.5, 0.5]}


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ([Rule("head")], "rule 0 .* nearest name is 'head.weight'"),
        ([Rule("head.*", "bias")], "rule 0 .* are weight; change its role"),
        ([Rule("blocks.*"), Rule("blocks.1.*")], "rule 1 .* earlier rules took"),
    ],
)
def test_a_rule_that_matches_nothing_says_why(rules, message):
    with pytest.raises(ValueError, match=message):
        from_rules(Net(), rules, 1, 0)


@pytest.mark.parametrize(
    "layers", [lambda net: net.blocks, lambda _: "blocks", lambda _: ["blocks.0", "blocks.1"]]
)
def test_layer_decay_halves_the_rate_at_each_level(layers):
    model = Net()
    groups = layer_decay(model, layers(model), 8.0, 0.5, 0.1)
    assert [(g["name"], g["lr"], g["weight_decay"], g["param_names"]) for g in groups] == [
        ("bottom decay", 1, 0.1, ["embed.weight"]),
        ("block 0 decay", 2, 0.1, ["blocks.0.weight"]),
        ("block 0 no_decay", 2, 0, ["blocks.0.bias"]),
        ("block 1 decay", 4, 0.1, ["blocks.1.weight"]),
        ("block 1 no_decay", 4, 0, ["blocks.1.bias"]),
        ("top decay", 8, 0.1, ["head.weight"]),
        ("top no_decay", 8, 0, ["norm.weight", "norm.bias"]),
    ]


def test_layer_decay_places_what_lies_between_and_after_the_blocks():
    model = nn.Sequential(nn.PReLU(), nn.PReLU(), nn.ReLU(), nn.PReLU(), nn.Embedding(2, 2))
    groups = layer_decay(model, [model[0], model[2], model[3]], 8.0, 0.5, 0.1)
    assert setting(groups, "lr") == {"4.weight": 2, "0.weight": 4, "1.weight": 4, "3.weight": 8}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda net: no_decay(net.parameters(), 0.1), "pass the nn.Module"),
        (lambda net: no_decay(nn.ReLU(), 0.1), "without parameters"),
        (lambda net: no_decay(net, -0.1), "weight_decay=-0.1"),
        (lambda net: no_decay(net, float("nan")), "weight_decay=nan"),
        (lambda net: no_decay(net, "1e-2"), "weight_decay='1e-2'"),
        (lambda net: yolov5(net, 0.1, 0), "batch_size=0"),
        (lambda net: nominal_accumulate(16, 6.4), "base_batch_size=6.4"),
        (lambda net: Rule(role="biases"), "role='biases'"),
        (lambda net: Rule(["a", "b"]), "one glob"),
        (lambda net: Rule(lr_mult=-1), "lr_mult=-1"),
        (lambda net: Rule(options={"lr": 1}), "use lr_mult"),
        (lambda net: from_rules(net, Rule(), 1, 0), "list of Rule"),
        (lambda net: from_rules(net, [{"match": "*"}], 1, 0), r"rules\[0\]"),
        (lambda net: layer_decay(net, net.blocks, 1, 1.5, 0), "decay=1.5"),
        (lambda net: layer_decay(net, Net().blocks, 1, 0.5, 0), "not part of the model"),
        (lambda net: layer_decay(net, "block", 1, 0.5, 0), "nearest is 'blocks'"),
        (lambda net: layer_decay(net, [], 1, 0.5, 0), "no block"),
        (lambda net: layer_decay(net, net.head, 1, 0.5, 0), "blocks in order"),
        (lambda net: describe(net), "optimizer or a list of groups"),
        (lambda net: describe([{"params": net.parameters()}]), "would use it up"),
    ],
)
def test_bad_arguments_are_refused_by_name(call, message):
    with pytest.raises(ValueError, match=message):
        call(Net())


def test_describe_counts_each_group():
    model = Net()
    model.embed.requires_grad_(False)
    assert describe(torch.optim.SGD(no_decay(model, 0.1), lr=torch.tensor(0.5))).splitlines() == [
        "group     tensors  elements  frozen   lr  weight_decay  parameters",
        "decay           4        28      10  0.5           0.1  embed.weight, blocks.0.weight and 2 more",
        "no_decay        4         8       0  0.5             0  blocks.0.bias, blocks.1.bias and 2 more",
        "total           8        36      10",
    ]


def test_describe_reads_groups_written_by_hand():
    model = Net()
    table = describe([{"params": model.head.weight}, {"params": list(model.norm.named_parameters())}])
    assert [line.split() for line in table.splitlines()[1:3]] == [
        ["0", "1", "10", "0", "-", "-"],
        ["1", "2", "4", "0", "-", "-", "weight,", "bias"],
    ]


@every_builder
@pytest.mark.parametrize("seed", range(10))
def test_any_tree_of_shared_and_frozen_layers_is_listed_as_torch_lists_it(builder, seed):
    draw = random.Random(seed)
    kinds = [nn.Linear, nn.Embedding, nn.GRU, nn.GroupNorm, nn.MultiheadAttention]
    pool = [draw.choice(kinds)(2, 2).requires_grad_(draw.random() < 0.7) for _ in range(6)]
    pool.append(nn.ParameterList([torch.zeros(()), torch.zeros(0, 2), next(pool[0].parameters())]))
    for _ in range(4):
        pool.append(nn.ModuleList(draw.choices(pool, k=3)))
    model = nn.ModuleList([nn.Linear(2, 2), *draw.choices(pool, k=5)])
    listed = [
        pair for g in builder(model) for pair in zip(g["param_names"], map(id, g["params"]), strict=True)
    ]
    assert sorted(listed) == sorted((name, id(parameter)) for name, parameter in model.named_parameters())
