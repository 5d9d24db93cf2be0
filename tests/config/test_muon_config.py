import pytest
import torch
from torch import nn

import surestep


def build(**config):
    return surestep.build(
        nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 6), nn.Linear(6, 2)), config
    ).optimizers[0]


def test_a_config_makes_ours_with_its_groups_and_options():
    options = {"lr": "1e-2", "weight_decay": 0.3, "ns_coefficients": "polar_express", "ns_dtype": "fp32"}
    optimizer = build(optimizer={"type": "surestep.Muon", **options}, groups={"type": "muon", "adamw": "1.*"})
    assert type(optimizer) is surestep.Muon
    assert [
        (g["param_names"], g["use_muon"], g["lr"], g["weight_decay"]) for g in optimizer.param_groups
    ] == [
        (["0.weight"], True, 0.01, 0.3),
        (["1.weight", "2.weight"], False, 0.01, 0.3),
        (["0.bias", "1.bias", "2.bias"], False, 0.01, 0),
    ]


def test_rules_may_split_a_matrix_or_send_parameters_to_adamw():
    rules = [
        {"role": "bias", "options": {"use_muon": False, "adam_betas": [0.8, 0.9]}},
        {"match": "0.*", "options": {"split": [4, 2], "ns_coefficients": [[1.5, -0.5, 0]], "ns_steps": 1}},
    ]
    groups = build(optimizer="surestep.Muon", groups=rules).param_groups
    assert [(group["use_muon"], group["split"]) for group in groups] == [
        (False, None),
        (True, [4, 2]),
        (True, None),
    ]


def test_plain_muon_stays_torchs_and_cannot_have_our_groups():
    assert (
        type(surestep.build(nn.Linear(2, 2, False), {"optimizer": "Muon"}).optimizers[0]) is torch.optim.Muon
    )
    with pytest.raises(ValueError, match=r"set optimizer\.type to surestep\.Muon"):
        build(optimizer="Muon", groups="muon")
