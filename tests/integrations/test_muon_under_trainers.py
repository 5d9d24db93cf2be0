"""`surestep.Muon` in the real trainers makes the updates that it makes under their stock precision code."""

from functools import partial

import pytest
import torch
import transformers

import surestep
from surestep.integrations.transformers import Trainer
from tests.support import lightning, mmengine
from tests.support import transformers as hf

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings(lightning.ADVICE, "ignore:.*LeafSpec")]
close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)
OPTIONS = {"lr": 0.01, "ns_dtype": "fp32", "adam_eps": 1e-4}


def muon(model):
    return surestep.Muon(surestep.groups.muon(model, 0.1), **OPTIONS)


def test_lightning_accumulates_and_clips_before_the_momentum():
    class Net(lightning.Net):
        def configure_optimizers(self):
            return muon(self)

    options = {"accumulate_grad_batches": 3, "gradient_clip_val": 0.1}
    ours, stock = (lightning.fit(Net(), lightning.data(6), each, **options) for each in (None, "stock"))
    close(lightning.weights(ours), lightning.weights(stock))
    assert ours.optimizers[0].state[ours.lightning_module.layers[0].weight]["step"] == 2


def test_the_transformers_trainer_takes_it_as_its_optimizer(tmp_path):
    def run(kind):
        model = hf.gpt()
        given = {"optimizers": (muon(model), None)}
        return hf.trained(hf.on_text(model, hf.sentences(18), tmp_path, given, kind=kind))

    hf.assert_same_run(run(Trainer), run(transformers.Trainer))


def test_mmengine_builds_it_from_a_config(tmp_path):
    def run(wrapper):
        config = mmengine.adamw(wrapper, paramwise_cfg={"custom_keys": {"conv.weight": {"use_muon": True}}})
        config["optimizer"] = {"type": "surestep.Muon", "use_muon": False, **OPTIONS}
        return mmengine.train(tmp_path, mmengine.Net, mmengine.images(6), config, epochs=1)

    ours, stock = run(mmengine.OURS), run("OptimWrapper")
    close(mmengine.weights(ours), mmengine.weights(stock))
    state = ours.optim_wrapper.optimizer.state
    assert "momentum_buffer" in state[ours.model.conv.weight]
    assert "exp_avg" in state[ours.model.head.weight]
