"""surestep inside mmengine. Importing this registers its classes, so a config needs only `custom_imports`."""

from surestep.integrations._extras import require

require("mmengine", extra="mmengine")

from mmengine.registry import HOOKS, OPTIM_WRAPPERS, OPTIMIZERS  # noqa: E402

from surestep import SGD as SurestepSGD  # noqa: E402
from surestep import Adam as SurestepAdam  # noqa: E402
from surestep import AdamW as SurestepAdamW  # noqa: E402
from surestep.host_api import OPTIMIZER_TYPES  # noqa: E402
from surestep.integrations.mmengine.constructor import YOLOv5OptimizerConstructor, register  # noqa: E402
from surestep.integrations.mmengine.hooks import CheckpointHook, EMAHook, ParamSchedulerHook  # noqa: E402
from surestep.integrations.mmengine.wrapper import SurestepOptimWrapper  # noqa: E402

__all__ = [
    "CheckpointHook",
    "ParamSchedulerHook",
    "SurestepAdam",
    "SurestepAdamW",
    "SurestepOptimWrapper",
    "SurestepSGD",
    "YOLOv5OptimizerConstructor",
]

for _optimizer in (SurestepAdamW, SurestepAdam, SurestepSGD):
    OPTIMIZERS.register_module(f"Surestep{_optimizer.__name__}", force=True, module=_optimizer)
for _name, _kind in OPTIMIZER_TYPES.items():
    if "." not in _name:  # mmengine finds the others by importing them
        OPTIMIZERS.register_module(_name, force=True, module=_kind)
OPTIM_WRAPPERS.register_module(force=True, module=SurestepOptimWrapper)
for _hook in (CheckpointHook, EMAHook, ParamSchedulerHook):
    HOOKS.register_module(force=True, module=_hook)
register()
