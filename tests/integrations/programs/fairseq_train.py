"""Runs `fairseq-train` on a toy language model, with its own FP16Optimizer and with ours, on the CPU.

    PYTHONPATH=.venv/trainers/fairseq python fairseq_train.py NEW_FOLDER [CASE ...]

Each case, or all of them, is trained both ways, and resumed both ways from the stock run's first checkpoint.
The four validation losses are printed, and NEW_FOLDER/CASE.pt gets the ends of the runs.
"""

# ruff: noqa: E402
import copy
import dataclasses
import gc
import logging
import multiprocessing
import os
import sys
from itertools import product
from pathlib import Path

gc.disable()  # the runs are short, and the imports make millions of objects

import torch

import surestep  # noqa: F401  (before the stand-ins for a GPU)

THE_LINE = """
import fairseq.optim
from surestep.integrations.fairseq import FP16Optimizer

fairseq.optim.FP16Optimizer = FP16Optimizer
"""
COMMON = """--task counting --arch transformer_lm --decoder-layers 1 --decoder-attention-heads 2 --dropout 0
--decoder-embed-dim 16 --decoder-input-dim 16 --decoder-output-dim 16 --decoder-ffn-embed-dim 16 --max-epoch 2
--batch-size 4 --required-batch-size-multiple 1 --cpu --num-workers 0 --data-buffer-size 0 --log-format none
"""
ADAM = """--optimizer adam --lr 0.01 --weight-decay 0.1 --clip-norm 0.5
--lr-scheduler inverse_sqrt --warmup-updates 4"""
WINDOWS = f"--fp16 --fp16-init-scale 4 --fp16-scale-window 8 --update-freq 2 {ADAM}"
OVERFLOWS = f"--fp16 --fp16-init-scale {2**17} --fp16-scale-window 4 {ADAM}"
CASES = {  # the ranks, and the options
    "windows": (1, WINDOWS),
    "overflows": (1, f"{OVERFLOWS} --fp16-scale-tolerance 0.25 --threshold-loss-scale 1"),
    "bf16": (1, f"--bf16 {ADAM}"),
    "nag": (1, "--fp16 --fp16-no-flatten-grads --optimizer nag --lr 0.02 --momentum 0.9 --clip-norm 1"),
    "sgd": (1, "--fp16 --optimizer sgd --lr 0.1"),
    "adafactor": (1, "--fp16 --fp16-no-flatten-grads --optimizer adafactor --lr 0.01"),
    "legacy_ddp": (2, f"{WINDOWS} --ddp-backend legacy_ddp"),
    "pytorch_ddp": (2, f"{WINDOWS} --ddp-backend pytorch_ddp"),
}


def allow_python_3_11():
    """Its dataclasses refuse a default that cannot be hashed, and those of fairseq and hydra have many."""
    stock = dataclasses.dataclass

    def dataclass(kind=None, **options):
        if kind is None:
            return lambda kind: dataclass(kind, **options)
        kind = stock(kind, **options)
        if kind.__module__.startswith(("fairseq", "hydra")) and kind.__hash__ is None:
            kind.__hash__ = object.__hash__
        return kind

    dataclasses.dataclass = dataclass


def allow_the_cpu():
    """fairseq's fp16 and DDP code takes a GPU for granted."""
    torch.cuda.current_device = lambda: None  # the index of the CPU
    torch.Tensor.cuda = lambda tensor: tensor
    ddp = torch.nn.parallel.DistributedDataParallel
    stock = ddp.__init__
    ddp.__init__ = lambda self, device_ids, output_device, **options: stock(self, **options)


allow_python_3_11()
allow_the_cpu()
os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"

import fairseq
import fairseq_cli.train
from fairseq.data import Dictionary, FairseqDataset
from fairseq.dataclass import FairseqDataclass
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.distributed.utils import call_main
from fairseq.options import get_training_parser, parse_args_and_arch
from fairseq.tasks import FairseqTask, register_task


class Counting(FairseqDataset):
    """Runs of consecutive words, from a random start."""

    def __init__(self, count):
        starts = torch.randint(12, (count, 1), generator=torch.Generator().manual_seed(count))
        self.rows = 4 + (starts + torch.arange(7)) % 12

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]

    def num_tokens(self, index):
        return 6

    size = num_tokens

    def batch_by_size(self, indices, max_sentences, **_):  # fairseq's is compiled
        return [indices[at : at + max_sentences] for at in range(0, len(indices), max_sentences)]

    def collater(self, rows):
        if not rows:
            return {}
        words, following = torch.stack([row[:-1] for row in rows]), torch.stack([row[1:] for row in rows])
        return {"net_input": {"src_tokens": words}, "target": following, "ntokens": words.numel()}


@dataclasses.dataclass
class CountingConfig(FairseqDataclass):  # what the model's config refers to
    tokens_per_sample: int = 8
    max_target_positions: int = 8
    add_bos_token: bool = False


@register_task("counting", dataclass=CountingConfig)
class CountingTask(FairseqTask):
    source_dictionary = target_dictionary = Dictionary()
    for word in range(12):
        source_dictionary.add_symbol(str(word))

    def load_dataset(self, split, **_):
        # 25 batches, so that the last window is short, and one of two ranks gets a dummy batch.
        self.datasets[split] = Counting(100 if split == "train" else 16)


def config_for(options):
    sys.argv = ["fairseq-train", *COMMON.split(), *options]
    args = parse_args_and_arch(get_training_parser())
    args.tpu = False  # which --bf16 sets on this command line, though not on hydra's
    return convert_namespace_to_omegaconf(args)


def run_all(folder, cases, ranks, rank):
    """The stock runs come first, since the line cannot be taken back."""
    place = ["--distributed-world-size", str(ranks), "--distributed-rank", str(rank)]
    if ranks > 1:
        place += ["--distributed-backend", "gloo", "--distributed-no-spawn"]
        place += ["--distributed-init-method", (folder / "store").as_uri()]
    configs = {name: config_for([*options.split(), *place]) for name, options in cases.items()}
    for run, name in product(["stock", "stock resumed", "ours", "ours resumed"], cases):
        cfg = copy.deepcopy(configs[name])  # composing one takes longer than a run
        cfg.checkpoint.save_dir = str(folder / name / run)
        if "ours" in run:
            cfg.common.user_dir = str(folder / "with_surestep")
        if "resumed" in run:
            cfg.checkpoint.restore_file = str(folder / name / "stock" / "checkpoint1.pt")
        call_main(cfg, fairseq_cli.train.main)


def end_of(run):
    saved = torch.load(run / "checkpoint_last.pt", weights_only=False)
    state = saved["last_optimizer_state"]
    return {
        "loss": saved["extra_state"]["val_loss"],
        "weights": torch.cat([value.flatten() for key, value in saved["model"].items() if "weight" in key]),
        "updates": saved["optimizer_history"][-1]["num_updates"],
        "loss_scale": state.get("loss_scale"),
        "ours": "surestep" in state,
    }


def main(folder, cases):
    logging.disable(logging.INFO)
    (folder / "with_surestep").mkdir(parents=True)
    (folder / "with_surestep" / "__init__.py").write_text(THE_LINE)
    for ranks in 1, 2:
        if not (chosen := {name: options for name, (size, options) in cases.items() if size == ranks}):
            continue
        fork = multiprocessing.get_context("fork")  # which saves importing everything again
        workers = [
            fork.Process(target=run_all, args=(folder, chosen, ranks, rank), daemon=True)
            for rank in range(ranks)
        ]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
            assert worker.exitcode == 0
    for name in cases:
        ends = {run.name: end_of(run) for run in (folder / name).iterdir()}
        torch.save(ends, folder / f"{name}.pt")
        print(
            f"fairseq {fairseq.__version__}, {name}:", {run: end["loss"] for run, end in sorted(ends.items())}
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), {name: CASES[name] for name in sys.argv[2:] or CASES})
