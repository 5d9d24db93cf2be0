"""One strict stand-in for an accelerator. It uses the cpu back end's kernels, so that results compare.

Inside `accelerator()`:

- each decision reaches the host one update late;
- each gradient is an alias of a static buffer, which the next forward or backward pass overwrites;
- an object collective outside a device guard fails;
- a comm hook that frees memory which it did not allocate fails.

The tests in `MAIN` run a second time under it, on their ranks too. With `--stand-in`, any test does.
"""

import os
from collections.abc import Mapping
from contextlib import ExitStack, contextmanager

import pytest
import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils._python_dispatch import _disable_current_modes

from surestep.kernels import choice
from surestep.training.engines.buckets import Buckets
from tests.support.fake_gpu import caller

MAIN = {
    "training": ["test_cases", "test_schedulers", "test_skips", "test_window"],
    "engines": ["test_ddp", "test_every_engine"],
    "integrations": [
        "test_lightning",
        "test_lightning_ranks",
        "test_transformers",
        "test_transformers_ranks",
    ],
}

_entered = []


def active():
    return bool(_entered)


@contextmanager
def accelerator():
    with ExitStack() as stack:
        if not _entered:
            patch = stack.enter_context(pytest.MonkeyPatch.context())
            for part in _defer, _guard_objects, _watch_comm_hooks:
                part(patch)
            stack.enter_context(_StaticBuffers(patch).overwritten_by_forward())
        _entered.append(None)
        stack.callback(_entered.pop)
        yield


def _defer(patch):
    patch.setenv("SURESTEP_BACKEND", "cpu")
    for backend in choice.REFERENCE, choice.backend_for(torch.device("cpu")):
        patch.setattr(backend, "defers", True)


def _guard_objects(patch):
    """NCCL sends an object's bytes from the current device, which is card 0 on every rank by default."""
    guards = []

    @contextmanager
    def device_index(index):
        guards.append(index)
        try:
            yield
        finally:
            guards.pop()

    def device_for_objects(group=None):
        assert guards or not caller().startswith("surestep."), "an object collective outside a device guard"
        return "cpu"

    patch.setattr(torch.accelerator, "device_index", device_index)
    patch.setattr(torch.distributed.distributed_c10d, "_get_object_coll_device", device_for_objects)


def _watch_comm_hooks(patch):
    """The hook may run on another stream than the one that allocated a sum, and would reuse its memory."""
    hook = Buckets.__call__

    def watched(self, state, bucket):
        reachable = [self, [param.grad for param in bucket.parameters()]]
        before = [StorageWeakRef(each.untyped_storage()) for each in _tensors_in(reachable, set())]
        del reachable
        future = hook(self, state, bucket)
        assert not any(each.expired() for each in before), "a comm hook freed memory that it did not allocate"
        return future

    patch.setattr(Buckets, "__call__", watched)


def _tensors_in(value, seen):
    """The dense tensors that can be reached through containers and surestep's own objects."""
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, Tensor):
        yield from [value] if value.layout == torch.strided else []
    elif isinstance(value, (Mapping, list, tuple)):
        for member in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(member, seen)
    elif type(value).__module__.startswith("surestep."):
        yield from _tensors_in(getattr(value, "__dict__", ()), seen)


class _StaticBuffers:
    """Makes surestep's backward passes hand their gradients over as a graphed model does."""

    def __init__(self, patch):
        self._buffers, self._running, self._backward = [], False, torch.autograd.backward
        patch.setattr(torch.autograd, "backward", self.backward)

    def overwritten_by_forward(self):
        return register_module_forward_pre_hook(self._overwrite)

    def _overwrite(self, *_):
        with _disable_current_modes():
            while self._buffers and not self._running:
                self._buffers.pop().data.fill_(torch.nan)  # a replay bumps no version

    def backward(self, loss, *arguments, **options):
        if self._running or not caller().startswith("surestep.training."):
            return self._backward(loss, *arguments, **options)
        self._overwrite()
        with ExitStack() as stack:
            for node in _accumulators(loss):
                stack.enter_context(node.register_prehook(self._hand_over))
            self._running = True
            stack.callback(setattr, self, "_running", False)
            return self._backward(loss, *arguments, **options)

    def _hand_over(self, gradients):
        (gradient,) = gradients
        if type(gradient) is not Tensor or gradient.layout != torch.strided or gradient.requires_grad:
            return None
        with _disable_current_modes():
            self._buffers.append(gradient.clone())
            return (self._buffers[-1].detach(),)


def _accumulators(loss):
    seen, waiting = {None}, [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [each for each, _ in node.next_functions]
            yield from [node] if hasattr(node, "variable") else []


# The plugin


def pytest_addoption(parser):
    parser.addoption(
        "--stand-in", action="store_true", help="run every test under the stand-in for a GPU too"
    )


def pytest_generate_tests(metafunc):
    if os.environ.get("SURESTEP_BACKEND") not in (None, "", "cpu"):
        return
    path = metafunc.definition.path
    if metafunc.config.getoption("--stand-in") or path.stem in MAIN.get(path.parent.name, ()):
        metafunc.parametrize("stand_in", [False, True], ids=["plain", "stand_in"], indirect=True)


def pytest_collection_modifyitems(config, items):
    """The stand-in has kernels of its own, so it needs no run for each back end."""

    def needless(item):
        given = item.callspec.params if hasattr(item, "callspec") else {}
        return given.get("stand_in") and (given.get("backend", "cpu") != "cpu" or "gpu" in item.fixturenames)

    config.hook.pytest_deselected(items=list(filter(needless, items)))
    items[:] = [item for item in items if not needless(item)]


@pytest.fixture(autouse=True)
def stand_in(request):
    with ExitStack() as stack:
        if getattr(request, "param", False):
            stack.enter_context(accelerator())
        yield
