import pytest
import torch
from torch import nn

import surestep
from surestep.groups import describe, muon
from tests.groups.test_architectures import make


def names(groups):
    return {group["name"]: group["param_names"] for group in groups}


def small():
    return nn.ModuleDict(
        {
            "embed": nn.Embedding(9, 4),
            "stem": nn.Conv2d(1, 4, 3, bias=False),
            "depthwise": nn.Conv2d(4, 4, 3, groups=4, bias=False),
            "grouped": nn.Conv2d(4, 4, 3, groups=2, bias=False),
            "normed": nn.utils.parametrizations.weight_norm(nn.Linear(4, 4, bias=False)),
            "attention": nn.MultiheadAttention(4, 2, bias=False),
            "gru": nn.GRU(4, 4, bias=False),
            "experts": nn.ParameterDict({"up": torch.ones(3, 8, 4), "up_bias": torch.ones(3, 8)}),
            "bare": nn.ParameterDict({"token": torch.ones(1, 1, 4)}),
            "norm": nn.RMSNorm(4),
            "head": nn.Linear(4, 9),
            "blocks": nn.ModuleList([nn.Linear(4, 4, bias=False)]),
        }
    )


def test_each_kind_of_parameter_goes_where_the_docs_say():
    groups = muon(small(), 0.1)
    assert names(groups) == {
        "muon": [
            *("stem.weight", "grouped.weight", "normed.parametrizations.weight.original1"),
            *(
                "attention.in_proj_weight",
                "attention.out_proj.weight",
                "gru.weight_ih_l0",
                "gru.weight_hh_l0",
            ),
            "blocks.0.weight",
        ],
        "muon stacked": ["experts.up"],
        "adamw": [
            *("embed.weight", "depthwise.weight", "normed.parametrizations.weight.original0"),
            *("bare.token", "head.weight"),
        ],
        "adamw no_decay": ["experts.up_bias", "norm.weight", "head.bias"],
    }
    optimizer, keys = surestep.Muon(groups), ("use_muon", "stacked", "adjust_lr_fn", "weight_decay")
    assert [tuple(map(group.get, keys)) for group in optimizer.param_groups] == [
        (True, False, "match_rms_adamw", 0.1),
        (True, True, "match_rms_adamw", 0.1),
        (False, False, None, 0.1),
        (False, False, None, 0.0),
    ]
    assert "muon stacked" in describe(optimizer)


def test_globs_send_matrices_to_adamw_and_must_match():
    found = names(muon(small(), 0.1, adamw=["gru.*", "experts.*"]))
    assert {"gru.weight_ih_l0", "experts.up"} <= {*found["adamw"]}
    assert "experts.up_bias" in found["adamw no_decay"]
    assert "stem.weight" in names(muon(small(), 0.1, adamw="stem.*"))["adamw"]
    with pytest.raises(ValueError, match=r"'stem'.*nearest name is 'stem\.weight'"):
        muon(small(), 0.1, adamw=["stem"])
    with pytest.raises(ValueError, match="takes globs"):
        muon(small(), 0.1, adamw=[nn.Linear(1, 1)])


def test_a_model_may_name_its_head_also_inside_a_wrapper():
    model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(3)))
    model.get_output_embeddings, model.get_classifier = lambda: None, lambda: (model[0], model[1])
    assert names(muon(nn.DataParallel(model), 0.1)) == {
        "muon": ["2.weight"],
        "adamw": ["0.weight", "1.weight"],
    }


# Counted from each layout: Muon's matrices, and AdamW's decayed parameters; and the head.
ARCHITECTURES = {
    "resnet18": (20, 1, "fc.weight"),
    "convnext_tiny": (4 + 2 * 18, 2 * 18 + 1, "classifier.2.weight"),  # depthwise kernels and layer scales
    "vit_b_16": (1 + 4 * 12, 3, "heads.head.weight"),
    "swin_t": (4 + 4 * 12, 12 + 1, "head.weight"),
    "gpt2": (4 * 2, 2, "transformer.wte.weight"),
    "llama": (7 * 2, 2, "lm_head.weight"),
    "t5": (6 * 2 + 10 * 2, 3, "shared.weight"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_published_architectures_are_split_as_their_layouts_say(name):
    model, (matrices, others, head) = make(name), ARCHITECTURES[name]
    found = names(surestep.Muon(muon(model, 0.1)).param_groups)
    assert (len(found["muon"]), len(found["adamw"])) == (matrices, others)
    assert head in found["adamw"]
    assert sorted(name for own in found.values() for name in own) == sorted(dict(model.named_parameters()))


@pytest.mark.slow
def test_a_mixture_of_experts_trains_with_its_experts_stacked():
    import transformers as hf

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = hf.MixtralForCausalLM(
        hf.MixtralConfig(vocab_size=32, **sizes, num_hidden_layers=1, num_local_experts=4)
    )
    groups, mlp = muon(model, 0.1), "model.layers.0.mlp"
    assert names(groups)["muon stacked"] == [f"{mlp}.experts.gate_up_proj", f"{mlp}.experts.down_proj"]
    assert names(groups)["adamw"] == ["model.embed_tokens.weight", f"{mlp}.gate.weight", "lm_head.weight"]
    stepper = surestep.Stepper(model, surestep.Muon(groups, lr=0.02))
    reports = list(stepper.run([torch.arange(32)[None]] * 10, lambda x: model(x, labels=x).loss))
    assert reports[-1].loss < 0.7 * reports[0].loss
