"""The builders on published architectures, built on the meta device."""

import pytest
import torch
from torch import nn

from surestep.groups import Rule, from_rules, layer_decay, no_decay, yolov5

pytestmark = pytest.mark.slow

# Each architecture's container of blocks, and its weights, norms and biases counted from its layout.
ARCHITECTURES = {
    "resnet18": ("layer1", (21, 20, 21)),
    "convnext_tiny": ("features", (77, 23, 82)),  # 18 of the weights are layer scales of shape (C, 1, 1)
    "vit_b_16": ("encoder.layers", (52, 25, 75)),  # with the class token and the positions
    "swin_t": ("features", (65, 29, 79)),  # with 12 tables of relative positions
    "gpt2": ("transformer.h", (10, 5, 13)),
    "llama": ("model.layers", (16, 5, 0)),
    "t5": ("decoder.block", (35, 12, 0)),
}


def make(name):
    import torchvision
    import transformers as hf

    with torch.device("meta"):
        if name == "gpt2":
            return hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=2))
        if name == "llama":
            return hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=2))
        if name == "t5":
            return hf.T5ForConditionalGeneration(hf.T5Config(num_layers=2))
        return torchvision.models.get_model(name)


def rates(groups):
    return {name: group["lr"] for group in groups for name in group["param_names"]}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_parameter_is_in_one_group_of_a_stock_optimizer(name):
    model = make(name)
    layers, counts = ARCHITECTURES[name]
    assert tuple(len(group["params"]) for group in yolov5(model, 0.1)) == counts
    for groups in (
        no_decay(model, 0.1),
        yolov5(model, 0.1),
        from_rules(model, [Rule(role="norm", decay_mult=0)], 1e-3, 0.1),
        layer_decay(model, layers, 1e-3, 0.75, 0.1),
    ):
        held = torch.optim.AdamW(groups).param_groups
        listed = [pair for g in held for pair in zip(g["param_names"], map(id, g["params"]), strict=True)]
        assert sorted(listed) == sorted((key, id(parameter)) for key, parameter in model.named_parameters())


@pytest.mark.parametrize("name", ["gpt2", "llama", "t5"])
def test_no_decay_agrees_with_the_transformers_trainer(name):
    from transformers import Trainer

    model = make(name)
    expected = set(Trainer.get_decay_parameter_names(None, model)) & dict(model.named_parameters()).keys()
    # The trainer goes by name, and so takes T5's embeddings of relative positions for biases.
    expected |= {key for key, _ in model.named_parameters() if "relative_attention_bias" in key}
    assert set(no_decay(model, 0.1)[0]["param_names"]) == expected


def test_layer_decay_gives_a_vit_the_usual_fine_tuning_rates():
    model = make("vit_b_16")
    lr = rates(layer_decay(model, model.encoder.layers, 1.0, 0.5, 0.05))
    assert lr["class_token"] == lr["conv_proj.weight"] == lr["encoder.pos_embedding"] == 0.5**13
    assert lr["encoder.layers.encoder_layer_0.ln_1.weight"] == 0.5**12
    assert lr["encoder.layers.encoder_layer_11.mlp.0.weight"] == 0.5
    assert lr["encoder.ln.weight"] == lr["heads.head.weight"] == 1


def test_compiling_changes_no_name():
    blocks = nn.Sequential(torch.compile(nn.Linear(2, 2, bias=False)), nn.Linear(2, 2, bias=False))
    model = torch.compile(nn.ModuleDict({"blocks": blocks}))
    expected = {"blocks.0.weight": 0.5, "blocks.1.weight": 1}
    assert rates(layer_decay(model, "blocks", 1.0, 0.5, 0)) == expected
    assert rates(layer_decay(model, blocks, 1.0, 0.5, 0)) == expected
    assert rates(from_rules(model, [Rule("blocks.0.weight", lr_mult=0.5)], 1.0, 0)) == expected
