"""Optimizers: the fused ones, and masters for foreign ones."""

from surestep.optim.adam import Adam, AdamW
from surestep.optim.masters import MasterWeights
from surestep.optim.muon import Muon
from surestep.optim.sgd import SGD

__all__ = ["SGD", "Adam", "AdamW", "MasterWeights", "Muon"]
