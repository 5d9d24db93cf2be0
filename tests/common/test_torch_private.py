"""Each private name of torch's that surestep uses still does what it is used for."""

import warnings

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import surestep
from surestep.common import torch_private
from surestep.optim.base import MasterOptimizer
from tests.support.optimizers import every_optimizer
from tests.support.ranks import mine, on, wrap
from tests.support.steppers import Point
from tests.support.tensors import moves_storage, parameter


@on(2)
def test_a_module_can_find_the_ddp_that_is_calling_it():
    model, seen = wrap(nn.Linear(1, 1)), []
    model.module.register_forward_pre_hook(lambda *_: seen.append(torch_private.enclosing_ddp()))
    model(torch.ones(1)).backward()
    assert seen == [model] and torch_private.enclosing_ddp() is None


def test_data_parallel_copies_a_module_with_its_attributes():
    assert torch_private.REPLICATE in nn.parallel.replicate.__code__.co_names
    module = nn.Identity()
    module.mark = []
    replica = getattr(module, torch_private.REPLICATE)()
    assert replica is not module and replica.mark is module.mark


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
    replaced = torch_private.step_is_replaced(optimizer, MasterOptimizer.step)
    return replaced or torch_private.step_is_hooked(optimizer)


@every_optimizer
def test_a_plain_step_is_not_watched_even_under_a_scheduler(kind):
    optimizer = kind.ours([parameter()])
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


@on(2)
def test_ddp_tells_what_it_reduces_and_whether_it_has():
    plain = Point(a=0, b=0, frozen=0)
    plain.frozen.requires_grad_(False)
    model = wrap(plain)
    plain.frozen.requires_grad_(True)
    assert set(torch_private.reducer_parameters(model)) == {plain.a, plain.b}
    for synced in (True, False):
        clock = torch_private.reducer_clock(model)
        with torch.enable_grad() if synced else model.no_sync():
            model(a=1, b=1).backward()
        assert (clock != torch_private.reducer_clock(model)) == model.require_forward_param_sync == synced
        assert torch_private.synced_in_full(model)
    model(a=1).backward()
    assert not torch_private.synced_in_full(model)
    torch_private.reset_reducer(model)
    model(a=1, b=1).backward()
    assert torch_private.synced_in_full(model)


@on(2)
def test_a_hook_on_the_reducer_runs_and_is_not_taken_for_the_users():
    from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

    ours, users = wrap(Point()), wrap(Point())
    torch_private.hook_reducer(ours, noop_hook)
    users.register_comm_hook(None, noop_hook)
    assert (torch_private.has_comm_hook(ours), torch_private.has_comm_hook(users)) == (False, True)
    ours(mine(1, 3)).backward()
    assert ours.module.w.grad == mine(1, 3)


@on(2)
def test_a_static_graph_must_sync_its_first_pass_only():
    model = wrap(Point(), static_graph=True)
    assert torch_private.must_sync(model) and not torch_private.must_sync(wrap(Point()))
    model(1).backward()
    assert not torch_private.must_sync(model)


@on(2)
def test_fsdp2_shows_its_groups_and_a_dtensor_its_shard():
    model = wrap(Point(w=[1, 2, 3]), "fsdp2")
    (group,), param = torch_private.shard_groups(model), model.w
    assert group.sharded()[0] is param and group.mesh == param.device_mesh
    assert group.at_rest() and group.averages() and group.dtypes == {None}
    shard = torch_private.local_shard(param)
    assert shard.tolist() == mine([1, 2], [3]) and shard is torch_private.local_shard(param)
    twice = torch_private.shard_like(param, 2 * shard.detach().double())
    assert twice.dtype == torch.float64 and twice.full_tensor().tolist() == [2, 4, 6]
    model(1)
    assert not group.at_rest() and group.unsharded()[0] is model.w
    torch_private.reset_sharding(model)
    model.set_requires_gradient_sync(False)
    assert not group.averages()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_names_its_files(tmp_path):
    import torch.distributed.checkpoint as dcp

    dcp.save({"x": torch.ones(1)}, checkpoint_id=tmp_path / "inner", no_dist=True)
    index = dcp.FileSystemReader(tmp_path / "inner").read_metadata()
    (name,) = torch_private.stored_files(index, into="inner")
    assert name.startswith("inner/__0_") and (tmp_path / name).exists()


def test_a_callback_runs_when_every_gradient_has_arrived():
    a, b, seen = parameter(), parameter(), []
    loss = a + 2 * b
    loss.register_hook(lambda _: torch_private.after_backward(lambda: seen.append((a.grad, b.grad))))
    loss.backward()
    assert seen == [(1, 2)]


@moves_storage
def test_a_moved_storage_takes_its_aliases_along_and_keeps_its_memory_alive():
    param, memory = parameter([0.0, 0.0]), torch.arange(4.0)
    torch_private.move_storage(param.detach(), memory.untyped_storage()[8:16])
    memory += 1
    del memory
    assert param.tolist() == [3, 4]
