"""Undoing what a skipped window wrote to buffers other than norm layers': codebooks, queues, observers.

Nothing declares which buffers a forward pass writes, and most are constant. So each is copied once, and
counts as constant until it differs from its copy. From then on it is copied for every window. A write through
`.data` leaves no other trace, so the values are compared after windows 1, 2, 4, 8 and so on, and after skips.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from surestep.common.torch_private import own_buffers, version
from surestep.common.transfer import send
from surestep.kernels.choice import backend_for, partition
from surestep.kernels.records import Decision

_LARGE = 1 << 20  # elements. The copy of a larger constant is kept on the CPU
_EXACT = torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
_INEXACT = torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128

_is_written = attrgetter("written")


def _can_restore(buffer: Any) -> bool:
    return (
        type(buffer) is Tensor
        and buffer.layout == torch.strided
        and buffer.dtype in (*_EXACT, *_INEXACT)
        and not (buffer.is_meta or buffer.is_nested)
    )


def _version_of(buffer: Tensor) -> int:
    return -1 if buffer.is_inference() else version(buffer)  # an evaluation may assign one, and it has none


def _refuses_writes(buffer: Tensor) -> bool:
    return buffer.is_inference() or (0 in buffer.stride() and not buffer.is_contiguous())


def _settings(module: nn.Module) -> dict[str, Any]:
    plain = bool, int, float, str, type(None)
    return {key: value for key, value in vars(module).items() if type(value) in plain and key != "training"}


class _Buffer:
    """One buffer of one module, and its copy from before the window."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module, self.name = module, name
        self.written = False  # a pass has been seen to change its values
        self.keeps_infinity = False  # it holds infinities on purpose, as a mask or a running minimum does
        self.touched = False  # a pass in this window has replaced it, or moved its version
        self.touch_is_write = True  # not under DDP, which broadcasts constants too
        self.replaced = False
        self.copy: Tensor | None = None
        self.tensor: Any = None
        self._version: int | None = None
        self.changed()
        self.take_copy()

    def changed(self) -> bool:
        """Whether it has been replaced or written since the last call."""
        now: Any = own_buffers(self.module).get(self.name)
        if now is self.tensor and (self._version is None or _version_of(self.tensor) == self._version):
            return False
        self.replaced |= now is not self.tensor
        self.tensor, self._version = now, _version_of(now) if _can_restore(now) else None
        return True

    def fits(self) -> bool:
        """A buffer that changes its shape or dtype is a cache, and is left as it is."""
        tensor, copy = self.tensor, self.copy
        if self._version is None or copy is None:
            return False
        return (tensor.shape, tensor.dtype) == (copy.shape, copy.dtype)

    @torch.inference_mode(False)  # an evaluation may save or load, and the copy is written later
    def take_copy(self, keeping: Any = None) -> None:
        """`keeping(tensor)` picks the elements for which the earlier copy stays."""
        if self._version is None:
            self.copy = None
            return
        value = self.tensor.detach()
        if keeping and self.copy is not None and self.fits():
            value = torch.where(keeping(value), self.copy.to(value.device), value)
        if self.written or value.numel() <= _LARGE:
            self.copy = value.clone()
        else:  # large integers are most likely quantized weights, and cannot become NaN
            self.copy = None if value.dtype in _EXACT else value.to("cpu", copy=True)
        self.settings = _settings(self.module)
        self.replaced &= keeping == self.spoilt  # then a pass may have assigned it

    def spoilt(self, tensor: Tensor) -> Tensor:
        return tensor.isnan() if self.keeps_infinity else ~tensor.isfinite()

    def examine(self, decision: Tensor | None, copy_is_fresh: bool) -> None:
        """Find out whether a constant has been written. On a GPU this waits."""
        if self.copy is None or not self.fits():
            self.take_copy()
            return
        before = self.copy.to(self.tensor.device)
        if torch.equal(before, self.tensor) or ((before == self.tensor) | before.isnan()).all():
            self.touch_is_write &= not self.touched
            return
        applied = decision is not None and not Decision.read(decision).reason
        self.keeps_infinity = bool(before.isinf().any() or (applied and self.tensor.isinf().any()))
        self.written, self.copy = True, before
        exact = copy_is_fresh or (self.touched and self.touch_is_write)
        # With an attribute that changed too, such as `initialized`, the module would not write it again.
        if self.settings != _settings(self.module) or not exact:
            self.take_copy(self.spoilt)

    @torch.inference_mode(False)
    def make_writable(self, clones: dict[Tensor, Tensor]) -> None:
        """What a pass has assigned may be a view of the batch, or part of a graph. `clones` keeps ties."""
        if self.fits() and (self.replaced or _refuses_writes(self.tensor)):
            setattr(self.module, self.name, clones.setdefault(self.tensor, self.tensor.detach().clone()))
            self.changed()
            self.replaced = False
        if self.copy is None or not self.fits() or self.copy.device != self.tensor.device:
            self.take_copy()


def snapshot_buffers(places: Iterable[tuple[nn.Module, str]]) -> Callable[[], None]:
    """Returns a function that puts these buffers back as they are now. It never waits for a GPU."""
    found: list[tuple[nn.Module, str, Any]] = [(m, name, own_buffers(m).get(name)) for m, name in places]
    saved = [(module, name, now, now.detach().clone()) for module, name, now in found if _can_restore(now)]

    def put_back() -> None:
        pairs = []
        for module, name, buffer, copy in saved:
            now = own_buffers(module).get(name)
            if now is None or (now.shape, now.dtype) != (copy.shape, copy.dtype):  # a cache
                continue
            if now is not buffer:
                setattr(module, name, buffer)
            if not _refuses_writes(buffer):
                pairs.append((buffer.data, copy))  # through `.data`, or a graph that saved it would refuse it
        for _, rows in partition((copy.device, copy.dtype) for _, copy in pairs):
            torch._foreach_copy_([pairs[row][0] for row in rows], [pairs[row][1] for row in rows])

    return put_back


class OtherBuffers:
    def __init__(self) -> None:
        self._buffers: list[_Buffer] = []
        self._windows = 0
        self.may_overflow = False  # a pass in this window does not count, so its loss has gone unchecked
        self._fresh = False  # the constants were copied when this window opened
        self._loaded: Mapping[Tensor, Tensor] = {}  # copies from a checkpoint, whose model may come later

    def watch(self, model: nn.Module, but: Collection[tuple[nn.Module, str]]) -> None:
        self._model, self._but = model, but
        known = {(each.module, each.name): each for each in self._buffers}
        places = [(module, name) for module in model.modules() for name in own_buffers(module)]
        self._buffers = [known.get(place) or _Buffer(*place) for place in places if place not in but]

    def adopt_edits(self) -> None:
        """What was written outside a pass stays, but for a NaN."""
        for each in self._buffers:
            if each.changed() and each.tensor not in self._loaded:
                each.take_copy(Tensor.isnan)

    def open(self, heal: Tensor) -> None:
        """Called before a window's first forward pass, with a decision to apply."""
        self.restore(heal)  # another network's window may have run a NaN through these layers
        if not self._windows:
            for each in self._buffers:
                each.take_copy()
            self._fresh = True

    def note_writes(self, sure: bool = True) -> None:
        """Called after a pass. Unless `sure`, the user may have made the writes, and finite values stay."""
        self._loaded = {}
        for each in self._buffers:
            if each.changed():
                each.touched = True
                if not sure and not each.written and each.touch_is_write:
                    each.examine(None, copy_is_fresh=False)
            if not sure and each.written:  # also if it seems unchanged: `.data` leaves no trace
                each.take_copy(each.spoilt)

    def close(self, decision: Tensor, suspect: bool) -> None:
        """End the window. `suspect` says that it was skipped, or on a GPU that the last one was."""
        self._windows += 1
        scheduled = self._windows.bit_count() == 1
        self._examine(decision, everything=scheduled or suspect)
        self.restore(decision)
        self._fresh, self._loaded, self.may_overflow = False, {}, False
        for each in self._buffers:
            each.touched = False
        if scheduled:
            self.watch(self._model, self._but)  # a pass may register a buffer

    def find_writes(self) -> None:
        """Compare every constant with its copy now. On a GPU this waits."""
        self.adopt_edits()
        self._examine(None, everything=True)

    def _examine(self, decision: Tensor | None, everything: bool) -> None:
        for each in self._buffers:
            if not each.written and (everything or (each.touched and each.touch_is_write)):
                each.examine(decision, self._fresh)

    def restore(self, decision: Tensor) -> None:
        """Put the copies back after a skip, and otherwise only over what is spoilt. Then copy again."""
        if not (written := list(filter(_is_written, self._buffers))):
            return
        clones: dict[Tensor, Tensor] = {}
        for each in written:
            each.make_writable(clones)
        written = [each for each in written if each.copy is not None]
        kinds = ((each.tensor.device, each.tensor.dtype, each.keeps_infinity) for each in written)
        with torch.no_grad():
            for (device, _, keeps_infinity), members in partition(kinds):
                # Through `.data`, or a graph that is still to be run would refuse them.
                buffers = [written[at].tensor.data for at in members]
                copies: list[Any] = [written[at].copy for at in members]
                if keeps_infinity or not self.may_overflow:
                    skipped = send(decision, device)[0] != 0
                    for buffer, copy in zip(buffers, copies, strict=True):
                        torch.where(skipped | buffer.isnan(), copy, buffer, out=buffer)
                else:
                    backend_for(device).restore(buffers, copies, decision)
                torch._foreach_copy_(copies, buffers)

    def writable_by_passes(self) -> list[tuple[nn.Module, str]]:
        """Those that a pass has touched; and until the first comparison of values, all small ones."""
        unknown = not self._windows
        return [
            (each.module, each.name)
            for each in self._buffers
            if each.written or each.touched or (unknown and each.fits() and each.tensor.numel() <= _LARGE)
        ]

    def before_window(self) -> dict[Tensor, Tensor]:
        return {each.tensor: each.copy for each in self._buffers if each.copy is not None and each.fits()}

    def state(self) -> dict[Tensor, Tensor]:
        """For each buffer that passes write, what a skip would put back."""
        self.find_writes()
        return {e.tensor: e.copy.clone() for e in self._buffers if e.written and e.copy is not None}

    def load(self, state: Mapping[Tensor, Tensor], model_loaded: bool) -> None:
        self._windows, self._fresh, self._loaded = 0, False, {} if model_loaded else state
        for each in self._buffers:
            each.changed()
            each.written |= each.tensor in state
            each.take_copy()
            saved = state.get(each.tensor)
            if saved is not None and each.copy is not None and saved.shape == each.copy.shape:
                each.copy.copy_(saved)
                each.keeps_infinity |= bool(saved.isinf().any())
