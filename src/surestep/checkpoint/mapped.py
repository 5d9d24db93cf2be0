"""Keeping a mapped checkpoint out of the process's memory, while its tensors are copied one by one."""

from __future__ import annotations

import ctypes
import mmap
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from surestep.common.containers import leaves
from surestep.kernels.memory import is_plain

_PAGE_OUT = 21  # Linux's MADV_PAGEOUT. It loses nothing: a page that is touched again is read again
_LEAST = 1 << 16  # bytes. Below this a system call costs more than it saves


class _PagingOut(TorchFunctionMode):
    """Sees the copies that modules and foreign optimizers make as well as ours."""

    def __init__(self, content: Any) -> None:
        super().__init__()
        found = (each for each in leaves(content) if isinstance(each, Tensor) and is_plain(each))
        self._mapped = {each.data_ptr(): each.nbytes for each in found if each.nbytes >= _LEAST}
        self._advise = ctypes.CDLL(None).madvise
        self._advise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func is Tensor.copy_ or func is Tensor.clone or func is Tensor.to:
            source = args[-1] if func is Tensor.copy_ else args[0]
            if source is not result and isinstance(source, Tensor) and is_plain(source) and source.is_cpu:
                self._page_out(source.data_ptr())
        return result

    def _page_out(self, address: int) -> None:
        if size := self._mapped.get(address):
            before = address % mmap.PAGESIZE
            self._advise(address - before, size + before, _PAGE_OUT)  # an old kernel refuses, harmlessly


def paging_out(content: Any) -> AbstractContextManager[Any]:
    """A block in which a tensor of `content` leaves memory once it has been copied."""
    return _PagingOut(content) if sys.platform == "linux" else nullcontext()
