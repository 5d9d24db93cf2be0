from functools import partial

import pytest
import torch

import surestep
from surestep.integrations.apex import optimizers as apex
from tests.support.card import compare, trained
from tests.support.custom import Layered


def over(kind, **options):
    return lambda model: kind(model.parameters(), **{"lr": 0.003} | options)


@pytest.mark.parametrize(
    ("kind", "options"),
    [(surestep.SGD, {"momentum": 0.9}), (surestep.LAMB, {"eps": 1e-3}), (surestep.RMSprop, {"eps": 1e-3})],
)
def test_our_rules(kind, options):
    compare(partial(trained, optimizer=over(kind, **options)))


def test_a_custom_optimizer():
    compare(partial(trained, optimizer=over(Layered), ema=0.5))


@pytest.mark.parametrize("products", ["fp32", None], ids=["in fp32", "as the device likes"])
def test_muon(products):
    def muon(model):
        return surestep.Muon(surestep.groups.muon(model, 0.1), lr=0.003, adam_eps=1e-3, ns_dtype=products)

    compare(partial(trained, optimizer=muon, ema=0.5), rough=products is None)


@pytest.mark.parametrize("precision", ["fp32", "bf16-weights"])
def test_a_foreign_optimizer(precision):
    optimizer = over(torch.optim.AdamW, eps=1e-3)
    compare(partial(trained, optimizer=optimizer, precision=precision), rough=precision != "fp32")


@pytest.mark.parametrize("name", sorted(set(apex.__all__) - {"FP16_Optimizer"}))
def test_apexs_optimizers(name):
    options = {"momentum": 0.9} if name.endswith("SGD") else {"e" if "Bert" in name else "eps": 1e-3}
    compare(partial(trained, optimizer=over(getattr(apex, name), **options)))
