"""YOLOv5's optimizer recipe, on a small conv net and scikit-learn's 8 × 8 digits.

Three groups with the decay scaled to the window, a loss that is summed over the window, a warm-up of
rate, momentum and accumulation, and an average of the weights for the test. Needs scikit-learn. Run it with
`python examples/yolov5_recipe.py`.
"""

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import surestep

EPOCHS, WARMUP_EPOCHS, BATCH_SIZE = 12, 3, 16
LR, FINAL_LR_FACTOR, WARMUP_BIAS_LR = 0.01, 0.01, 0.1
MOMENTUM, WARMUP_MOMENTUM = 0.937, 0.8
WEIGHT_DECAY = 5e-4


def digits() -> tuple[TensorDataset, TensorDataset]:
    images, labels = load_digits(return_X_y=True)
    parts = train_test_split(np.float32(images / 16), labels, test_size=0.25, stratify=labels, random_state=0)
    train_x, test_x, train_y, test_y = map(torch.from_numpy, parts)
    return TensorDataset(train_x, train_y), TensorDataset(test_x, test_y)


def conv(inputs: int, outputs: int, stride: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.SiLU()
    )


def set_schedule(stepper: surestep.Stepper, epoch: int, warmed: float) -> None:
    """`warmed` goes from 0 to 1 over the warm-up, in which the biases' rate falls and the others rise."""

    def ramp(start: float, end: float) -> float:
        return float(np.interp(warmed, [0, 1], [start, end]))

    lr = LR * (1 - (1 - FINAL_LR_FACTOR) * epoch / EPOCHS)
    stepper.accumulate = round(ramp(1, surestep.groups.nominal_accumulate(BATCH_SIZE)))
    for group in stepper.optimizers[0].param_groups:
        group["lr"] = ramp(WARMUP_BIAS_LR if group["name"] == "biases" else 0, lr)
        group["momentum"] = ramp(WARMUP_MOMENTUM, MOMENTUM)


def main() -> None:
    torch.manual_seed(0)
    train, test = digits()
    loader = DataLoader(train, BATCH_SIZE, shuffle=True)
    model = nn.Sequential(
        nn.Unflatten(1, (1, 8, 8)),
        conv(1, 16, stride=1),
        conv(16, 32, stride=2),
        conv(32, 64, stride=2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, 10),
    )

    groups = surestep.groups.yolov5(model, WEIGHT_DECAY, batch_size=BATCH_SIZE)
    optimizer = surestep.SGD(groups, lr=LR, momentum=MOMENTUM, nesterov=True)
    ema = surestep.EMA(0.9999, warmup="yolov5")
    stepper = surestep.Stepper(model, optimizer, reduction="sum", clip_norm=10.0, ema=ema)
    print(surestep.groups.describe(optimizer), end="\n\n")

    for epoch in range(EPOCHS):
        for index, (images, labels) in enumerate(loader):
            set_schedule(stepper, epoch, warmed=(epoch + index / len(loader)) / WARMUP_EPOCHS)
            with stepper.forward():
                loss = nn.functional.cross_entropy(model(images), labels)
            # The mean loss times its weight is the sum over the samples.
            if report := stepper.step(loss, weight=len(labels)):
                latest = report
        print(f"epoch {epoch + 1:2}, accumulate {stepper.accumulate}: {latest}")
    stepper.flush()

    model.eval()
    images, labels = test.tensors
    with stepper.use_ema(), torch.no_grad():
        accuracy = (model(images).argmax(1) == labels).float().mean()
    print(f"\ntest accuracy: {accuracy:.1%} of {len(labels)} digits")


if __name__ == "__main__":
    main()
