"""Planted faults, and the look-alikes that are none. The stepper's own verdict is the cross-check."""

import dataclasses
import inspect
from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import surestep
from surestep import diagnose
from surestep.stepper import core_of
from tests.support.steppers import INF, NAN, PRECISIONS, as_input, descend

FP16 = ["fp16-mixed", "fp16-weights", "fp16-true"]
EYE, ROW = torch.eye(3, 4, dtype=torch.bool), torch.tensor([[False], [True], [False]]).expand(3, 4)


class Block(nn.Module):
    """`between` is its own code, between two children."""

    def __init__(self, between):
        super().__init__()
        self.first, self.second, self.between = nn.Linear(4, 4), nn.Linear(4, 4), between

    def forward(self, x):
        return self.second(self.between(self.first(x)))


class Net(nn.Module):
    def __init__(self, between=torch.tanh, reentrant=None):
        super().__init__()
        self.stem, self.act = nn.Linear(4, 4), nn.ReLU(inplace=True)
        self.block, self.head, self.reentrant = Block(between), nn.Linear(4, 2), reentrant

    def forward(self, x):
        x = self.act(self.stem(x))
        if self.reentrant is None:
            return self.head(self.block(x))
        return self.head(checkpoint(self.block, x, use_reentrant=self.reentrant))

    def loss(self, x):
        return self(x).float().square().mean()


def examine(model, precision=None, batch=None, loss_fn=None, loss_scale=8):
    """The finding, after a real update on the same batch has borne it out."""
    stepper = descend(model, precision=precision, loss_scale=loss_scale)
    batch = as_input(torch.randn(3, 4), precision) if batch is None else batch
    loss_fn = loss_fn or model.loss
    finding = diagnose(stepper, loss_fn, batch)
    with stepper.forward():
        loss = loss_fn(batch)
    report = stepper.step(loss)
    assert (bool(finding), finding.culprits) == (not report.applied, report.culprits)
    return finding


def where(finding):
    return finding.cause, finding.phase, finding.module, finding.operation


def root_of_zero(x):
    return x + (x * 0).sqrt()


def masked_row(x):
    return x.masked_fill(ROW, -INF).softmax(-1)


def masked_diagonal(x):
    return x.masked_fill(EYE, -INF).softmax(-1)


def too_large(x):
    return (x.abs() + 1) * 300 * 300 / 90000


each_checkpoint = pytest.mark.parametrize("reentrant", [None, False, True])
each_precision = pytest.mark.parametrize("precision", PRECISIONS)


@each_checkpoint
@pytest.mark.parametrize("precision", FP16)
def test_an_activation_past_65504_is_an_overflow_that_fp32_cures(precision, reentrant):
    finding = examine(Net(too_large, reentrant), precision)
    assert where(finding) == ("overflow", "forward", "block", "mul")
    assert (finding.in_fp32, finding.bad_inputs, finding.bad_weights) == (False, [], [])
    assert "fp16 ends at 65504" in str(finding) and "use bf16" in str(finding)


@each_checkpoint
@each_precision
def test_a_mask_over_a_whole_row_is_found_at_the_softmax(precision, reentrant):
    finding = examine(Net(masked_row, reentrant), precision)
    assert where(finding) == ("mask", "forward", "block", "softmax")
    assert finding.in_fp32 and "whole row of -inf, from masked_fill" in str(finding)


@each_checkpoint
@each_precision
def test_the_root_of_zero_is_found_in_backward_with_the_line_of_its_forward(precision, reentrant):
    finding = examine(Net(root_of_zero, reentrant), precision)
    assert where(finding) == ("undefined", "backward", "block", "SqrtBackward0")
    assert finding.line == f"{__file__}:{inspect.getsourcelines(root_of_zero)[1] + 1}"
    assert finding.in_fp32 and "return x + (x * 0).sqrt()" in str(finding)


@each_checkpoint
@each_precision
def test_a_nan_in_the_data_is_laid_at_the_batch(precision, reentrant):
    batch = torch.randn(3, 4)
    batch[1, 2] = NAN
    finding = examine(Net(reentrant=reentrant), precision, as_input(batch, precision))
    assert where(finding)[:3] == ("batch", "forward", "stem")
    assert (finding.bad_inputs, finding.bad_weights, finding.in_fp32) == (["batch"], [], True)


@each_checkpoint
@each_precision
def test_a_nan_weight_is_named(precision, reentrant):
    model = Net(reentrant=reentrant)
    model.block.second.weight.data[0, 1] = NAN
    finding = examine(model, precision)
    assert where(finding)[:3] == ("weight", "forward", "block.second")
    assert (finding.bad_inputs, finding.bad_weights) == ([], ["block.second.weight"])


@each_checkpoint
@each_precision
def test_a_mask_that_the_softmax_removes_is_no_fault(precision, reentrant):
    finding = examine(Net(masked_diagonal, reentrant), precision)
    assert where(finding) == (None, None, None, None)
    assert str(finding).startswith("No fault")


@pytest.mark.parametrize(
    "harmless",
    [
        masked_diagonal,
        lambda x: (x + torch.zeros(3, 4).masked_fill_(EYE, -INF)).log_softmax(-1).exp(),
        lambda x: (x + (~EYE).float().log()).softmax(-1),
        lambda x: torch.where(EYE, -INF, x).clamp(min=-5),
        lambda x: x.masked_fill(EYE, INF).amin(-1, keepdim=True) + x,
        lambda x: x + (torch.zeros(4) / 0).nan_to_num(),
        lambda x: x + torch.empty(3, 4).fill_(NAN).copy_(x),
    ],
)
def test_what_is_harmless_takes_no_blame_for_a_later_fault(harmless):
    assert not examine(Net(harmless))
    finding = examine(Net(lambda x: (harmless(x) - 50).log()))
    assert where(finding) == ("undefined", "forward", "block", "log")


@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_beside_a_mask_is_not_the_masks_doing(fused):
    mask = torch.full((3, 3), -INF).triu(1)

    def attention(x):
        q = (x.abs() + 1)[None] * 1e20
        if fused:
            return F.scaled_dot_product_attention(q[None], q[None], x[None, None], mask)[0, 0]
        return torch.baddbmm(mask, q, q.mT).softmax(-1)[0] @ x

    assert where(examine(Net(attention)))[:3] == ("overflow", "forward", "block")


def test_masked_logits_are_a_fault_only_if_the_target_is_among_them():
    def examined(targets):
        model = Block(torch.tanh)
        return examine(model, loss_fn=lambda x: F.cross_entropy(model(x).masked_fill(EYE, -INF), targets))

    assert not examined(torch.tensor([1, 2, 3]))
    finding = examined(torch.tensor([1, 1, 3]))
    assert where(finding) == ("mask", "forward", None, "nll_loss_forward")
    assert "a target is among the masked classes" in str(finding)


def test_a_mask_that_reaches_the_loss_is_traced_to_where_it_was_written():
    model = Block(torch.tanh)
    finding = examine(model, loss_fn=lambda x: model(x).masked_fill(EYE, -INF).sum())
    assert where(finding) == ("mask", "forward", None, "masked_fill")


def test_a_mask_in_the_batch_or_in_a_buffer_is_named_as_the_source_of_an_empty_row():
    model, mask = Block(torch.tanh), torch.zeros(3, 4).masked_fill(ROW, -INF)
    batch = {"x": torch.randn(3, 4), "mask": mask}
    finding = examine(model, None, batch, lambda b: (model(b["x"]) + b["mask"]).softmax(-1).std())
    assert finding.cause == "mask" and "from batch['mask']" in str(finding)
    model.first.register_buffer("mask", mask)
    finding = examine(model, loss_fn=lambda x: (model(x) + model.first.mask).softmax(-1).std())
    assert finding.cause == "mask" and "from first.mask" in str(finding)


def test_a_finite_forward_pass_with_a_bad_loss_points_at_the_loss_function():
    model = Net()
    finding = examine(model, loss_fn=lambda x: F.cross_entropy(model(x), torch.full((3,), -100)))
    assert where(finding) == ("undefined", "forward", None, "nll_loss_forward")
    assert "of the loss function" in str(finding)


def test_a_nan_that_where_hides_from_the_loss_is_found_in_the_forward_pass():
    finding = examine(Net(lambda x: torch.where(x > 9, (x - 9).sqrt(), x)))
    assert where(finding) == ("undefined", "forward", "block", "sqrt")
    assert "masking the result is too late" in str(finding)


def test_an_epsilon_that_fp16_rounds_away_is_told_from_a_missing_one():
    finding = examine(Net(lambda x: x * 0 / (x * 0 + 1e-12)), "fp16-true", loss_scale=None)
    assert (*where(finding), finding.in_fp32) == ("undefined", "forward", "block", "div", False)
    assert "epsilon away" in str(finding)


@pytest.mark.parametrize("precision", FP16)
@pytest.mark.parametrize(("accumulate", "safe"), [(1, 512), (4, 2048)])
def test_a_parameter_gradient_that_only_the_scale_overflows_gets_the_scale_that_fits(
    precision, accumulate, safe
):
    model = nn.Sequential(nn.Linear(1, 1))  # the weight's gradient is 100: 512 × 100 < 65504 < 1024 × 100
    stepper = descend(model, precision=precision, loss_scale=2**15, accumulate=accumulate)
    finding = diagnose(
        stepper, lambda x: model(x).float().sum(), as_input(torch.tensor([[100.0]]), precision)
    )
    assert where(finding) == ("loss scale", "backward", "0", "AddmmBackward0")
    assert (finding.safe_scale, finding.in_fp32, finding.culprits) == (safe, False, ["0.weight"])
    assert f"reaches {100 * 2**15 / accumulate:.5g}" in str(finding)


def test_a_scale_that_an_fp16_loss_cannot_hold_is_named():
    model = Net()
    finding = examine(model, "fp16-true", loss_fn=lambda x: model(x).mean() / 100, loss_scale=2**16)
    assert (*where(finding)[:3], finding.safe_scale) == ("loss scale", "backward", None, 2**15)
    assert "the loss scale reaches 65536" in str(finding)


def test_a_module_that_is_called_twice_says_which_call():
    model = Block(torch.tanh)
    finding = examine(model, "fp16-mixed", loss_fn=lambda x: model.first(model.first(x).float() * 1e7).sum())
    assert finding.module == "first" and "(Linear, call 2)" in str(finding)


def test_a_custom_function_is_found_by_its_name():
    class Steep(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2 + 1)
        backward = staticmethod(lambda ctx, gradient: gradient / 0)

    assert where(examine(Net(Steep.apply))) == ("undefined", "backward", "block", "SteepBackward")


def test_a_nan_from_outside_is_said_to_be_unknown():
    outside = torch.full((4,), NAN)
    assert where(examine(Net(lambda x: x + outside))) == ("unknown", "forward", "block", "add")


Pair = namedtuple("Pair", "x y")


@dataclasses.dataclass
class Sample:
    parts: list


def test_batches_and_outputs_may_be_any_containers():
    class Nested(Net):
        def forward(self, sample):
            x, y = sample.parts[0]["pair"]
            return {"out": (Sample([super().forward(x) - y]),)}

    model = Nested()
    batch = Sample([{"pair": Pair(torch.randn(3, 4), torch.full((3, 2), NAN))}, "text", torch.arange(3)])
    finding = examine(model, "bf16-mixed", batch, lambda b: model(b)["out"][0].parts[0].square().mean())
    assert where(finding) == ("batch", "forward", "", "sub")
    assert finding.bad_inputs == ["batch.parts[0]['pair'].y"]


def test_a_batch_may_be_an_object_of_any_class_and_refer_to_itself():
    model, batch = Net(), SimpleNamespace(x=torch.full((3, 4), NAN))
    batch.parent = batch
    assert examine(model, None, batch, lambda b: model.loss(b.x)).bad_inputs == ["batch.x"]


def test_bad_values_that_do_no_harm_are_listed_but_are_no_fault():
    model = nn.Embedding(3, 2, sparse=True)
    model.weight.data[2] = NAN
    finding = examine(model, None, torch.tensor([0, 1, 1]), lambda tokens: model(tokens).sum())
    assert not finding and finding.bad_weights == ["weight"] and "harmless here: weight" in str(finding)


def test_a_micro_batch_of_weight_zero_is_no_fault():
    model = Net()
    finding = diagnose(descend(model), lambda x: (model.loss(x), 0), torch.full((3, 4), NAN))
    assert not finding and "weight 0" in str(finding)


def test_a_gradient_that_the_users_own_hook_mends_is_no_fault():
    model = nn.Linear(4, 1, bias=False)
    model.weight.register_hook(lambda gradient: gradient.nan_to_num(0, 0, 0))
    assert not examine(model, loss_fn=lambda x: root_of_zero(model(x)).sum())


@pytest.mark.parametrize("kind", [surestep.SGD, torch.optim.SGD])
def test_the_fp32_rerun_uses_the_masters(kind):
    model = nn.Linear(1, 1, bias=False)
    model.weight.data.fill_(1 + 2**-12)  # which is 1 in fp16
    stepper = descend(model, kind, precision="fp16-true")
    finding = diagnose(stepper, lambda x: (model(x) - 1).log().sum(), torch.ones(1, 1).half())
    assert (finding.operation, finding.in_fp32) == ("log", False)


def test_the_fp32_rerun_overrules_the_users_own_autocast_and_casts():
    model = Net(lambda x: too_large(x.half()))

    def loss_fn(x):
        with torch.autocast("cpu", torch.float16):
            return model.loss(x)

    assert examine(model, loss_fn=loss_fn).in_fp32 is False


def test_a_model_that_refuses_fp32_is_still_diagnosed():
    def only_half(x):
        assert x.dtype == torch.float16
        return too_large(x)

    finding = examine(Net(only_half), "fp16-true")
    assert (finding.cause, finding.in_fp32) == ("overflow", None)
    assert "use bf16" in str(finding)


def test_a_gradient_penalty_is_traced_through_the_steppers_grad():
    model = Net(lambda x: x * 0)
    stepper = descend(model, precision="fp16-mixed", loss_scale=8)

    def loss_fn(x):
        with stepper.forward():
            (slope,) = stepper.grad(model(x).float().sum(), x, create_graph=True)
        return slope.square().sum().sqrt()

    finding = diagnose(stepper, loss_fn, torch.randn(3, 4, requires_grad=True))
    assert where(finding) == ("undefined", "backward", None, "SqrtBackward0")
    assert core_of(stepper).window.overflow is None


STEPS = [torch.tanh, masked_diagonal, lambda x: x.clone().relu_(), lambda x: F.dropout(x, 0.5), torch.neg]


@pytest.mark.slow
@given(st.lists(st.sampled_from(STEPS), max_size=4), st.sampled_from([root_of_zero, masked_row]), st.data())
def test_a_fault_is_found_in_whichever_layer_it_is_planted(steps, fault, data):
    at = data.draw(st.integers(0, len(steps)))
    model = nn.Sequential(*map(Block, [*steps[:at], fault, *steps[at:]]))
    assert examine(model, loss_fn=lambda x: model(x).square().mean()).module == str(at)


@pytest.mark.slow
@pytest.mark.parametrize("whole", [False, True])
def test_a_compiled_model_is_seen_through_and_not_compiled_again(whole):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    model = Net(root_of_zero)
    if whole:
        model = torch.compile(model, backend=backend, fullgraph=True)
    else:
        model.block.compile(backend=backend, fullgraph=True)
    try:
        model(torch.randn(3, 4))
        finding = examine(model, loss_fn=lambda x: model(x).square().mean())
    finally:
        torch.compiler.reset()
    assert where(finding) == ("undefined", "backward", "block", "SqrtBackward0") and len(graphs) == 1


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_transformers_model_with_padding_is_clean_until_a_layer_overflows(attention, checkpointing):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, attn_implementation=attention, use_cache=False, **sizes)
    model, tokens = transformers.LlamaForCausalLM(config), torch.randint(32, (2, 5))
    if checkpointing:
        model.gradient_checkpointing_enable()
    padding = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]])
    batch = transformers.BatchEncoding({"input_ids": tokens, "attention_mask": padding, "labels": tokens})
    assert not diagnose(descend(model, precision="fp16-true", loss_scale=8), lambda b: model(**b).loss, batch)
    model.model.layers[1].mlp.gate_proj.weight.data *= 1e4
    model.model.layers[1].mlp.up_proj.weight.data *= 1e4
    finding = examine(model, "fp16-true", batch, lambda b: model(**b).loss)
    assert (*where(finding), finding.in_fp32) == ("overflow", "forward", "model.layers.1.mlp", "mul", False)
    assert "  transformers/models/llama/modeling_llama.py:" in str(finding)


def test_bad_arguments_are_refused():
    model = Net()
    stepper, batch = descend(model), torch.randn(3, 4)
    with pytest.raises(ValueError, match="stepper: got a Net"):
        diagnose(model, model.loss, batch)
    with pytest.raises(ValueError, match="loss_fn: got a Tensor"):
        diagnose(stepper, batch, model.loss)
    with pytest.raises(ValueError, match=r"loss: got a torch.float32 tensor of shape \(3, 2\)"):
        diagnose(stepper, model, batch)


def test_an_overflow_from_the_scale_does_not_hide_a_fault_that_no_scale_cures():
    model = Net(root_of_zero)
    finding = diagnose(
        descend(model, precision="fp16-mixed", loss_scale=2**24), model.loss, torch.randn(3, 4)
    )
    assert finding.culprits == ["stem.weight", "stem.bias", "block.first.weight", "block.first.bias"]
    assert (*where(finding), finding.safe_scale) == ("undefined", "backward", "block", "SqrtBackward0", None)


def divergence(stepper, batches, loss_fn):
    with pytest.raises(surestep.DivergenceError) as caught:
        list(stepper.run(batches, loss_fn))
    return str(caught.value)


def test_run_names_the_micro_batch_at_fault_though_the_loader_draws_random_numbers_too():
    model, start = Net(), torch.get_rng_state()
    draws = [float(torch.rand(())) for _ in range(8)]
    torch.set_rng_state(start)
    loader = ({"x": torch.rand(()).expand(3, 4)} for _ in range(4))

    def loss_fn(batch):
        return model.loss(batch.pop("x")) + (torch.rand(()) - draws[5]).abs().log()

    text = divergence(descend(model, accumulate=4, max_skips=1), loader, loss_fn)
    assert "micro-batch 3 of 4" in text and "log has no finite value" in text and "it fails too" in text


def test_run_says_so_when_a_rerun_finds_nothing_or_fails():
    model, batches = Net(), [torch.randn(3, 4)]
    stepper, factors = descend(model, max_skips=1), [1.0, NAN]
    assert "No rerun" in divergence(stepper, batches, lambda x: model.loss(x) * factors.pop())
    factors = [NAN]
    assert "could not be rerun" in divergence(stepper, batches, lambda x: model.loss(x) * factors.pop())
