"""Any sequence of calls on a stepper, against a model of it in float64."""

import io
import math

import pytest
import torch
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

import surestep
from tests.support.signals import signal_at
from tests.support.steppers import Point

NAMES = "a", "b"
MOMENTUM, CLIP = 0.5, 6.0

# Small whole numbers and powers of two, so that half precision holds every gradient exactly.
gradients = st.fixed_dictionaries(dict.fromkeys(NAMES, st.sampled_from([-4, -1, 0, 2, 3, 8, 8, math.nan])))
weights = st.sampled_from([0, 1, 1, 2, 8, 1024])


class Counting(Point):
    def __init__(self):
        super().__init__(**dict.fromkeys(NAMES, 0))
        self.register_buffer("passes", torch.zeros(1))

    def forward(self, **slopes):
        self.passes += 1
        return super().forward(**slopes)


class Expected:
    """SGD with momentum and a clip, at a rate that falls with each applied update."""

    def __init__(self):
        self.values, self.momenta = dict.fromkeys(NAMES, 0.0), dict.fromkeys(NAMES, 0.0)
        self.window, self.updates, self.passes = [], 0, 0

    def flush(self):
        window, self.window = self.window, []
        counted = [(slopes, weight) for slopes, weight in window if weight]
        total, mean = sum(weight for _, weight in counted), {}
        for slopes, weight in counted:
            for name, slope in slopes.items():
                mean[name] = mean.get(name, 0.0) + slope * weight / total
        norm = math.hypot(*mean.values())
        if not counted or math.isnan(norm):
            return False
        for name, slope in mean.items():
            self.momenta[name] = MOMENTUM * self.momenta[name] + slope * min(1, CLIP / (norm + 1e-6))
            self.values[name] -= 0.9**self.updates * self.momenta[name]
        self.updates, self.passes = self.updates + 1, self.passes + len(window)
        return True


class Machine(RuleBasedStateMachine):
    folder = None

    @initialize(
        library=st.sampled_from([surestep, torch.optim]),
        precision=st.sampled_from(["fp32", "bf16-true", "fp16-true"]),
    )
    def start(self, library, precision):
        self.library, self.precision, self.expected, self.frozen = library, precision, Expected(), False
        self.build()

    def build(self):
        self.model = Counting()
        optimizer = self.library.SGD(self.model.parameters(), lr=1, momentum=MOMENTUM)
        self.stepper = surestep.Stepper(
            self.model,
            optimizer,
            precision=self.precision,
            accumulate=4,
            clip_norm=CLIP,
            scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
            loss_scale=surestep.DynamicLossScale(16, growth_interval=2, min_scale=4, max_scale=64),
        )
        self.model.b.requires_grad_(not self.frozen)

    def loss(self, slopes, weight):
        with self.stepper.forward():
            loss = self.model(**slopes)
        self.expected.window.append(({"a": slopes["a"]} if self.frozen else slopes, weight))
        return loss

    @rule(slopes=gradients, weight=weights)
    def backward(self, slopes, weight):
        self.stepper.backward(self.loss(slopes, weight), weight)

    @rule()
    def flush(self):
        report = self.stepper.flush()
        assert (report is None) == (not self.expected.window)
        assert self.expected.flush() == bool(report and report.applied)

    @rule()
    def discard(self):
        self.stepper.discard()
        self.expected.window = []

    @rule(frozen=st.booleans())
    def freeze(self, frozen):
        self.flush()
        self.frozen = frozen
        self.model.b.requires_grad_(not frozen)

    @rule(name=st.sampled_from(NAMES), new=st.sampled_from([-40.0, 24.0]))
    def edit(self, name, new):
        if (param := getattr(self.model, name)).item() != new:  # or else its master rightly stays
            param.data.fill_(new)
            self.expected.values[name] = new

    @rule(as_file=st.booleans())
    def resume(self, as_file):
        if as_file:
            surestep.save(self.folder / "run.pt", self.stepper)
            self.build()
            surestep.load(self.folder / "run.pt", self.stepper)
            return
        torch.save([self.stepper.state_dict(), self.model.state_dict()], file := io.BytesIO())
        self.build()
        for part, state in zip(
            (self.stepper, self.model), torch.load(io.BytesIO(file.getvalue())), strict=True
        ):
            part.load_state_dict(state)

    @rule(slopes=gradients, at=st.integers(2, 200))
    def interrupt_a_last_micro_batch(self, slopes, at):
        """Then save in the `except` block, and go on from that."""
        self.stepper.accumulate, loss = 1, self.loss(slopes, 1)
        try:
            with signal_at(at):
                self.stepper.step(loss)
        except KeyboardInterrupt:
            self.resume(as_file=True)
            if self.stepper.updates == self.expected.updates:
                self.expected.window = []
        self.stepper.accumulate = 4
        self.expected.flush()

    @invariant()
    def agrees(self):
        found, expected = self.stepper.fp32_weights(), self.expected
        assert {name: found[name].item() for name in NAMES} == pytest.approx(expected.values, abs=1e-4)
        assert found["passes"].item() == expected.passes + len(expected.window)
        assert self.stepper.updates == self.stepper.schedulers[0].last_epoch == expected.updates

    def teardown(self):
        if hasattr(self, "stepper"):
            self.stepper.discard()


@pytest.mark.slow
def test_a_stepper_follows_its_model_through_any_sequence_of_calls(backend, tmp_path, monkeypatch):
    monkeypatch.setattr(Machine, "folder", tmp_path)
    steps = 10 if backend == "gpu" else 40
    run_state_machine_as_test(Machine, settings=settings(stateful_step_count=steps, phases=[Phase.generate]))
