"""Optimizers: the fused ones, and masters for foreign ones."""

from surestep.optim.adam import Adam, AdamW
from surestep.optim.custom import CustomOptimizer
from surestep.optim.lamb import LAMB
from surestep.optim.lion import Lion
from surestep.optim.masters import MasterWeights
from surestep.optim.muon import Muon
from surestep.optim.rmsprop import RMSprop
from surestep.optim.sgd import SGD

__all__ = ["LAMB", "SGD", "Adam", "AdamW", "CustomOptimizer", "Lion", "MasterWeights", "Muon", "RMSprop"]
