"""What `amp.initialize` does to a model, and the casts of functions."""

import copy
import inspect
import pickle
from collections import namedtuple
from contextlib import nullcontext
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from surestep.common.torch_private import REPLICATE
from surestep.errors import log_once
from surestep.integrations.apex import amp, fp16_utils, normalization, parallel
from tests.support.apex import LEVELS, backward, fresh_amp, normed, point, scales, update  # noqa: F401
from tests.support.steppers import INF, Point
from tests.support.tensors import assert_same

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
levels = pytest.mark.parametrize("level", LEVELS)


@pytest.mark.parametrize(
    ("level", "options", "weights", "norms", "computed", "scale"),
    [
        ("O0", {}, FP32, FP32, FP32, 1),
        ("O1", {}, FP32, FP32, FP16, 2**16),
        ("O2", {}, FP16, FP32, FP16, 2**16),
        ("O3", {}, FP16, FP16, FP16, 1),
        ("O3", {"keep_batchnorm_fp32": "True", "loss_scale": "dynamic"}, FP16, FP32, FP16, 2**16),
        ("O2", {"keep_batchnorm_fp32": "False", "loss_scale": "128.0"}, FP16, FP16, FP16, 128),
        ("O2", {"cast_model_type": BF16, "loss_scale": 1}, BF16, FP32, BF16, 1),
        ("O1", {"patch_torch_functions": False}, FP32, FP32, FP32, 2**16),
    ],
)
def test_each_level_has_its_dtypes_and_scale(level, options, weights, norms, computed, scale):
    model, seen = normed(), []
    params, keys = list(map(id, model.parameters())), list(model.state_dict())
    model[3].register_forward_hook(lambda _, __, output: seen.append(output.dtype))
    amp.initialize(model, torch.optim.SGD(model.parameters()), opt_level=level, **options)
    assert model(torch.randn(3, 4)).dtype == model.forward(input=torch.randn(3, 4)).dtype == FP32
    assert (model[0].weight.dtype, seen, scales()) == (weights, [computed] * 2, [scale])
    assert model[1].weight.dtype == model[1].running_var.dtype == norms
    assert list(map(id, model.parameters())) == params and list(model.state_dict()) == keys
    assert {value.dtype for value in model.state_dict().values()} == {FP32, torch.int64}
    assert model[0].state_dict()["weight"].dtype == FP32


def test_what_was_given_comes_back_in_the_same_shape():
    a, b = Point(), Point()
    first, second = torch.optim.SGD(a.parameters()), torch.optim.SGD(b.parameters())
    assert amp.initialize(a) is a and amp.initialize([a, b]) == [a, b]
    assert amp.initialize(a, first) == (a, first) and amp.initialize([a], first) == ([a], first)
    assert amp.initialize([a, b], [first, second]) == ([a, b], [first, second])


@pytest.mark.parametrize("enabled", [False, "False", None])
def test_disabled_it_changes_nothing(enabled):
    model, optimizer = point("O2", enabled=enabled)
    loss = model(1)
    with amp.scale_loss(loss, optimizer) as scaled:
        assert scaled is loss
    assert model.w.dtype == FP32 and "step" not in vars(optimizer) and amp.state_dict() == {}


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"opt_level": "01"}, ValueError, "letter O"),
        ({"opt_level": 2}, ValueError, "opt_level=2"),
        ({"loss_scale": "dinamic"}, ValueError, "loss_scale='dinamic'"),
        ({"loss_scale": 0}, ValueError, "loss_scale=0"),
        ({"keep_batchnorm_fp32": "yes"}, ValueError, "keep_batchnorm_fp32='yes'"),
        ({"cast_model_type": "half"}, ValueError, "cast_model_type='half'"),
        ({"cast_model_outputs": torch.int8}, ValueError, "cast_model_outputs"),
        ({"num_losses": 0}, ValueError, "num_losses=0"),
        ({"min_loss_scale": 4, "max_loss_scale": 2}, ValueError, "min_loss_scale=4"),
        ({"opt_levle": "O2"}, TypeError, "opt_levle"),
        ({"optimizers": "sgd"}, ValueError, "give a torch optimizer"),
        ({"models": [None]}, ValueError, "give a module"),
    ],
)
def test_a_bad_argument_is_named_and_changes_nothing(options, error, words):
    model = Point()
    with pytest.raises(error, match=words):
        amp.initialize(**{"models": model, "opt_level": "O2", **options})
    assert model.w.dtype == FP32 and "forward" not in vars(model) and amp.state_dict() == {}


def test_a_second_call_may_change_the_level():
    model, optimizer = point("O2", loss_scale=8)
    update(model(1), optimizer)
    amp.initialize(model, optimizer, opt_level="O0")
    update(model(2**-20), optimizer)
    assert model.w.item() == -1 - 2**-20 and "master" not in optimizer.state_dict()["state"].get(0, {})


def test_a_call_for_a_teacher_leaves_the_students_scale():
    model, optimizer = point("O2")
    update(model(INF), optimizer)
    amp.initialize(Point(), opt_level="O3")
    update(model(2**-30), optimizer)
    assert scales() == [2**15] and model.w.grad.item() == 2**-30


def test_optimizers_of_two_like_calls_share_the_scale_that_is_saved():
    (model, first), _ = point("O1"), point("O1")
    update(model(INF), first)
    assert scales() == [2**15]


Pair = namedtuple("Pair", ["value", "label"])


@dataclass(frozen=True)
class Result:
    value: torch.Tensor


class Batch:
    def __init__(self, value):
        self.value = value

    def to(self, dtype):
        return Batch(self.value.to(dtype))


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)
        self.register_buffer("offset", torch.ones(2))

    def forward(self, pairs, batch, log):
        log.append(pairs["x"][0].label.dtype)
        value = self.layer(pairs["x"][0].value + batch.value + self.offset)
        return {"text": "kept", "all": [Result(value), value.max(0)]}


@pytest.mark.parametrize("outputs", [None, FP16])
def test_casts_reach_into_containers_and_leave_the_callers_alone(outputs):
    model, log = amp.initialize(Nested(), opt_level="O2", cast_model_outputs=outputs), []
    pairs = {"x": [Pair(torch.ones(2), torch.tensor(1))]}
    found = model(pairs, Batch(torch.ones(2)), log=log)
    assert found["text"] == "kept" and log == [torch.int64] and pairs["x"][0].value.dtype == FP32
    assert found["all"][0].value.dtype == found["all"][1].values.dtype == (outputs or FP32)
    assert list(inspect.signature(model.forward).parameters) == ["pairs", "batch", "log"]


@levels
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_the_model_runs_its_own_weights(level, duplicate):
    model, x = amp.initialize(normed(), opt_level=level), torch.randn(3, 4)
    twin, expected = duplicate(model), model(x)
    nn.init.zeros_(model[3].weight)
    assert_same(twin(x), expected)


def test_a_half_copy_is_told_how_to_be_an_average(caplog):
    log_once.cache_clear()
    model = amp.initialize(nn.Linear(1, 1, bias=False), opt_level="O2")
    nn.init.ones_(model.weight)
    average = copy.deepcopy(model).float()
    assert "call .float() on the copy" in caplog.text
    average.state_dict()["weight"].mul_(1 - 2**-14)
    assert average(torch.ones(1)).item() == 1 - 2**-14


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_scripted_layer_is_cast_with_the_rest():
    model = amp.initialize(nn.Sequential(torch.jit.script(nn.Linear(2, 2))), opt_level="O2")
    assert dtypes(model[0].weight, model(torch.ones(2))) == [FP16, FP32]


def test_data_parallels_replica_runs_its_own_layers():
    model = amp.initialize(nn.Sequential(nn.Identity()), opt_level="O1")
    replica = getattr(model, REPLICATE)()
    replica[0] = nn.Flatten(0)
    assert replica(torch.ones(2, 2)).shape == (4,) and model(torch.ones(2, 2)).shape == (2, 2)


@pytest.mark.slow
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_the_model_compiles_as_one_graph(level):
    model, x = amp.initialize(normed(), opt_level=level), torch.randn(3, 4)
    assert_same(torch.compile(model, backend="eager", fullgraph=True)(x), model(x))


def dtypes(*args, **kwargs):
    return [each.dtype for each in (*args, *kwargs.values())]


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("half", [FP32, FP32], FP16),
        ("float", [FP16, FP16], FP32),
        ("promote", [FP16, FP32], FP32),
        ("promote", [FP16, FP16], FP16),
    ],
)
def test_function_casts_act_at_o1_only(name, given, expected):
    module = SimpleNamespace(dtypes=dtypes)
    getattr(amp, f"register_{name}_function")(module, "dtypes")
    a, b = (torch.ones(1, dtype=dtype) for dtype in given)
    for level in "O2", "O1":
        amp.initialize(Point(), opt_level=level)
        for function in module.dtypes, getattr(amp, f"{name}_function")(dtypes):
            wanted = [expected] * 2 if level == "O1" else given
            assert function(torch.tensor(1), a, b=b) == [torch.int64, *wanted]
            with amp.disable_casts():
                assert function(a, b) == given
    with pytest.raises(ValueError, match="no such function"):
        getattr(amp, f"register_{name}_function")(module, "absent")


def test_float_functions_and_disabled_regions_compute_in_fp32():
    class Products(nn.Module):
        def forward(self, x):
            with amp.disable_casts():
                plain = x @ x
            return dtypes(plain, amp.float_function(torch.mm)(x, x), x @ x)

    model = amp.initialize(Products(), opt_level="O1")
    with amp.disable_casts():
        assert model(torch.eye(2)) == [FP32, FP32, FP32]
    assert model(torch.eye(2)) == [FP32, FP32, FP16]


def test_the_fused_norms_follow_their_formulas_under_apexs_keys():
    x = torch.randn(3, 4) / 100
    layer, rms = normalization.FusedLayerNorm(4, eps=1e-4), normalization.FusedRMSNorm(4)
    centred = x - x.mean(1, keepdim=True)
    torch.testing.assert_close(layer(x), centred / (centred.square().mean(1, keepdim=True) + 1e-4).sqrt())
    torch.testing.assert_close(rms(x), x / (x.square().mean(1, keepdim=True) + 1e-5).sqrt())
    assert list(layer.state_dict()) == ["weight", "bias"] and list(rms.state_dict()) == ["weight"]


def test_converted_batch_norms_keep_their_parameters_and_stay_fp32():
    model = normed()
    gain = model[1].weight
    model = fp16_utils.convert_network(parallel.convert_syncbn_model(model), FP16)
    assert isinstance(model[1], nn.SyncBatchNorm) and model[1].weight is gain
    assert dtypes(gain, model(torch.randn(3, 4).half())) == [FP32, FP16]
    for option in "channel_last", "fuse_relu":
        with pytest.raises(ValueError, match=f"{option}=True"):
            parallel.SyncBatchNorm(4, **{option: True})


@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy])
def test_at_o1_a_half_tensor_from_a_hook_works_in_a_layer_outside_forward(duplicate):
    model, seen = duplicate(amp.initialize(normed(), opt_level="O1")), []
    model[2].register_forward_hook(lambda _, __, output: seen.append(output))
    model(torch.randn(3, 4))
    assert seen[0].dtype == FP16
    for found in model[3](seen[0]), model[3](input=seen[0]):
        assert_same(found, nn.functional.linear(seen[0].float(), model[3].weight, model[3].bias))
    found.sum().backward()
    assert model[0].weight.grad is not None


@pytest.mark.filterwarnings("ignore")  # torch has deprecated both scripting and this quantization
@pytest.mark.parametrize("hooked", [False, True], ids=["never hooked", "once hooked"])
def test_at_o1_the_layers_can_still_be_scripted_quantized_and_pickled(hooked):
    model, x = amp.initialize(nn.Sequential(normed().eval()), opt_level="O1"), torch.randn(3, 4)
    with model[0][2].register_forward_hook(lambda *_: None) if hooked else nullcontext():
        model(x)
    layers, expected = model[0], model[0](x)
    fused = torch.ao.quantization.fuse_modules(layers, ["0", "1"])
    torch.testing.assert_close(fused(x), expected)
    packed = pickle.dumps(layers)
    assert hooked or b"surestep" not in packed
    for each in pickle.loads(packed), copy.deepcopy(layers), layers:
        assert_same(torch.jit.script(each)(x), expected)


def test_at_o2_a_decay_too_small_for_the_weight_works_through_the_gradient():
    model, optimizer = point("O2", start=1, loss_scale=1)
    backward(model(0), optimizer)
    for param in amp.master_params(optimizer):
        param.grad.add_(param.detach(), alpha=2**-14)
    optimizer.step()
    assert optimizer.state_dict()["state"][0]["master"].item() == 1 - 2**-14
