import os

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

# SURESTEP_BACKEND narrows the suite to one back end.
BACKENDS = [os.environ["SURESTEP_BACKEND"]] if os.environ.get("SURESTEP_BACKEND") else ["reference", "cpu"]


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    """Runs a test once on each back end."""
    monkeypatch.setenv("SURESTEP_BACKEND", request.param)
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
