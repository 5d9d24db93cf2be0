"""Loops in the shapes of Apex's ImageNet and DCGAN examples, against the same loops in stock fp32 torch."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from surestep.integrations.apex import amp
from tests.support.apex import LEVELS, PAIRS, backward, fresh_amp, scales  # noqa: F401
from tests.support.steppers import flat

pytestmark = [pytest.mark.parametrize("level", LEVELS), pytest.mark.parametrize("name", PAIRS)]


def stock_backward(loss, optimizer, **options):
    loss.backward()


def classify(make, level=None, steps=12, **options):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(16, 3)
    model = nn.Sequential(*layers).to(memory_format=torch.channels_last)
    optimizer, start, losses = make(model.parameters()), flat(model.parameters()), []
    if level:
        model, optimizer = amp.initialize(model, optimizer, opt_level=level, **options)
    images, labels = torch.randn(12, 3, 4, 4), torch.arange(12) % 3
    for _ in range(steps):
        loss = F.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        (backward if level else stock_backward)(loss, optimizer)
        optimizer.step()
        losses.append(loss.item())
    return flat(model.parameters()) - start, losses


def gan(make, level=None, **options):
    torch.manual_seed(0)
    generator = nn.Sequential(nn.ConvTranspose2d(2, 4, 2, bias=False), nn.BatchNorm2d(4), nn.Tanh())
    critic = nn.Sequential(nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4), nn.Tanh(), nn.Conv2d(4, 1, 2))
    for_g, for_c = make(generator.parameters()), make(critic.parameters())
    start = flat([*generator.parameters(), *critic.parameters()])
    if level:
        [critic, generator], [for_c, for_g] = amp.initialize(
            [critic, generator], [for_c, for_g], opt_level=level, num_losses=3, **options
        )

    def learn(images, label, optimizer, loss_id):
        scores = critic(images).flatten()
        loss = F.binary_cross_entropy_with_logits(scores, torch.full_like(scores, label))
        (backward if level else stock_backward)(loss, optimizer, loss_id=loss_id)

    for _ in range(6):
        critic.zero_grad()
        learn(torch.rand(16, 4, 2, 2), 1, for_c, 0)
        fake = generator(torch.randn(16, 2, 1, 1))
        learn(fake.detach(), 0, for_c, 1)
        for_c.step()
        generator.zero_grad()
        learn(fake, 1, for_g, 2)
        for_g.step()
    return flat([*generator.parameters(), *critic.parameters()]) - start


def assert_moved_alike(found, expected, level):
    """fp16 keeps 11 bits of a weight near 1, whose whole move here is some 2^-4."""
    assert (found - expected).norm() / expected.norm() < (1e-4 if level == "O0" else 2**-5)


def test_one_model_trains_as_in_fp32(level, name):
    ours, theirs = PAIRS[name]
    assert_moved_alike(classify(ours, level, max_loss_scale=1024)[0], classify(theirs)[0], level)
    _, losses = classify(ours, level, steps=20)  # from the default scale, which may have to come down
    assert losses[-1] < losses[0] / 2


def test_two_models_and_three_losses_train_as_in_fp32(level, name):
    ours, theirs = PAIRS[name]
    assert_moved_alike(gan(ours, level, max_loss_scale=1024), gan(theirs), level)
    assert scales() == [1024 if level in ("O1", "O2") else 1] * 3
