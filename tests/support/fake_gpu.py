"""Fakes for what `stand_in.accelerator()` cannot show. Each has one habit of a GPU, and works on a rank too.

    deferring()           only late decisions, on the reference back end: for a test with buffers of its own
    unreadable()          a device whose tensors the host cannot read; `Crossings` checks the copies to it
    recording_launches()  the gpu back end, with its launches listed and not run
    capturing()           a CUDA graph is being captured
    generators()          two devices with random number generators

The `no_waiting` fixture fails a test in which the host waits for the device, real or interpreted.
"""

import sys
from collections import deque
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from surestep.common import transfer
from surestep.kernels import choice, table

aten = torch.ops.aten


@contextmanager
def deferring():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SURESTEP_BACKEND", "reference")
        patch.setattr(choice.REFERENCE, "defers", True)
        yield


@contextmanager
def recording_launches(device):
    """Yields a list, which gets each kernel that is launched on `device`, with its arguments."""
    pytest.importorskip("triton")
    from surestep.kernels import gpu

    kernels, launched = gpu.GPU(device), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpu.Kernel, "launch", lambda kernel, _, __, *given: launched.append((kernel, given)))
        if device == "cpu":
            patch.setattr(gpu, "INTERPRETED", True)  # or it would refuse CPU tensors
        patch.setattr(choice, "_load", lambda *_: kernels)
        patch.setattr(choice, "_recent", deque())
        yield launched


@contextmanager
def unreadable():
    """Yields the meta device. Unlike the interpreter, it can tell the host's tensors from its own."""
    with recording_launches("meta") as launched, pytest.MonkeyPatch.context() as patch:
        patch.setattr(table, "address_of", id)
        patch.setattr(transfer.Readback, "arrival", lambda self: torch.zeros(self._values.shape))
        yield torch.device("meta")
    assert all(each.is_meta for _, arguments in launched for each in arguments if isinstance(each, Tensor))


@contextmanager
def capturing():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        yield


@contextmanager
def generators(started=True):
    """Yields the devices' generators, which are two of the CPU's."""
    both = [torch.Generator().manual_seed(seed) for seed in (1, 2)]
    cuda = SimpleNamespace(
        device_count=lambda: 2,
        is_initialized=lambda: started,
        get_rng_state=lambda device: both[device.index].get_state(),
        set_rng_state=lambda state, device: both[device.index].set_state(state),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
        patch.setattr(torch, "get_device_module", lambda _: cuda)
        yield both


# Checks that the host does not wait


def caller():
    """The module that called the caller, looking through torch's own frames."""
    frame = sys._getframe(2)
    while frame.f_globals["__name__"].partition(".")[0] == "torch":
        frame = frame.f_back
    return frame.f_globals["__name__"]


class Reads(TorchDispatchMode):
    """Operations whose result the host needs at once: `item`, `bool`, `float`, a mask as an index."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        masked = func is aten.index.Tensor and any(i is not None and i.dtype == torch.bool for i in args[1])
        reading = (
            aten._local_scalar_dense,
            aten.item,
            aten.is_nonzero,
            aten.nonzero,
            aten.equal,
            aten.allclose,
        )
        if masked or func.overloadpacket in reading:
            raise RuntimeError(f"{func} is synchronizing")
        return func(*args, **kwargs or {})


class Copies(TorchFunctionMode):
    """Blocking copies, either way. Only `transfer` may cross between the host and the device."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        to_host = func is Tensor.to and any(
            isinstance(a, str) and a == "cpu" for a in (*args, *kwargs.values())
        )
        to_device = func is Tensor.new_tensor or (func is torch.tensor and "device" in kwargs)
        crossing = to_host or to_device or func in (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.cpu)
        if crossing and caller() != transfer.__name__:
            raise RuntimeError(f"{func.__name__} is synchronizing")
        return func(*args, **kwargs)


@contextmanager
def syncing(mode):
    """On a GPU, torch itself can tell of a wait."""
    if not torch.cuda.is_available():
        yield
        return
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@pytest.fixture
def no_waiting(gpu, monkeypatch):
    """A context in which the host may wait only for a copy that was queued before it began."""
    queued, start, arrival = [], transfer.Readback.__init__, transfer.Readback.arrival

    def noted_start(self, *arguments):
        if caller() != transfer.__name__:  # `fetch` reads what is already finished
            queued.append(self)
        start(self, *arguments)

    @contextmanager
    def context():
        def checked_arrival(self):
            if self in queued[earlier:]:
                raise RuntimeError("reading the update that was just queued is synchronizing")
            with syncing("default"):
                return arrival(self)

        earlier = len(queued)
        with monkeypatch.context() as patch:
            patch.setattr(transfer.Readback, "arrival", checked_arrival)
            if gpu.type == "cpu":
                with Reads(), Copies():
                    yield
            else:
                with syncing("error"):
                    yield

    monkeypatch.setattr(transfer.Readback, "__init__", noted_start)
    return context


class Crossings(TorchDispatchMode):
    """Only `transfer` may mix devices in one operation."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        devices = {leaf.device for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, Tensor)}
        assert len(devices) < 2 or caller() == transfer.__name__, f"{func} mixes devices"
        return result
