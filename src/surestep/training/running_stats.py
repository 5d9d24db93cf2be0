"""Undoing what a skipped window wrote to buffers: norm layers' here, and the others in `buffers.py`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from surestep.common.torch_private import own_buffers, version
from surestep.kernels.choice import backend_for, partition
from surestep.kernels.records import Decision, Reason
from surestep.training.buffers import OtherBuffers, snapshot_buffers

_NAMES = "running_mean", "running_var", "num_batches_tracked"
_SKIP = torch.tensor(Decision(Reason.EMPTY), dtype=torch.float64, device="cpu")
_HEAL = torch.tensor(Decision(), dtype=torch.float64, device="cpu")


class RunningStats:
    """A copy of the statistics from before the window.

    `Stepper.forward` says when that moment is. Without it the first sign of a window is its backward pass,
    so a copy is also taken when the last window ends. The model gets no hook, since that would follow it
    into copies, pickles and compiled graphs.
    """

    def __init__(self) -> None:
        self.others = OtherBuffers()
        self._modules: list[nn.Module] = []
        self.buffers: list[Tensor] = []
        self.saved: list[Tensor] = []
        self._kinds: list[tuple[Any, list[int]]] = []
        self._versions: list[int] = []
        self._open = False
        self._awaiting_model = False  # `saved` was loaded, so the next edit is the model's own checkpoint

    def watch(self, model: nn.Module) -> None:
        self._modules = [
            module for module in model.modules() if own_buffers(module).get("running_var") is not None
        ]
        self._adopt_edits()
        self.others.watch(model, but={(module, name) for module in self._modules for name in _NAMES})

    def before_forward(self) -> None:
        self._adopt_edits()
        self.others.adopt_edits()
        if not self._open:
            self._restore(_HEAL)  # another network's window may have run a NaN through these layers
            self.others.open(_HEAL)
        self._open = True

    def before_backward(self) -> None:
        if not self._open:
            self._adopt_edits()
            self.others.note_writes(sure=False)
        self._open = True
        self.after_pass()

    def after_pass(self) -> None:
        """Don't mistake the pass's writes for the user's edits. Instance norms and compiled layers write."""
        self._versions, self._awaiting_model = self._versions_now() if self.buffers else [], False
        self.others.note_writes()

    def close(self, decision: Tensor, suspect: bool = False) -> None:
        """End the window: undo it, unless it was applied. With `suspect`, check constant buffers too."""
        self._adopt_edits()
        self.others.adopt_edits()
        self._restore(decision)
        self.others.close(decision, suspect)
        self._open = False

    def undo(self) -> None:
        self.close(_SKIP, suspect=True)

    def keep(self, applied: bool = True) -> None:
        """End the window, and keep what its passes wrote where that is finite."""
        if not applied:  # so nothing says that an infinity is there on purpose
            self.others.find_writes()
            self.others.may_overflow = True
        self.close(_HEAL)

    def _restore(self, decision: Tensor) -> None:
        if not self._kinds:
            return
        with torch.no_grad():
            for kind, members in self._kinds:
                buffers, saved = [self.buffers[at] for at in members], [self.saved[at] for at in members]
                backend_for(kind[0]).restore(buffers, saved, decision)
        self._save()

    def snapshot(self) -> Callable[[], None]:
        """Returns a function that takes back what the next pass writes to any buffer."""
        statistics = [(module, name) for module in self._modules for name in _NAMES]
        return snapshot_buffers([*statistics, *self.others.writable_by_passes()])

    def before_window(self) -> dict[Tensor, Tensor]:
        """The live copy of each buffer that has one. Unlike `state`, this never waits for a GPU."""
        self._adopt_edits()
        self.others.adopt_edits()
        return self.others.before_window() | dict(zip(self.buffers, self.saved, strict=True))

    def state(self) -> dict[Tensor, Tensor]:
        """For each buffer, what a skip would put back."""
        self._adopt_edits()
        return {buffer: saved.clone() for buffer, saved in zip(self.buffers, self.saved, strict=True)}

    @torch.no_grad()
    def load(self, state: Mapping[Tensor, Tensor], window_open: bool, model_loaded: bool) -> None:
        self._save()
        for buffer, saved in zip(self.buffers, self.saved, strict=True):
            saved.copy_(state[buffer])
        self._open, self._awaiting_model = window_open, not model_loaded

    def current(self) -> list[Tensor]:
        found = (buffers.get(name) for buffers in map(own_buffers, self._modules) for name in _NAMES)
        return [buffer for buffer in found if buffer is not None]

    def _in_place(self) -> bool:
        """Whether the layers still have the tensors that were copied. `.to()` gives them new ones."""
        current = self.current()
        return len(current) == len(self.buffers) and all(map(is_, current, self.buffers))

    def _versions_now(self) -> list[int]:
        # Batch norm's kernel does not count as a write, so these move only when the user edits them.
        return [version(buffer) for buffer in self.buffers if buffer.ndim]

    @torch.no_grad()
    def _save(self) -> None:
        if not self._in_place():
            self.buffers = self.current()
            self.saved = [torch.empty_like(buffer) for buffer in self.buffers]
            self._kinds = list(partition((buffer.device, buffer.dtype) for buffer in self.buffers))
        for _, members in self._kinds:  # foreach takes its fast path only within one dtype
            torch._foreach_copy_([self.saved[at] for at in members], [self.buffers[at] for at in members])
        self._versions, self._awaiting_model = self._versions_now(), False

    def _adopt_edits(self) -> None:
        """Statistics that were loaded since the copy win, but for what a forward pass has since spoilt."""
        if not (self._modules or self.buffers):
            return
        if self._in_place() and (self._awaiting_model or self._versions == self._versions_now()):
            return
        older = self.saved if not self._in_place() else [saved.clone() for saved in self.saved]
        self._save()
        if [t.shape for t in older] == [t.shape for t in self.saved]:
            for saved, old in zip(self.saved, older, strict=True):
                torch.where(saved.isfinite(), saved, old.to(saved), out=saved)
