import copy
import json
import sys

import pytest
import torch
from typer.testing import CliRunner

import surestep
from surestep.cli import app
from surestep.cli.bench import contenders, iterations, models, muon, peers, timing


def shapes(model):
    return [tuple(param.shape) for param in model.parameters()]


@pytest.mark.slow
def test_the_shapes_are_those_of_the_real_models():
    torchvision, transformers = pytest.importorskip("torchvision"), pytest.importorskip("transformers")
    llama = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
    )
    with torch.device("meta"):
        assert list(models.mobilenet_v3_small()) == shapes(torchvision.models.mobilenet_v3_small())
        assert list(models.resnet50()) == shapes(torchvision.models.resnet50())
        assert list(models.gpt2()) == shapes(transformers.GPT2Model(transformers.GPT2Config()))
        assert list(models.llama()) == shapes(transformers.LlamaModel(llama))


@pytest.mark.parametrize("rule", ["adamw", "sgd"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_contenders_all_make_the_same_updates(rule, dtype):
    weights, gradients = timing.tensors([(700, 600), (7,)], dtype, torch.device("cpu"))
    rule = contenders.RULES[rule]._replace(options={**contenders.RULES[rule].options, "lr": 0.5})
    field = {name: contenders.CONTENDERS[name](weights, rule) for name in ("surestep", "tuned", "usual")}
    timing.time_interleaved(field, gradients, rounds=1)
    assert torch.nn.utils.get_total_norm([g.float() for g in gradients]) > contenders.CLIP * contenders.SCALE
    for name in "surestep", "tuned":
        for param, expected in zip(field[name].params, field["usual"].params, strict=True):
            torch.testing.assert_close(param, expected.to(dtype))


def assert_same_updates(own, peer, rule, dtype):
    weights, gradients = timing.tensors([(700, 600), (7,)], dtype, torch.device("cpu"))
    rule = contenders.RULES[rule]._replace(options={**contenders.RULES[rule].options, "lr": 0.5})
    field = {"own": own(weights, rule), "peer": peers.PEERS[peer](weights, rule)}
    timing.time_interleaved(field, gradients, rounds=1)
    torch.testing.assert_close(field["own"].params, field["peer"].params)
    assert not torch.equal(field["peer"].params[0], weights[0])


@pytest.mark.parametrize("rule", ["adamw", "sgd"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_foreach_makes_our_updates(rule, dtype, backend):
    assert_same_updates(contenders.ours, "foreach", rule, dtype)


@pytest.mark.parametrize("rule", ["lion", "lamb", "rmsprop"])
def test_foreach_makes_the_updates_of_our_custom_optimizers(rule, monkeypatch):
    pytest.importorskip("timm")
    monkeypatch.setenv("SURESTEP_BACKEND", "reference")  # which compiles nothing
    assert_same_updates(contenders.ours, "foreach", rule, torch.float32)


def test_a_rule_that_torch_does_not_fuse_is_timed_against_foreach():
    arguments = [
        "bench",
        "--model",
        "mobilenet",
        "--dtype",
        "fp32",
        "--rounds",
        "1",
        "--optimizer",
        "rmsprop",
    ]
    (result,) = json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)["results"]
    assert result["ms"].keys() == {"surestep", "floor", "foreach"}
    assert "tuned:" in CliRunner().invoke(app, [*arguments, "--optimizer", "sgd"]).stdout
    assert CliRunner().invoke(app, ["bench", "--layouts", "--optimizer", "lion"]).exit_code == 2


def test_fairseqs_algorithm_makes_the_updates_of_our_fp16_optimizer():
    assert_same_updates(peers.fp16_optimizer, "fairseq", "adamw", torch.float16)


@pytest.mark.slow
def test_the_compiled_step_makes_our_updates():
    try:
        with torch.compiler.set_stance(force_backend="aot_eager"):  # Inductor would take a minute
            assert_same_updates(contenders.ours, "compiled", "adamw", torch.bfloat16)
    finally:
        torch.compiler.reset()


@pytest.mark.slow
def test_deepspeed_makes_our_updates():
    pytest.importorskip("deepspeed")
    assert_same_updates(contenders.ours, "deepspeed", "adamw", torch.float32)


@pytest.mark.parametrize("peer", ["foreach", "fairseq"])
def test_a_peer_takes_the_place_of_the_usual_contenders(peer):
    arguments = ["bench", "--model", "mobilenet", "--dtype", "fp16", "--rounds", "1", "--against", peer]
    (result,) = json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)["results"]
    assert result["ms"].keys() == {"surestep", peer}
    assert f"{peer}:" in CliRunner().invoke(app, arguments).stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("deepspeed", "cannot run here"),
        ("fairseq --optimizer sgd", "adamw only"),
        ("fairseq --against foreach", "FP16Optimizer"),
        ("foreach --layouts", "takes no"),
    ],
)
def test_a_peer_that_cannot_be_timed_is_refused(arguments, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed.ops.adam", None)
    result = CliRunner().invoke(app, ["bench", "--against", *arguments.split()])
    assert result.exit_code == 2
    assert message in " ".join(result.output.replace("│", "").split())


@pytest.mark.slow
def test_it_shows_what_an_average_adds():
    pytest.importorskip("timm")
    arguments = ["bench", "--ema", "--model", "mobilenet", "--dtype", "fp32", "--rounds", "1"]
    assert "ModelEmaV3" in CliRunner().invoke(app, arguments).stdout
    assert CliRunner().invoke(app, [*arguments, "--groups"]).exit_code == 2


def test_it_prints_json_or_a_table():
    arguments = ["bench", "--model", "mobilenet", "--dtype", "fp32", "--rounds", "1"]
    (result,) = json.loads(CliRunner().invoke(app, [*arguments, "--json", "--groups"]).stdout)["results"]
    assert (result["tensors"], result["parameters"]) == (142, 2_542_856)
    assert result["ms"].keys() >= {"surestep", "floor", "tuned", "usual", "grouped"}
    assert "adamw mobilenet fp32" in CliRunner().invoke(app, arguments).stdout


@pytest.mark.slow
def test_it_compares_the_layouts_in_time_and_in_measured_bytes():
    arguments = ["bench", "--layouts", "--model", "mobilenet", "--rounds", "1"]
    (result,) = json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)["results"]
    assert result["ms"].keys() == result["bytes"].keys() >= {"tuned", "split, fp32", "none, int8"}
    if result["bytes"]["tuned"] is not None:
        assert result["bytes"]["none, int8"] < result["bytes"]["split, fp32"] < result["bytes"]["tuned"]
    assert "split, int8" in CliRunner().invoke(app, arguments).stdout
    assert CliRunner().invoke(app, [*arguments, "--dtype", "fp16"]).exit_code == 2


@pytest.mark.parametrize(
    ("option", "value"), [("--model", "vgg"), ("--dtype", "fp8"), ("--device", "cuda:99")]
)
def test_a_bad_option_is_named(option, value):
    result = CliRunner().invoke(app, ["bench", option, value])
    assert result.exit_code == 2
    assert value in result.output


def test_muon_is_timed_against_a_loop_that_makes_the_same_update(monkeypatch):
    weights, gradients = timing.tensors([(8, 8), (32, 8), (8, 32)], torch.float32, torch.device("cpu"))
    params, loop = contenders.copies(weights), muon.loop(weights, torch.float32)
    ours = contenders.Contender(params, surestep.Muon(params, ns_dtype="fp32").step)
    timing.time_interleaved({"ours": ours, "loop": loop}, gradients, rounds=1)
    torch.testing.assert_close(params, loop.params, rtol=0, atol=1e-7)

    monkeypatch.setattr(muon, "LAYERS", {8: 1, 16: 1})
    arguments = ["bench", "--optimizer", "muon", "--rounds", "1"]
    result, _ = json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)["results"]
    assert (result["parameters"], list(result["ms"])) == (12 * 8 * 8, ["surestep", "loop", "torch"])
    assert "muon width 8" in CliRunner().invoke(app, arguments).stdout
    assert CliRunner().invoke(app, [*arguments, "--model", "gpt2"]).exit_code == 2


def test_the_loops_of_a_whole_iteration_train_alike():
    task, rule = iterations.tasks()["tiny-llama"](), contenders.RULES["sgd"]._replace(options={"lr": 0.5})
    assert len(shapes(task.model)) == 75
    trained = {name: copy.deepcopy(task) for name in ("surestep", "guarded", "torch", "usual")}
    for name, own in trained.items():
        iterations.LOOPS[name](own, rule).step()
        torch.testing.assert_close(own.model.state_dict(), trained["surestep"].model.state_dict())
    assert not torch.equal(own.model[0].weight, task.model[0].weight)


def test_whole_iterations_are_timed_beside_torchs():
    result = CliRunner().invoke(app, ["bench", "--iterations", "--model", "mlp", "--rounds", "1", "--json"])
    (timed,) = json.loads(result.stdout)["results"]
    assert timed["parameters"] == 84488
    assert list(timed["ms"]) == ["surestep", "torch", "usual", "guarded", "passes"]
    assert CliRunner().invoke(app, ["bench", "--iterations", "--dtype", "bf16"]).exit_code == 2
