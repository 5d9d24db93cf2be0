"""What `Stepper` adds to a whole ResNet-18 training iteration, over the bare loop with `guarded_step`.

Run as `python benchmarks/iteration.py`. It needs torchvision.
"""

import copy
import statistics
import time

import torch
import torchvision
from torch.nn.functional import cross_entropy

import surestep

BATCH, SIDE, ROUNDS = 16, 64, 60  # small, so that the bookkeeping has little to hide behind


def loops(model, images, labels):
    bare_model, stock_model = copy.deepcopy(model), copy.deepcopy(model)
    optimizer = surestep.AdamW(bare_model.parameters())
    fused = torch.optim.AdamW(stock_model.parameters(), fused=True)
    stepper = surestep.Stepper(model, surestep.AdamW(model.parameters()), clip_norm=1.0)

    def with_stepper():
        with stepper.forward():
            loss = cross_entropy(model(images), labels)
        stepper.step(loss, weight=len(labels))

    def bare():
        cross_entropy(bare_model(images), labels).backward()
        surestep.guarded_step(optimizer, clip_norm=1.0)
        optimizer.zero_grad()

    def stock():
        cross_entropy(stock_model(images), labels).backward()
        torch.nn.utils.clip_grad_norm_(stock_model.parameters(), 1.0)
        fused.step()
        fused.zero_grad()

    return {"Stepper": with_stepper, "guarded_step": bare, "torch, fused": stock}


def main():
    torch.manual_seed(0)
    images, labels = torch.randn(BATCH, 3, SIDE, SIDE), torch.randint(1000, (BATCH,))
    contenders = list(loops(torchvision.models.resnet18(), images, labels).items())
    times = {name: [] for name, _ in contenders}
    for turn in range(3 + ROUNDS):
        for name, iterate in contenders[turn % 3 :] + contenders[: turn % 3]:
            start = time.perf_counter()
            iterate()
            times[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(seconds[3:]) for name, seconds in times.items()}
    for name, median in medians.items():
        print(f"{name:14}{1000 * median:8.1f} ms{median / medians['guarded_step'] - 1:+8.1%}")


if __name__ == "__main__":
    main()
