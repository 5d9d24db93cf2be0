"""Lightning's Trainer on two real ranks."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer

import surestep
from tests.support.lightning import Net, SaveAfter, Slope, data, fit, value, weights
from tests.support.ranks import assert_agreed, mine, on
from tests.support.steppers import NAN, assert_identical, flat

net = partial(Net, norm=torch.nn.LayerNorm)


@on(2)
def test_on_clean_data_it_equals_the_stock_trainer():
    batches, options = data(6, seed=dist.get_rank()), {"accumulate_grad_batches": 3, "gradient_clip_val": 0.1}
    found, wanted = (fit(net(torch.optim.AdamW), batches, plugin, **options) for plugin in (None, "stock"))
    torch.testing.assert_close(weights(found), weights(wanted), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("precision", [None, "bf16-true"])
@on(2)
def test_weights_short_windows_and_one_ranks_nan(precision):
    """The windows give (4 + 0 * 7) / 8 at rate 1, a skip, and 1 at rate 1/2."""
    batches = mine([(4, 1), (0, 1), 1, 1, 1], [(0, 3), (0, 3), NAN, 1, 1])
    assert value(fit(Slope(decay=0.5), batches, precision, accumulate_grad_batches=2)) == -0.5 - 0.5


@pytest.mark.parametrize(
    ("precision", "kind", "ddp"),
    [
        (None, torch.optim.AdamW, {}),
        ("bf16-weights", surestep.AdamW, {"find_unused_parameters": True}),
        ("bf16-weights", torch.optim.RAdam, {"gradient_as_bucket_view": True}),
    ],
)
@on(2)
def test_a_resume_inside_a_window_ends_as_the_uninterrupted_run(tmp_path, precision, kind, ddp):
    def run(**options):
        batches = data(8, sizes=mine((4, 2), (3,)), seed=dist.get_rank())
        options |= {"accumulate_grad_batches": 3, "gradient_clip_val": 0.5, "ddp": ddp}
        return fit(net(kind, weigh=True), batches, precision, **options)

    whole = run(callbacks=[SaveAfter(4, tmp_path / "open.ckpt")])
    assert_identical(weights(run(resume=tmp_path / "open.ckpt")), weights(whole))
    assert_agreed(flat(weights(whole).values()))


@on(2)
def test_zero_is_refused_by_name():
    with pytest.raises(ValueError, match="ZeroRedundancyOptimizer"):
        fit(Slope(kind=partial(ZeroRedundancyOptimizer, optimizer_class=surestep.SGD)), [1])
