"""Everything between the loss and the new weights in PyTorch training."""

from surestep import groups, moved  # noqa: F401
from surestep.config import build
from surestep.errors import CheckpointError, DivergenceError
from surestep.functions import diagnose, export, load, save
from surestep.insight.finding import Finding
from surestep.kernels.choice import backend
from surestep.loss_scale import DynamicLossScale
from surestep.optim import LAMB, SGD, Adam, AdamW, CustomOptimizer, Lion, MasterWeights, Muon, RMSprop
from surestep.optim.precision import cast
from surestep.recording.recorder import Recorder
from surestep.report import Outcome, Report
from surestep.stepper import Stepper
from surestep.training.ema import EMA
from surestep.training.spikes import SpikeGuard
from surestep.update.guard import guarded_step

__all__ = [
    "EMA",
    "LAMB",
    "SGD",
    "Adam",
    "AdamW",
    "CheckpointError",
    "CustomOptimizer",
    "DivergenceError",
    "DynamicLossScale",
    "Finding",
    "Lion",
    "MasterWeights",
    "Muon",
    "Outcome",
    "RMSprop",
    "Recorder",
    "Report",
    "SpikeGuard",
    "Stepper",
    "backend",
    "build",
    "cast",
    "diagnose",
    "export",
    "groups",
    "guarded_step",
    "load",
    "save",
]
