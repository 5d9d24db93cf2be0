"""Tiny models and data for the real Transformers Trainer."""

import contextlib
import gc
import math
import os
import random
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import transformers
from accelerate import DistributedType
from accelerate.state import AcceleratorState, GradientState, PartialState
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from surestep.integrations.transformers import Trainer
from tests.support.ranks import whole

POISON = 31  # the token whose embedding comes out as NaN


@contextlib.contextmanager
def launched():
    """What torchrun would have set on a rank. Afterwards nothing is left of the host's global state."""
    variables = {"OMP_NUM_THREADS": "1"}
    if dist.is_initialized():
        rank, size = str(dist.get_rank()), str(dist.get_world_size())
        variables |= {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    seeds = random.getstate(), np.random.get_state()
    gc.freeze()  # every train() collects garbage, and would spend most of its time on lazily imported modules
    try:
        with mock.patch.dict(os.environ, variables):
            yield
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        random.setstate(seeds[0])
        np.random.set_state(seeds[1])


@contextlib.contextmanager
def launched_for_fsdp():
    """Accelerate takes up its FSDP plugin only on accelerators. This has it do the same on CPUs."""
    stock = AcceleratorState.__init__

    def init(state, *args, fsdp_plugin=None, **kwargs):
        stock(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            state.fsdp_plugin = fsdp_plugin
            state.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
            if state.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(state.mixed_precision)

    with launched(), mock.patch.object(AcceleratorState, "__init__", init):
        yield


class Point(nn.Module):
    """One weight. A row gives its gradient, and optionally a constant that is added to the loss."""

    def __init__(self, start=0.0, dtype=torch.float32):
        super().__init__()
        self.w = nn.Parameter(torch.full((1,), start, dtype=dtype))

    def forward(self, gradient, offset):
        return {"loss": (self.w.float() * gradient + offset).mean()}


def gradients(*values):
    """Rows for a `Point`. NaN spoils the loss and the gradient; None, the loss alone."""
    return [
        {"gradient": 1.0 if v is None else float(v), "offset": math.nan if v is None else 0.0} for v in values
    ]


def gpt(dtype=torch.float32, dropout=0.0):
    torch.manual_seed(0)
    drops = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    sizes = {"vocab_size": 32, "n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, **drops, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config).to(dtype)
    # The keys' bias has no effect. Its gradient is rounding error, of which Adafactor makes whole steps.
    model.transformer.h[0].attn.c_attn.bias.requires_grad_(False)
    model.transformer.wte.register_forward_hook(
        lambda _, inputs, output: output * torch.where(inputs[0] == POISON, math.nan, 1)[..., None].to(dtype)
    )
    return model


def sentences(count, poisoned=()):
    generator = torch.Generator().manual_seed(1)
    lengths = torch.randint(2, 16, (count,), generator=generator).tolist()
    rows = [torch.randint(POISON, (length,), generator=generator) for length in lengths]
    for at in poisoned:
        rows[at][0] = POISON
    return [{"input_ids": row} for row in rows]


def padded(rows):
    tokens = [row["input_ids"] for row in rows]
    labels = pad_sequence(tokens, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long(), "labels": labels}


def build(model, data, folder, kind=Trainer, given=(), **arguments):
    """A trainer that reads `data` in order and logs every update. `given` goes to its constructor."""
    defaults = {
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
        "save_strategy": "no",
        "logging_steps": 1,
        "num_train_epochs": 1,
        "train_sampling_strategy": "sequential",
    }
    args = transformers.TrainingArguments(output_dir=str(folder), **defaults | arguments)
    trainer = kind(model, args, train_dataset=data, **dict(given))
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def on_point(model, data, folder, **options):
    """Plain SGD at rate 1, one row at a time."""
    defaults = {
        "optim": "sgd",
        "learning_rate": 1.0,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "per_device_train_batch_size": 1,
    }
    return build(model, data, folder, **defaults | options)


def on_text(model, data, folder, given=(), **options):
    """AdamW with decay, warm-up and a clip that bites, in windows of three micro-batches of two rows."""
    defaults = {
        "learning_rate": 1e-2,
        "weight_decay": 0.1,
        "warmup_steps": 1,
        "max_grad_norm": 0.5,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 3,
    }
    return build(model, data, folder, given={"data_collator": padded, **dict(given)}, **defaults | options)


def trained(trainer, **options):
    trainer.train(**options)
    return trainer


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def weights(trainer):
    """From the masters, if there are any."""
    state = trainer.stepper.fp32_weights() if isinstance(trainer, Trainer) else trainer.model.state_dict()
    return torch.cat([whole(value).float().flatten() for value in state.values()])


def assert_same_run(ours, stock):
    for key in "loss", "grad_norm", "learning_rate":
        assert logged(ours, key)
        torch.testing.assert_close(logged(ours, key), logged(stock, key), rtol=1e-5, atol=0)
    assert (weights(ours) - weights(stock)).norm() / weights(stock).norm() < 1e-5
