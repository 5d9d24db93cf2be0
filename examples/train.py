"""A whole training loop: accumulation, bf16, a schedule, evaluation with the EMA, TensorBoard and resume.

Run as `python examples/train.py FOLDER`. Kill it at any moment, and run it again: it ends with the same bits.
It needs `pip install tensorboard torchdata`. docs/tutorial.md builds it step by step.
"""

import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils.data import TensorDataset
from torch.utils.tensorboard import SummaryWriter
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import RandomSampler

import surestep

UPDATES, EVERY = 200, 25


def forever(loader):
    while True:
        yield from loader


def main(folder):
    torch.manual_seed(0)
    points = torch.randn(1500, 16)
    labels = (points @ torch.randn(16, 4)).argmax(1)
    data, held_out = TensorDataset(points[:1000], labels[:1000]), (points[1000:], labels[1000:])
    # Two generators of its own: see "Resume" in the tutorial.
    sampler = RandomSampler(data, generator=torch.Generator().manual_seed(0))
    loader = StatefulDataLoader(data, batch_size=16, sampler=sampler, generator=torch.Generator())

    model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 4))
    optimizer = surestep.AdamW(surestep.groups.no_decay(model, 0.1))
    stepper = surestep.Stepper(
        model,
        optimizer,
        precision="bf16-weights",
        accumulate=4,
        clip_norm=1.0,
        scheduler=OneCycleLR(optimizer, max_lr=1e-2, total_steps=UPDATES),
        ema=surestep.EMA(0.99, warmup="timm"),
        spikes=True,
    )

    def loss_fn(batch):
        x, y = batch
        logits = model(x).float()
        stepper.log(accuracy=(logits.argmax(1) == y).float().mean())
        return cross_entropy(logits, y), len(y)

    def evaluate():
        model.eval()
        with stepper.use_ema(), torch.no_grad(), stepper.forward():
            loss, _ = loss_fn(held_out)
        model.train()
        return loss

    checkpoint = folder / "checkpoint.pt"
    if checkpoint.exists():
        loader.load_state_dict(surestep.load(checkpoint, stepper)["loader"])
        print(f"resumed after update {stepper.updates}")

    with (
        SummaryWriter(folder, purge_step=stepper.updates + 1) as writer,
        surestep.Recorder(stepper, folder / "run.jsonl", sinks=[writer]) as recorder,
    ):
        reports = stepper.run(forever(loader), loss_fn, quarantine=lambda _: print("dropped a batch"))
        while stepper.updates < UPDATES:
            report = next(reports)
            if report.applied and report.updates % EVERY == 0:
                print(report)
                recorder.log(val_loss=evaluate())
                surestep.save(checkpoint, stepper, extra={"loader": loader.state_dict()})

    surestep.export(folder / "model.safetensors", stepper, ema=True)
    print(f"held-out loss of the average: {evaluate():.3f}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "run"))
