"""The comm hook that averages DDP's buckets, the half ones in fp32 and together with the window's sums."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from surestep.common.dtypes import HALF
from surestep.optim.sums import NarrowSums, Sums
from surestep.training.engines.masking import zero_if


class _Wide(NamedTuple):
    """The fp32 twin of a half bucket. Its views become the sums, so that it takes no memory of its own."""

    members: list[int]
    flat: Tensor
    views: list[Tensor]


class Mask(NamedTuple):
    """For a pass whose own gradients reach the buckets alone, so that they can be left out."""

    dropped: Tensor
    earlier: dict[int, Tensor]  # what `.grad` held before the pass, by the `id` of the parameter
    reduced: set[int]  # the parameters whose bucket has been masked, and has had `earlier` added


def _mask(bucket: dist.GradBucket, mask: Mask) -> None:
    params, flat = bucket.parameters(), bucket.buffer()
    zero_if(mask.dropped, flat)
    mask.reduced.update(map(id, params))
    views, earlier = [], []
    for param, slot in zip(params, bucket.gradients(), strict=True) if mask.earlier else ():
        if (total := mask.earlier.get(id(param))) is not None:
            views.append(flat.as_strided(param.shape, param.stride(), slot.storage_offset()))
            earlier.append(total)
    if views:
        torch._foreach_add_(views, earlier)


def _twin(bucket: dist.GradBucket) -> _Wide:
    params, flat = bucket.parameters(), torch.empty_like(bucket.buffer(), dtype=torch.float32)
    # DDP lays a gradient out as `empty_like` does: as its parameter, unless that has gaps.
    views = [
        flat.as_strided(param.shape, torch.empty_like(param, device="meta").stride(), slot.storage_offset())
        for param, slot in zip(params, bucket.gradients(), strict=True)
    ]
    return _Wide(list(map(id, params)), flat, views)


class Buckets:
    """A wrapper takes one hook for good, so outside a stepper's backward pass this is DDP's plain mean."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self._twins: WeakKeyDictionary[Sums, dict[int, _Wide]] = WeakKeyDictionary()  # of each stepper
        self._sums: Sums | None = None
        self._futures: list[Future[Tensor]] = []
        self._widened: list[tuple[Tensor, bool]] = []  # and whether it had a sum before
        self._missed = False
        # The hook runs on the stream that DDP was built on, which may not be the one that allocated a sum.
        # If it freed one, the memory could be reused before its own stream had read it.
        self._replaced: list[object] = []
        self.mask: Mask | None = None

    def __call__(self, _: None, bucket: dist.GradBucket) -> Future[Tensor]:
        buffer = payload = bucket.buffer()
        narrow: Callable[[], None] | None = None
        if self.mask is not None and not buffer.is_sparse:
            _mask(bucket, self.mask)
        if self._sums is not None and buffer.dtype in HALF:
            if buffer.is_sparse:
                self._missed |= id(bucket.parameters()[0]) in self._sums.held
            elif isinstance(self._sums, NarrowSums):  # a twin that stayed would cost what they save
                twin = self._filled(_twin(bucket), bucket, self._sums)
                payload, narrow = twin.flat, partial(self._sums.put_all, bucket.parameters(), twin.views)
            else:
                payload = self._widen(bucket, self._sums)
        work = dist.all_reduce(payload.div_(self._group.size()), group=self._group, async_op=True)

        def finish(done: Future[list[Tensor]]) -> Tensor:
            (mean,) = done.value()  # which raises if the collective failed
            if narrow:
                narrow()
            return mean if payload is buffer else buffer

        future: Future[Tensor] = work.get_future().then(finish)
        if self._sums is not None:
            self._futures.append(future)
        return future

    @property
    def launched(self) -> bool:
        """Whether the pass has sent a bucket."""
        return bool(self._futures)

    def begin(self, sums: Sums) -> None:
        self._sums, self._futures, self._widened, self._missed = sums, [], [], False
        self._replaced = []

    def end(self, whole: bool) -> bool:
        """Whether the pass has averaged the window. If it was not `whole`, DDP has not waited for us."""
        sums, futures, widened = self._sums, self._futures, self._widened
        self.abandon()
        assert sums is not None
        for future in () if whole else futures:
            future.wait()
        for param, had_sum in widened:
            # The mean is in the sum. `.grad` only tells, by being None, that no rank has used the parameter.
            if param.grad is None and not had_sum and (whole or not sums.held[id(param)].any()):
                del sums.held[id(param)]
            param.grad = None
        self._replaced = []
        return whole and bool(futures) and not self._missed

    def abandon(self) -> None:
        self._sums, self._futures, self._widened = None, [], []

    def _widen(self, bucket: dist.GradBucket, sums: Sums) -> Tensor:
        params, twins = bucket.parameters(), self._twins.setdefault(sums, {})
        twin = twins.get(bucket.index())
        if twin is None or twin.members != list(map(id, params)):  # DDP has rebuilt its buckets
            self._replaced.append(twin)
            twin = twins[bucket.index()] = _twin(bucket)
        for param, view in zip(params, self._filled(twin, bucket, sums).views, strict=True):
            self._replaced.append(sums.adopt(param, view))
        return twin.flat

    def _filled(self, twin: _Wide, bucket: dist.GradBucket, sums: Sums) -> _Wide:
        """The twin, holding the bucket plus the sums."""
        params = bucket.parameters()
        earlier = [sums.held.get(id(param)) for param in params]
        if all(total is None for total in earlier):
            twin.flat.copy_(bucket.buffer())
        else:
            for view, total in zip(twin.views, earlier, strict=True):
                if total is not view:
                    view.copy_(view.new_zeros(()) if total is None else total)
            twin.flat.add_(bucket.buffer())
        self._widened += [(param, total is not None) for param, total in zip(params, earlier, strict=True)]
        return twin
