"""Pickles name the module of each class. This keeps those from earlier releases opening after a move."""

import sys

from surestep.optim import precision, sums

sys.modules.update({"surestep.precision": precision, "surestep.sums": sums})
