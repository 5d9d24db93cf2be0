"""The Numba back end on real machines: threads, forks, caches, old CPUs, and fallbacks."""

import logging
import math
import os
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import surestep
from surestep.errors import log_once
from surestep.kernels.cpu import launcher
from surestep.kernels.reference import Reference
from surestep.kernels.table import CHUNK
from surestep.optim.sums import Sums
from tests.support.tensors import DTYPES, assert_same, parameter, short, snapshot

THREADED = 20 * CHUNK + 5  # enough elements to wake several threads


@pytest.fixture(autouse=True)
def cpu_backend(monkeypatch):
    monkeypatch.delenv("SURESTEP_BACKEND", raising=False)
    threads = torch.get_num_threads()
    with torch.device("cpu"):
        yield
    torch.set_num_threads(threads)


PRELUDE = f"""
import logging, sys, torch, surestep

logging.basicConfig(stream=sys.stdout, format="%(message)s")

def update(size={THREADED}, dtype=torch.float32, steps=1):
    param = torch.nn.Parameter(torch.zeros(size, dtype=dtype))
    param.grad = torch.ones_like(param)
    optimizer = surestep.SGD([param], lr=1)
    for _ in range(steps):
        assert abs(surestep.guarded_step(optimizer).grad_norm - size**0.5) < 1e-6
    assert (param == -steps).all()
"""


def run(script, **environment):
    """What a script prints in a process of its own."""
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    return done.stdout


# The choice of back end


def test_the_cpu_is_served_by_kernels_unless_another_back_end_is_forced(monkeypatch):
    assert surestep.backend("cpu") == surestep.backend(torch.device("cpu")) == "cpu"
    assert surestep.backend("meta") == "reference"
    monkeypatch.setenv("SURESTEP_BACKEND", "reference")
    assert surestep.backend("cpu") == "reference"


def test_an_unknown_back_end_or_device_is_refused_by_name(monkeypatch):
    with pytest.raises(ValueError, match="device='abacus'"):
        surestep.backend("abacus")
    monkeypatch.setenv("SURESTEP_BACKEND", "numba")
    with pytest.raises(ValueError, match="SURESTEP_BACKEND=numba"):
        surestep.backend("cpu")


@pytest.mark.parametrize("dtype", DTYPES, ids=short)
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_ordinary_training_never_falls_back(monkeypatch, dtype, memory_format):
    for operation in "measure", "apply", "add":
        monkeypatch.delattr(Reference, operation)
    model = nn.Sequential(nn.Conv2d(3, 4, 2), nn.Conv2d(4, 2, 1)).to(dtype=dtype, memory_format=memory_format)
    model(torch.randn(1, 3, 3, 3, dtype=dtype)).sum().backward()
    Sums().add(model.parameters())
    assert surestep.guarded_step(surestep.AdamW(model.parameters()), clip_norm=1).applied


def test_a_fallback_is_logged_once(caplog):
    log_once.cache_clear()
    with caplog.at_level(logging.WARNING, "surestep"):
        for size in 2, 3:
            optimizer = surestep.SGD([parameter([0.0] * size, torch.float64, grad=[1.0] * size)])
            surestep.guarded_step(optimizer)
            optimizer.step()
    (line,) = caplog.messages
    assert "reference" in line and "float64" in line


@pytest.mark.slow
def test_importing_surestep_loads_neither_numba_nor_triton():
    assert run("print({'numba', 'llvmlite', 'triton'} & sys.modules.keys())") == "set()\n"


@pytest.mark.slow
def test_without_numba_the_reference_serves_and_says_so():
    script = """
        sys.modules["numba"] = None
        update(size=4, steps=2)
        print(surestep.backend("cpu"))
    """
    line, name = run(script).splitlines()
    assert "reference" in line and "numba" in line and name == "reference"


@pytest.mark.slow
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="only x86 may lack the conversions")
def test_a_cpu_without_f16c_gives_fp16_to_the_reference_and_keeps_bf16(tmp_path):
    script = "update(37, torch.float16); update(37, torch.bfloat16)"
    output = run(script, NUMBA_CPU_NAME="generic", NUMBA_CACHE_DIR=str(tmp_path))
    (line,) = output.splitlines()
    assert "F16C" in line


@pytest.mark.slow
def test_a_cpu_with_the_narrowest_vectors_gives_the_same_bits(tmp_path):
    script = """
        import hashlib

        torch.manual_seed(0)
        param = torch.nn.Parameter(torch.randn(1100).bfloat16())
        optimizer = surestep.AdamW([param], master="split", moments="int8")
        for _ in range(3):
            param.grad = torch.randn_like(param)
            print(surestep.guarded_step(optimizer, clip_norm=1).grad_norm)
        for tensor in param.float(), *optimizer.state[param].values():
            print(hashlib.sha256(tensor.numpy(force=True).tobytes()).hexdigest())
    """
    assert run(script, NUMBA_CPU_NAME="generic", NUMBA_CACHE_DIR=str(tmp_path)) == run(script)


# Pointers


@pytest.mark.parametrize("freed", ["weight", "gradient", "moment"])
def test_a_tensor_whose_storage_was_freed_is_refused(freed):
    param = parameter([0.0] * 5, grad=[1.0] * 5)
    optimizer = surestep.SGD([param], momentum=0.9)
    optimizer.step()
    tensor = {"weight": param, "gradient": param.grad, "moment": optimizer.state[param]["momentum_buffer"]}
    tensor[freed].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        surestep.guarded_step(optimizer)


@pytest.mark.parametrize("dtype", DTYPES, ids=short)
@pytest.mark.parametrize("far", [2**31 - 16, 2**32], ids=["across 2**31", "beyond 2**32"])
def test_elements_beyond_32_bit_offsets_are_reached(monkeypatch, dtype, far):
    """Each tensor poses as the end of a huge one: its address is lowered, and its chunks start later."""
    param = parameter([0.0] * 37, dtype, grad=[1.0] * 37)
    optimizer, sums = surestep.Adam([param], lr=1), Sums()
    optimizer.step()
    sums.add([param])
    moved = [value for key, value in optimizer.state[param].items() if key != "step"]
    moved += [param, param.grad, sums.held[id(param)]]
    launches = []

    def launch(program, pointers, shape, *rest, **options):
        lowered = pointers.copy()
        for tensor in moved:
            lowered[pointers == tensor.data_ptr()] -= far * tensor.element_size()
        later = SimpleNamespace(chunks=shape.chunks + np.array([0, far, far]), elements=shape.elements)
        launches.append(launcher.launch(program, lowered, later, *rest, **options))

    monkeypatch.setattr("surestep.kernels.cpu.launch", launch)
    sums.add([param])
    assert surestep.guarded_step(optimizer).grad_norm == pytest.approx(math.sqrt(37))
    assert len(launches) >= 3
    assert param.tolist() == pytest.approx([-2] * 37) and sums.held[id(param)].tolist() == [2] * 37


# Threads


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=short)
def test_the_bits_and_torchs_thread_count_do_not_depend_on_the_threads(dtype):
    weights, gradients = ([torch.randn(size, dtype=dtype) for size in (THREADED, 3, CHUNK)] for _ in range(2))
    results = []
    for threads in 1, 2, 5:
        torch.set_num_threads(threads)
        params = [nn.Parameter(weight.clone()) for weight in weights]
        for param, gradient in zip(params, gradients, strict=True):
            param.grad = gradient.clone()
        optimizer = surestep.AdamW(params, eps=0.1)
        norms = [surestep.guarded_step(optimizer, clip_norm=1).grad_norm for _ in range(2)]
        results.append((norms, snapshot(optimizer)))
        assert torch.get_num_threads() == threads
    assert_same(results[1:], [results[0]] * 2)


def test_the_norm_of_a_large_gradient_is_that_of_float64():
    param = nn.Parameter(torch.zeros(2**22))
    param.grad = torch.rand(2**22) + 1
    expected = param.grad.double().norm().item()
    assert surestep.guarded_step(surestep.SGD([param])).grad_norm == pytest.approx(expected, rel=1e-6)


@pytest.mark.slow
def test_the_first_threaded_launch_keeps_torchs_thread_count_and_a_forked_child_can_update():
    script = """
        import os

        torch.set_num_threads(3)
        update()
        print(torch.get_num_threads(), flush=True)

        param = torch.nn.Parameter(torch.zeros(%d))
        param.grad = torch.ones_like(param)
        optimizer = surestep.SGD([param], lr=1)
        if not (child := os.fork()):
            surestep.guarded_step(optimizer)
            os._exit(int((param.detach().numpy() != -1).any()))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert run(script % THREADED, NUMBA_NUM_THREADS="4").split() == ["3", "0"]


@pytest.mark.slow
def test_two_python_threads_may_update_at_once_on_numbas_workqueue():
    script = """
        from concurrent.futures import ThreadPoolExecutor
        import numba

        torch.set_num_threads(2)
        with ThreadPoolExecutor(2) as pool:
            for job in [pool.submit(update, steps=200) for _ in range(2)]:
                job.result()
        print(numba.threading_layer())
    """
    assert run(script, NUMBA_THREADING_LAYER="workqueue", NUMBA_NUM_THREADS="2") == "workqueue\n"


# Compiling

COUNTING = """
    from numba.core import event

    torch.set_num_threads(2)
    with event.install_recorder("numba:run_pass") as compilations:
        update()
    print(bool(compilations.buffer))
"""


@pytest.mark.slow
def test_only_what_is_used_is_compiled_and_a_second_process_compiles_nothing(tmp_path):
    environment = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_NUM_THREADS": "2"}
    assert [run(COUNTING, **environment) for _ in range(2)] == ["True\n", "False\n"]
    kernels = " ".join(path.name for path in tmp_path.rglob("*.nbi"))
    assert "sgd" in kernels and not any(unused in kernels for unused in ("adam", "fp16", "bf16"))


@pytest.mark.slow
def test_without_a_writable_cache_the_kernels_still_run_and_say_so_once(tmp_path):
    (tmp_path / "file").touch()  # no folder can be made under a file, even by root
    output = run(
        "update(37); print(surestep.backend('cpu'))",
        NUMBA_CACHE_DIR=str(tmp_path / "file" / "cache"),
        NUMBA_CACHE_LOCATOR_CLASSES="UserProvidedCacheLocator",
    )
    line, name = output.splitlines()
    assert "NUMBA_CACHE_DIR" in line and name == "cpu"
