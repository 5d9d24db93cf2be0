"""Apex's functions on lists of tensors, Ascend's combined tensors, and the internals that scripts use."""

import copy
import io
import math

import pytest
import torch
from torch import nn

from surestep.integrations.apex import amp, amp_C, apex_C, contrib, normalization
from surestep.integrations.apex.contrib.combine_tensors import (
    combine_npu,
    get_part_combined_tensor,
    is_combined_tensor_valid,
)
from surestep.integrations.apex.multi_tensor_apply import multi_tensor_applier as apply
from tests.support.apex import PAIRS, backward, fresh_amp, normed, point, scales, uncompiled, update  # noqa: F401
from tests.support.steppers import INF, flat
from tests.support.tensors import assert_same, full_values, moves_storage


def flag():
    return torch.zeros(1, dtype=torch.int32)


def test_the_norms_are_fp32_and_do_not_overflow_a_half():
    tensors, raised = [torch.full((9,), 40000.0).half(), torch.full((4, 4), 40000.0), torch.ones(0)], flag()
    total, each = apply(amp_C.multi_tensor_l2norm, raised, [tensors], True)
    assert_same([total, each], [torch.tensor([2e5]), torch.tensor([1.2e5, 1.6e5, 0])])
    assert [x.tolist() for x in apply(amp_C.multi_tensor_l2norm, raised, [[]], False)] == [[0], []]
    assert raised == 0


@pytest.mark.parametrize("bad", [None, INF, math.nan])
def test_scale_and_axpby_compute_in_fp32_and_flag_their_inputs(bad):
    x, y = [torch.tensor([2**-14, 1]).half()], [torch.tensor([1e30, bad or 0])]
    out, flags = [torch.empty(2)], [flag() for _ in range(5)]
    apply(amp_C.multi_tensor_scale, flags[0], [x, out], torch.tensor([2**-20]))
    assert out[0].tolist() == [2**-34, 2**-20]
    for raised, which in zip(flags[1:], (0, 1, -1), strict=False):
        apply(amp_C.multi_tensor_axpby, raised, [x, y, out], 2**20, 1e-30, which)
    assert out[0][0].item() == pytest.approx(65)
    apply(amp_C.multi_tensor_scale, flags[4], [y, y], 0.5)
    assert [each.item() for each in flags] == [0, 0, *[bad is not None] * 3]


def test_unflatten_gives_views_of_what_flatten_joined():
    tensors = [torch.arange(6.0).view(2, 3).T, torch.tensor(7.0)]
    parts = apex_C.unflatten(joined := apex_C.flatten(tensors), tensors)
    joined *= 2
    assert_same(parts, [2 * each for each in tensors])


@pytest.mark.parametrize("half_to_float", [False, True])
def test_xentropy_smooths_and_leaves_out_the_padding(half_to_float):
    logits, labels = torch.randn(4, 5).half().requires_grad_(), torch.tensor([1, 0, 4, 2])
    losses = contrib.xentropy.SoftmaxCrossEntropyLoss.apply(logits, labels, 0.1, 0, half_to_float)
    logs = logits.double().log_softmax(1)
    expected = (-0.9 * logs[range(4), labels] - 0.1 * logs.mean(1)) * (labels != 0)
    torch.testing.assert_close(losses, expected.to(torch.float32 if half_to_float else torch.float16))
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), logits) for each in (losses, expected)))


def test_the_layer_norm_function_takes_its_weights_before_its_shape():
    found = normalization.FusedLayerNormAffineFunction.apply(
        *torch.tensor([[1.0, 3], [2, 2], [5, 5]]), (2,), 3
    )
    assert found.tolist() == [4, 6]


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("gradient", [2, INF])
def test_a_script_may_unscale_check_and_move_the_scale_itself(level, gradient):
    """As NVIDIA's BERT does, to all-reduce once in fp16 after it has accumulated."""
    model, optimizer = point(level, max_loss_scale=64)
    optimizer._lazy_init_maybe_master_weights()
    optimizer._amp_stash.lazy_init_called = True
    scaler = amp._amp_state.loss_scalers[0]
    for each in gradient, 1:
        backward(model(each), optimizer, delay_overflow_check=True)
        gradients, scaler._overflow_buf = [param.grad for param in amp.master_params(optimizer)], flag()
        views = apex_C.unflatten(torch.empty(1, dtype=torch.float16), gradients)
        amp_C.multi_tensor_scale(65536, scaler._overflow_buf, [gradients, views], scaler.loss_scale())
        amp_C.multi_tensor_scale(65536, scaler._overflow_buf, [views, gradients], 1 / scaler.loss_scale())
        if not scaler.update_scale():
            optimizer.step()
        assert len(optimizer._amp_stash.all_fp32_from_fp16_params) == (level == "O2")
        model.zero_grad()
    assert (model.w.item(), scales(), scaler._unskipped) == (
        (-3, [64], 2) if gradient == 2 else (-1, [32], 1)
    )


@moves_storage
def test_combining_a_state_dict_moves_the_parameters_which_still_save_alone():
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Linear(300, 300)).to(memory_format=torch.channels_last)
    before, entries = copy.deepcopy(model.state_dict()), list(model.state_dict().values())
    combined = combine_npu(entries)
    combined *= 2
    assert_same(model.state_dict(), {key: 2 * value for key, value in before.items()})
    assert is_combined_tensor_valid(combined, entries) and not is_combined_tensor_valid(combined, [flag()])
    assert get_part_combined_tensor(combined, 1, 2).data_ptr() == combined.data_ptr() + 4
    torch.save(model[0].state_dict(), file := io.BytesIO())
    assert file.tell() < 10_000


def test_a_view_is_combined_without_its_base_and_mixed_dtypes_are_refused():
    base = torch.ones(4)
    combine_npu([view := base[:2]]).add_(1)
    assert view.tolist() == [2, 2] and base.tolist() == [1] * 4 and combine_npu([]) is None
    with pytest.raises(ValueError, match="float32 on cpu and"):
        combine_npu([base, flag()])


@moves_storage
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("name", ["SGD", "NpuFusedAdamW"])
def test_vectors_that_a_script_keeps_go_on_clipping_and_averaging(level, name):
    def run(combined):
        torch.manual_seed(0)
        model = normed()
        model.idle = nn.Parameter(torch.ones(3))
        optimizer = PAIRS[name][0](model.parameters())
        amp.initialize(model, optimizer, opt_level=level, loss_scale=8, combine_grad=True)
        used = [at for at, p in enumerate(model.parameters()) if p is not model.idle]
        used.sort(key=lambda at: list(model.parameters())[at].dtype == torch.float32)
        average = [torch.zeros(full_values(optimizer)[at].shape) for at in used]
        for step in range(3):
            optimizer.zero_grad(set_to_none=step != 1)
            for x in torch.randn(2, 5, 4):
                backward(model(x).square().sum(), optimizer)
            if combined and not step:
                gradients, masters = (
                    optimizer.get_optimizer_combined_grads(),
                    optimizer.get_optimizer_combined_params(),
                )
                averages = [
                    combine_npu(part) for part in ([average] if level == "O1" else [average[:3], average[3:]])
                ]
                count = sum(mask.sum() for mask in optimizer.get_optimizer_combined_grad_masks())
                assert count == len(flat(average))
            if not combined:
                gradients = [param.grad for param in model.parameters() if param.grad is not None]
            norm = flat(gradients).norm()
            for each in gradients:
                each /= norm
            optimizer.step()
            if not combined:
                averages, masters = average, [full_values(optimizer)[at] for at in used]
            for mean, master in zip(averages, masters, strict=True):
                mean.lerp_(master, 0.5)
        return average

    torch.testing.assert_close(run(True), run(False))


@moves_storage
def test_every_optimizer_gets_ascends_clip_and_the_models_vector():
    model, optimizer = point("O2", start=[1, 1], loss_scale=8)
    backward(model([3, 4]), optimizer, delay_unscale=True)
    assert optimizer.clip_optimizer_grad_norm_fused(2.5) == 5
    halves, others = optimizer.get_model_combined_params()
    optimizer.step()
    assert halves[:3].tolist() == [-0.5, -1, 0] and halves.dtype == torch.float16 and others is None
    assert optimizer.get_model_combined_params()[0] is halves


def test_an_optimizer_that_steps_ascends_internals_fails_clearly():
    class Own(torch.optim.SGD):
        def step(self):
            self._check_already_combined_params_and_grads()

    model, optimizer = point("O1", Own, loss_scale=1)
    with pytest.raises(RuntimeError, match="use its namesake"):
        update(model(1), optimizer)
