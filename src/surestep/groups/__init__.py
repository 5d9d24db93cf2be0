"""Parameter groups that hold every parameter of a model exactly once, for any torch optimizer."""

from surestep.groups.builders import no_decay, nominal_accumulate, yolov5
from surestep.groups.layers import layer_decay
from surestep.groups.matrices import muon
from surestep.groups.rules import Rule, from_rules
from surestep.groups.table import describe

__all__ = [
    "Rule",
    "describe",
    "from_rules",
    "layer_decay",
    "muon",
    "no_decay",
    "nominal_accumulate",
    "yolov5",
]
