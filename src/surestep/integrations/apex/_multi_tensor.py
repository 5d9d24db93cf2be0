"""`apex.multi_tensor_apply`, as in an Apex that was built without its CUDA kernels."""

from __future__ import annotations

from typing import Any, NoReturn

__all__ = ["multi_tensor_applier"]


class _Unavailable:
    available = False

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            "multi_tensor_applier launches Apex's own CUDA kernels, which surestep does not have; "
            "install Apex for them, or use torch's _foreach operations"
        )


multi_tensor_applier = _Unavailable()
