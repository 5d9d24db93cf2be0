import gc
import os
from importlib.util import find_spec

import pytest
import torch

pytest.register_assert_rewrite("tests.support")
pytest_plugins = ["tests.support.fake_gpu", "tests.support.stand_in"]

# The suite runs a process on each core. A test of threads asks for them.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

# SURESTEP_BACKEND narrows the suite to one back end.
BACKENDS = [os.environ["SURESTEP_BACKEND"]] if os.environ.get("SURESTEP_BACKEND") else ["reference", "cpu"]
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"

if find_spec("hypothesis"):  # the GPU's own tests run where nothing can be installed
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        deadline=None,
        max_examples=8 if INTERPRETING else 25,
        database=None,
        suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
    )
    settings.load_profile("seeded")

if INTERPRETING and find_spec("triton"):
    from tests.support import interpreter

    interpreter.adjust()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector off the millions of objects that the imports make."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if {"backend", "gpu"} & set(item.fixturenames):
            item.add_marker("backend")
    if INTERPRETING and find_spec("triton"):
        needless = interpreter.needless_combinations(items)
        config.hook.pytest_deselected(items=list(needless))
        items[:] = [item for item in items if item not in needless]


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    """Runs a test once on each back end."""
    if request.param == "gpu" and not (INTERPRETING and find_spec("triton")):
        pytest.skip("on CPU tensors the gpu back end needs Triton, and TRITON_INTERPRET=1")
    monkeypatch.setenv("SURESTEP_BACKEND", request.param)
    return request.param


@pytest.fixture
def gpu(monkeypatch):
    """The device that the gpu back end serves: a card, or the CPU under Triton's interpreter."""
    if not (find_spec("triton") and (INTERPRETING or torch.cuda.is_available())):
        pytest.skip("needs Triton, and a GPU or TRITON_INTERPRET=1")
    monkeypatch.setenv("SURESTEP_BACKEND", "gpu")
    return torch.device("cpu") if INTERPRETING else torch.device("cuda", torch.cuda.current_device())


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
