"""Makes `import apex` find ours, and leaves what we do not have to a real Apex."""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

_SHIM, _FALLBACK = (str(Path(__file__).with_name(name)) for name in ("_shim", "_fallback"))

_NVIDIA = "adagrad", "adam", "lamb", "novograd", "sgd"
_ASCEND = "adadelta", "adam", "adamw", "lamb", "rmsprop", "rmsprop_tf", "sgd"

# Each of Apex's modules, parents first, and the one of ours that serves it.
_MODULES = {
    "apex": None,
    "apex.amp": "amp",
    "apex.amp.scaler": "_amp_state",
    "apex.contrib": None,
    "apex.contrib.clip_grad": "contrib.clip_grad",
    "apex.contrib.combine_tensors": "contrib.combine_tensors",
    "apex.contrib.optimizers": "contrib.optimizers",
    "apex.contrib.xentropy": "contrib.xentropy",
    "apex.fp16_utils": "fp16_utils",
    "apex.multi_tensor_apply": "multi_tensor_apply",
    "apex.normalization": "normalization",
    "apex.normalization.fused_layer_norm": "normalization",
    "apex.optimizers": "optimizers",
    **{f"apex.optimizers.fused_{name}": "optimizers" for name in _NVIDIA},
    **{f"apex.optimizers.npu_fused_{name}": "optimizers" for name in _ASCEND},
    "apex.optimizers.npu_fused_bert_adam": "optimizers.npu_fused_bert_adam",
    "apex.parallel": "parallel",
    "apex.parallel.distributed": "parallel",
    "apex.parallel.LARC": "_larc",
}


class _Facade(ModuleType):
    """Our names under one of Apex's. The real module is run only when another name is asked for."""

    def __init__(self, name: str, ours: str | None, real: ModuleSpec | None) -> None:
        super().__init__(name, "surestep's stand-in for Apex")
        self.__path__ = list(real.submodule_search_locations or ()) if real else []
        self.__spec__ = ModuleSpec(name, None, origin="surestep", is_package=True)
        self.__spec__.submodule_search_locations, self.__package__ = self.__path__, name
        self._real_spec = real
        self._real: ModuleType | None = None
        if ours is not None:
            module = import_module(f"{__package__}.{ours}")
            vars(self).update(
                {key: getattr(module, key) for key in module.__all__}, __all__=[*module.__all__]
            )

    def __getattr__(self, name: str) -> Any:
        missing = f"surestep's stand-in for {self.__name__} has no {name!r}"
        if name.startswith("__") or (spec := self._real_spec) is None:
            raise AttributeError(f"{missing}, and no real Apex supplies it")
        try:
            if PathFinder.find_spec(f"{self.__name__}.{name}", self.__path__):
                return import_module(f"{self.__name__}.{name}")
            return getattr(self._loaded(spec), name)
        except ImportError as error:
            raise AttributeError(f"{missing}, and the real one does not import: {error}") from error

    def _loaded(self, spec: ModuleSpec) -> ModuleType:
        if self._real is None:
            self._real = module_from_spec(spec)  # first, since its code may ask us for a name
            try:
                if spec.loader is not None:
                    spec.loader.exec_module(self._real)
            except BaseException:
                self._real = None
                raise
        return self._real


def install() -> None:
    """From now on `import apex` finds ours, also in processes that `multiprocessing` starts.

    Call it before anything imports Apex: a name that was bound earlier stays the real one's.
    """
    if isinstance(sys.modules.get("apex"), _Facade):
        return
    sys.modules.pop("apex", None)
    sys.path[:] = [entry for entry in sys.path if entry not in (_SHIM, _FALLBACK)]
    for name, ours in _MODULES.items():
        parent, _, child = name.rpartition(".")
        real = PathFinder.find_spec(name, sys.modules[parent].__path__) if parent else find_spec(name)
        if real and child == "multi_tensor_apply":  # the real Apex's kernels are launched through its own
            continue
        sys.modules[name] = _Facade(name, ours, real)
        if parent:
            setattr(sys.modules[parent], child, sys.modules[name])
    sys.path[:] = [_SHIM, *sys.path, _FALLBACK]
