"""Plants bad rows in a data set, trains on it, and prints the rows that quarantine found.

Run it with `python examples/find_the_bad_rows.py`.
"""

import logging
from collections import Counter

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import surestep

ROWS, EPOCHS = 1024, 6


def main():
    torch.manual_seed(0)
    logging.getLogger("surestep").setLevel(logging.ERROR)  # or each dropped batch is a warning
    features = torch.randn(ROWS, 8)
    targets = features[:, :1].sin() + features[:, 1:2] + 0.3 * torch.randn(ROWS, 1)
    features[[77, 600], 3] = torch.nan  # missing values
    targets[[123, 451, 908]] += 999  # a code for "unknown", taken for a number

    # Each batch carries the numbers of its rows, so that a guilty one can be traced.
    loader = DataLoader(TensorDataset(torch.arange(ROWS), features, targets), batch_size=8, shuffle=True)
    model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 1))
    optimizer = surestep.AdamW(model.parameters(), lr=3e-3)
    stepper = surestep.Stepper(model, optimizer, accumulate=4, clip_norm=1.0, spikes=True)
    blamed = Counter()

    def loss_fn(batch):
        _, x, y = batch
        return nn.functional.mse_loss(model(x), y), len(x)

    def quarantine(batch):
        blamed.update(batch[0].tolist())

    for epoch in range(1, EPOCHS + 1):
        reports = list(stepper.run(loader, loss_fn, quarantine=quarantine))
        applied, dropped = sum(each.applied for each in reports), sum(each.dropped for each in reports)
        print(f"epoch {epoch}: {applied} of {len(reports)} updates applied, {dropped} micro-batches dropped")

    # Shuffling gives a bad row new neighbours in each epoch, so only that row is blamed again and again.
    for row, times in sorted(blamed.items()):
        if times > EPOCHS / 2:
            fault = (
                "a feature is NaN" if features[row].isnan().any() else f"its target is {targets[row, 0]:.0f}"
            )
            print(f"row {row} was in {times} guilty micro-batches: {fault}")


if __name__ == "__main__":
    main()
