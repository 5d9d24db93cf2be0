import pytest

from surestep.training.intake import arrivals


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    """So that a tiny model's gradients are taken in the middle of the pass, a few at a time."""
    monkeypatch.setattr(arrivals, "LEAST", 40)
