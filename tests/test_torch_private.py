"""Each private name of torch's that surestep uses still does what it is used for."""

import warnings

import pytest
import torch
from support import parameter
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import surestep
from surestep import torch_private
from surestep.optim.base import Keeper


def test_running_norms_are_the_batch_and_instance_norms():
    for kind in nn.BatchNorm1d, nn.LazyBatchNorm2d, nn.SyncBatchNorm, nn.InstanceNorm3d:
        assert issubclass(kind, torch_private.RunningNorm)
    for kind in nn.LayerNorm, nn.GroupNorm, nn.RMSNorm:
        assert not issubclass(kind, torch_private.RunningNorm)


@pytest.mark.slow
def test_a_compiled_module_keeps_the_original_as_its_only_child():
    model = nn.Linear(1, 1)
    children = dict(torch.compile(model, backend="eager").named_children())
    assert children == {torch_private.COMPILED_CHILD: model}


def test_the_version_counts_writes_in_place():
    tensor = torch.zeros(1)
    before = torch_private.version(tensor)
    tensor.add(1)
    assert torch_private.version(tensor) == before
    tensor.add_(1)
    assert torch_private.version(tensor) > before


@pytest.mark.slow
def test_an_eager_function_is_not_traced():
    def probe(x):
        return x + torch.compiler.is_compiling()

    eager = torch_private.eager(probe)
    assert torch.compile(lambda x: (probe(x), eager(x)), backend="eager")(torch.zeros(())) == (1, 0)


def test_a_modules_registries_and_buffers_are_live_and_its_own():
    module = nn.Sequential(nn.BatchNorm1d(1))
    registries, buffers = torch_private.registries(module), torch_private.own_buffers(module)
    module.gain, module.head, module.count = parameter(), nn.Identity(), nn.Buffer(torch.zeros(()))
    assert {name for registry in registries for name in registry} == {"0", "gain", "head"}
    assert list(buffers) == ["count"]


@pytest.mark.parametrize("marked", [False, True])
def test_a_scheduler_warns_of_a_missing_step_unless_it_is_marked(marked):
    optimizer = torch.optim.SGD([parameter()])
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    if marked:
        torch_private.mark_stepped(optimizer)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        scheduler.step()
    assert bool(caught) != marked


def test_state_dict_hooks_are_found_in_the_order_that_they_run():
    optimizer = torch.optim.SGD([parameter()])
    optimizer.register_state_dict_pre_hook(min)
    optimizer.register_state_dict_pre_hook(max, prepend=True)
    optimizer.register_state_dict_post_hook(any)
    optimizer.register_load_state_dict_pre_hook(all)
    optimizer.register_load_state_dict_post_hook(len)
    assert torch_private.state_dict_hooks(optimizer) == ([max, min], [any])
    assert torch_private.load_state_dict_hooks(optimizer) == ([all], [len])


def watched(optimizer):
    return torch_private.step_is_watched(optimizer, Keeper.step)


@pytest.mark.parametrize("name", ["AdamW", "Adam", "SGD"])
def test_a_plain_step_is_not_watched_even_under_a_scheduler(name):
    optimizer = getattr(surestep, name)([parameter()])
    assert not watched(optimizer)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert not watched(optimizer)


@pytest.mark.parametrize(
    "watch",
    [
        lambda optimizer: optimizer.register_step_pre_hook(print),
        lambda optimizer: optimizer.register_step_post_hook(print),
        lambda _: register_optimizer_step_pre_hook(print),
        lambda _: register_optimizer_step_post_hook(print),
        lambda _: torch.autograd.profiler.profile(),
    ],
    ids=["pre hook", "post hook", "global pre hook", "global post hook", "profiler"],
)
def test_a_step_is_watched_for_as_long_as_a_hook_or_a_profiler_is_on(watch):
    optimizer = surestep.SGD([parameter()])
    with watch(optimizer):
        assert watched(optimizer)
    assert not watched(optimizer)


def test_a_step_that_a_subclass_or_a_patch_replaces_is_watched():
    class Logged(surestep.SGD):
        def step(self, closure=None):
            return super().step(closure)

    assert watched(Logged([parameter()]))
    optimizer = surestep.SGD([parameter()])
    optimizer.step = lambda step=optimizer.step: step()
    assert watched(optimizer)
