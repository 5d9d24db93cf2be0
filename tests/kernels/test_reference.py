"""What the reference back end promises besides its results: few operations, whatever the tensors' number."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import surestep
from tests.support.optimizers import ADAM, ADAMW, SGD
from tests.support.tensors import DTYPES, short


@pytest.fixture(autouse=True)
def reference(monkeypatch):
    monkeypatch.setenv("SURESTEP_BACKEND", "reference")


class Launches(TorchDispatchMode):
    """Counts the operations that would launch work on a device."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += not function.is_view and "empty" not in function.name()
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("dtype", DTYPES, ids=short)
@pytest.mark.parametrize("kind", [ADAMW, ADAM, SGD, SGD.variant()], ids=repr)
def test_the_operations_do_not_grow_with_the_number_of_tensors(kind, dtype):
    def launches(tensors):
        params = [nn.Parameter(torch.randn(3, 5, dtype=dtype)) for _ in range(tensors)]
        for param in params:
            param.grad = torch.randn_like(param)
        (optimizer := kind.make(params)).step()
        with Launches() as seen:
            assert surestep.guarded_step(optimizer, clip_norm=1.0, loss_scale=8).applied
        return seen.count

    assert launches(40) == launches(4) > 0


def test_one_written_weight_among_many_batches_wins_and_no_other_master_is_lost():
    sizes = 3, 0, 300_000, 5, 200_000, 100_000
    params = [nn.Parameter(torch.ones(size, dtype=torch.bfloat16)) for size in sizes]
    optimizer = surestep.SGD(params, lr=2**-12)
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step()
    params[4].data[7] = 2
    optimizer.step()
    masters = torch.cat([optimizer.state[param]["master"] for param in params])
    expected = torch.full_like(masters, 1 - 2**-11)
    expected[sum(sizes[:4]) + 7] = 2 - 2**-12
    assert torch.equal(masters, expected)


def test_culprits_are_found_among_tensors_that_share_one_operation():
    params = {f"p{size}": nn.Parameter(torch.zeros(size)) for size in (1, 0, 511, 512, 513, 300_000, 2)}
    for param in params.values():
        param.grad = torch.ones_like(param)
    params["p513"].grad[-1] = params["p2"].grad[0] = torch.nan
    assert surestep.guarded_step(surestep.SGD(params.items())).culprits == ["p513", "p2"]
