"""Other people's optimizers, and a run that every one of them has to repeat under surestep.

The gradients are dictated, and exact in every dtype. So any difference from the stock loop is surestep's.
"""

import functools
import importlib
import math

import numpy as np
import torch
from torch import nn

LIBRARIES = {
    "torch": "torch.optim",
    "timm": "timm.optim",
    "Transformers": "transformers.optimization",
    "schedulefree": "schedulefree",
    "pytorch-optimizer": "pytorch_optimizer",
    "bitsandbytes": "bitsandbytes.optim",
    "GaLore": "galore_torch",
}


def _cases(**names):
    return [f"{library.replace('_', '-')} {name}" for library, each in names.items() for name in each.split()]


WORKING = _cases(
    torch="ASGD Adadelta Adafactor Adagrad Adam AdamW Adamax Muon NAdam RAdam RMSprop Rprop SGD SparseAdam",
    timm="AdaBelief Adafactor AdafactorBigVision AdamP Adan Adopt LaProp Lamb Lars Lion Lookahead MADGRAD "
    "Mars Muon NAdamW NvNovoGrad RMSpropTF SGDP",
    Transformers="Adafactor",
    schedulefree="AdamWScheduleFree RAdamScheduleFree SGDScheduleFree",
    pytorch_optimizer="AdEMAMix AdaBound AdamMini Adan CAME DAdaptAdam Kron Lookahead Magma Muon OrthoGrad "
    "Prodigy Ranger Ranger21 SM3 SOAP SPAM SPlus SaRA ScheduleFreeAdamW ScheduleFreeWrapper Shampoo "
    "StableAdamW StableSPAM TRAC",
    bitsandbytes="AdEMAMix8bit Adam8bit AdamW32bit Lion8bit PagedAdamW8bit RMSprop8bit",
)
# They work too, but keep objects in their state, which only a pickle can hold.
WITH_OBJECTS = _cases(pytorch_optimizer="Conda ScalableShampoo", GaLore="GaLoreAdamW")
# They work only where each gradient keeps the graph that backward gave it.
SECOND_ORDER = _cases(timm="Adahessian", pytorch_optimizer="AdaHessian SophiaH")
REFUSED = _cases(
    torch="LBFGS",
    schedulefree="AdamWScheduleFreeClosure ScheduleFreeWrapper",
    pytorch_optimizer="AdaLOMO AliG LOMO LookSAM SAM SafeFP16Optimizer",
)
WRAPPERS = [case for case in WORKING if case.endswith(("Lookahead", "Magma", "OrthoGrad", "Wrapper", "TRAC"))]

_AROUND_ANOTHER = "Lookahead", "Magma", "OrthoGrad", "Wrapper", "TRAC", "FP16Optimizer"
_OPTIONS = {
    "torch SGD": {"momentum": 0.9},
    "timm Lookahead": {"k": 2},
    "Transformers Adafactor": {"relative_step": False},
    "pytorch-optimizer Lookahead": {"k": 2},
    "pytorch-optimizer LookSAM": {"base_optimizer": torch.optim.SGD},
    "pytorch-optimizer Ranger21": {"num_iterations": 20},
    "pytorch-optimizer SAM": {"base_optimizer": torch.optim.SGD},
    "pytorch-optimizer SaRA": {"threshold": 0.5},
    "pytorch-optimizer TRAC": {"s_prev": 0.1},
}
_GROUPS = {"pytorch-optimizer Muon": {"use_muon": True}}
_GROUPS["GaLore GaLoreAdamW"] = {"rank": 2, "update_proj_gap": 3, "scale": 1.0, "proj_type": "std"}


def make(case, model):
    """The optimizer, ready to step."""
    library, name = case.split()
    kind, options = getattr(importlib.import_module(LIBRARIES[library]), name), _OPTIONS.get(case, {})
    if name.endswith(_AROUND_ANOTHER):
        return kind(torch.optim.RMSprop(model.parameters(), lr=0.01, momentum=0.5), **options)
    if name in ("AdamMini", "LOMO", "AdaLOMO"):
        return kind(model, lr=0.01)
    options = {"min_8bit_size": 1} if library == "bitsandbytes" else options
    groups = [{"params": [param], **_GROUPS.get(case, {})} for param in model.parameters()]
    return kind(list(model.parameters()) if case in REFUSED else groups, lr=0.01, **options)


def in_train_mode(optimizer):
    if hasattr(optimizer, "train"):
        optimizer.train()
    return optimizer


def _eighths(seed, *shape):
    return torch.randint(1, 17, shape, generator=torch.Generator().manual_seed(seed)).sub(8.5).div(4)


class Tables(nn.Module):
    """Two matrices. A batch is a number, which picks their gradients; a negative one makes them infinite."""

    def __init__(self, case=""):
        super().__init__()
        self.tall, self.wide = nn.Parameter(_eighths(100, 6, 4)), nn.Parameter(_eighths(101, 4, 8))
        self.drift = 2 if case.endswith("TRAC") else 0  # it stands still unless gradients agree
        self.sparse = case.endswith("SparseAdam")

    def forward(self, batch):
        torch.default_generator.manual_seed(abs(int(batch)))  # some optimizers draw numbers
        np.random.seed(abs(int(batch)))
        loss = 0
        for param in self.tall, self.wide:
            rows = nn.functional.embedding(torch.arange(len(param)), param, sparse=self.sparse)
            loss = loss + (rows.float() * (_eighths(abs(int(batch)), *param.shape) + self.drift)).sum()
        return {"loss": loss * (math.inf if batch < 0 else 1)}


BATCHES = [1, 2, 3, 4, 5, -6, 7, 8, 9, 10, 11, 12]  # in windows of two, of which the third is skipped
SAVED_AFTER = 8


@functools.cache
def stock_weights(case, limit=None):
    """Of the plain fp32 loop, which never sees the bad window."""
    model = Tables(case)
    optimizer = in_train_mode(make(case, model))
    for window in zip(BATCHES[::2], BATCHES[1::2], strict=True):
        if min(window) > 0:
            optimizer.zero_grad()
            for batch in window:
                (model(batch)["loss"] / 2).backward()
            if limit:
                nn.utils.clip_grad_value_(model.parameters(), limit)
            optimizer.step()
    weights = model.state_dict()
    assert weights["wide"].isfinite().all() and not torch.equal(weights["wide"], Tables().wide)
    return dict(weights)
