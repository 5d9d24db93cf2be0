"""`install()` and the launcher, for code that imports `apex` and cannot be edited."""

import json
import os
import socket
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch
from torch import nn

from surestep.integrations.apex import __main__ as launcher
from surestep.integrations.apex import amp, amp_C, optimizers
from tests.support.apex import fresh_amp, installer  # noqa: F401
from tests.support.ranks import LOOPBACK
from tests.support.steppers import flat

# ruff: noqa: F811


def test_the_imports_of_published_scripts_work(installer):
    installer()
    names = {}
    exec(
        "import apex, apex.amp\n"
        "from apex import amp, optimizers\n"
        "from apex.amp import _amp_state\n"
        "from apex.fp16_utils import *\n"
        "from apex.multi_tensor_apply import multi_tensor_applier\n"
        "from apex.normalization.fused_layer_norm import FusedLayerNorm\n"
        "from apex.optimizers import FusedAdam, FusedSGD, NpuFusedAdamW\n"
        "from apex.parallel import DistributedDataParallel, SyncBatchNorm, convert_syncbn_model\n"
        "import amp_C, apex_C\n"
        "from apex.contrib import xentropy\n"
        "from apex.contrib.clip_grad import clip_grad_norm_\n"
        "from apex.contrib.combine_tensors import combine_npu\n"
        "from apex.contrib.optimizers import FP16_Optimizer\n"
        "from apex.optimizers import FP16_Optimizer, FusedLAMB, NpuFusedSGD, npu_fused_bert_adam\n"
        "from apex.optimizers.npu_fused_adam import NpuFusedAdam\n"
        "from apex.parallel.distributed import flat_dist_call\n"
        "from apex.parallel.LARC import LARC\n",
        names,
    )
    installer()
    assert import_module("apex") is names["apex"] and names["apex"].amp.initialize is amp.initialize
    assert names["FusedAdam"] is optimizers.FusedAdam and names["to_python_float"](torch.ones(1)) == 1
    assert all(find_spec(name).name == name for name in ("apex", "apex.amp", "apex.optimizers"))
    assert find_spec("apex.mlp") is None and not names["multi_tensor_applier"].available
    assert names["amp_C"].multi_tensor_scale is amp_C.multi_tensor_scale
    with pytest.raises(ImportError, match="NpuFusedAdamP"):
        exec("from apex.optimizers import NpuFusedAdamP")


@pytest.mark.parametrize("imported_first", [False, True])
def test_the_other_parts_of_a_real_apex_stay_reachable(installer, tmp_path, imported_first):
    files = {
        "__init__.py": "from . import optimizers\nversion = 'real'",
        "contrib/__init__.py": "from apex import version",
        "multi_tensor_apply/__init__.py": "multi_tensor_applier = 'real'",
        "optimizers/__init__.py": "from .fused_adam import FusedAdam\nfrom .other import Other",
        "optimizers/fused_adam.py": "FusedAdam = 'real'",
        "optimizers/other.py": "from apex.multi_tensor_apply import multi_tensor_applier as Other",
        "../amp_C.py": "multi_tensor_scale = 'real'",
    }
    for name, text in files.items():
        (tmp_path / "apex" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "apex" / name).write_text(text)
    sys.path.append(str(tmp_path))
    if imported_first:
        import_module("apex")
    installer()
    apex = import_module("apex")
    assert apex.optimizers.FusedAdam is optimizers.FusedAdam and apex.amp.scale_loss is amp.scale_loss
    assert (
        apex.optimizers.Other == apex.contrib.version == import_module("amp_C").multi_tensor_scale == "real"
    )
    assert apex.multi_tensor_apply.multi_tensor_applier == "real" and not hasattr(apex, "absent")


SCRIPT = """
import multiprocessing, sys

import amp_C, torch
from apex import amp, parallel

if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    rank, model = torch.distributed.get_rank(), torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    model, optimizer = amp.initialize(model, torch.optim.SGD(model.parameters(), 1), opt_level="O2")
    wrapped = parallel.DistributedDataParallel(model)
    for _ in range(2):  # the first overflows, at 2^16
        optimizer.zero_grad()
        with amp.scale_loss(wrapped(torch.tensor([rank + 0.5])).sum(), optimizer) as scaled:
            scaled.backward()
        optimizer.step()
    del wrapped
    torch.distributed.destroy_process_group()
    if rank == 0:
        import transformers
        assert transformers.utils.is_apex_available() and transformers.Trainer
    else:
        child = multiprocessing.get_context("spawn").Process()  # which imports this file
        child.start()
        child.join()
        assert child.exitcode == 0
    with open(f"{sys.argv[1]}{rank}", "w") as file:
        file.write(str(model.weight.item()))
"""


@pytest.mark.slow
def test_torchrun_launches_an_unedited_script_that_spawns_and_imports_transformers(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    with socket.create_server(("127.0.0.1", 0)) as free:
        where = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *where]
    command = [*torchrun, "-m", "surestep.integrations.apex", tmp_path / "train.py", tmp_path / "weight"]
    env = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK}
    done = subprocess.run(command, capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stderr
    assert [(tmp_path / f"weight{rank}").read_text() for rank in range(2)] == ["-1.0", "-1.0"]


def test_the_launcher_gives_a_script_its_arguments_its_folder_and_its_exit(installer, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", [])
    script = tmp_path / "train.py"
    script.write_text("import sys, apex.amp; sys.exit([*sys.argv[1:], sys.path[1]])")
    with pytest.raises(SystemExit) as ended:
        launcher.main(["--local-rank=0", str(script), "--help", "a b"])
    assert ended.value.code == ["--local-rank=0", "--help", "a b", str(tmp_path.resolve())]


@pytest.mark.parametrize(
    ("arguments", "words"), [([], "usage"), (["absent.py"], r"absent\.py: no such file")]
)
def test_the_launcher_needs_a_script(arguments, words):
    with pytest.raises(SystemExit, match=words):
        launcher.main(arguments)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))

    def forward(self, inputs):
        return {"loss": nn.functional.cross_entropy(self.layers(inputs["x"]), inputs["y"])}


@pytest.mark.slow
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_modelscopes_own_hook_trains_and_clips_as_its_fp32_one_does(installer, tmp_path, level):
    from modelscope.trainers.hooks.optimizer.apex_optimizer_hook import ApexAMPOptimizerHook
    from modelscope.trainers.trainer import EpochBasedTrainer

    def moved(*hooks):
        options = {"cumulative_iters": 2, "grad_clip": {"max_norm": 0.1}}
        train = {
            "work_dir": str(tmp_path),
            "max_epochs": 2,
            "dataloader": {"batch_size_per_gpu": 4, "workers_per_gpu": 0, "shuffle": False},
            "optimizer": {"type": "SGD", "lr": 1.0, "options": options},
            "lr_scheduler": {"type": "ExponentialLR", "gamma": 0.5},
        }
        file, model = tmp_path / "configuration.json", Net()
        file.write_text(json.dumps({"task": "toy", "framework": "pytorch", "train": train, "evaluation": {}}))
        data = torch.utils.data.Subset([{"x": torch.randn(4), "y": at % 3} for at in range(16)], range(16))
        start = flat(model.parameters())
        EpochBasedTrainer(model, str(file), train_dataset=data, device="cpu", callbacks=list(hooks)).train()
        return flat(model.parameters()) - start

    installer()
    expected, found = moved(), moved(ApexAMPOptimizerHook(level))
    assert amp.state_dict() == {"loss_scaler0": {"loss_scale": 2**16, "unskipped": 8}}
    assert (found - expected).norm() / expected.norm() < 0.01
