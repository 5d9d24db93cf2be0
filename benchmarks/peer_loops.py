"""One training loop in each library, as its documentation advises. `peers.py` puts its cases to them.

A loop takes a case and a folder, and returns the weight that it ends with. It asks for a checkpoint after
`case.save_after` micro-batches, or with `resume` it starts from that checkpoint.

Accelerate, Lightning and mmengine turn on their loss scaler only on a GPU. Here each is handed torch's scaler
for the CPU, so that its own code for fp16 runs.
"""

import os
from functools import partial
from itertools import islice
from unittest import mock

import torch
from torch.amp import GradScaler
from torch.utils.data import DataLoader

import surestep


class Point(torch.nn.Module):
    """One weight. A micro-batch lists the gradient of each of its tokens, as `labels` so that they count."""

    def __init__(self, case):
        super().__init__()
        dtype = torch.bfloat16 if case.precision == "bf16-true" else torch.float32
        self.w = torch.nn.Parameter(torch.full((1,), case.start, dtype=dtype))

    def forward(self, labels, num_items_in_batch=None, **_):
        losses = self.w.float() * labels
        return {"loss": losses.mean() if num_items_in_batch is None else losses.sum() / num_items_in_batch}


def loader(case):
    return DataLoader([{"labels": torch.tensor(each).float()} for each in case.batches])


def sgd(model, case, kind=torch.optim.SGD):
    optimizer = kind(model.parameters(), lr=1)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, case.decay)


def torch_recipe(case, folder, resume):
    """The accumulation example of torch's page on mixed precision, and its tutorial's checkpoint."""
    model, scaler = Point(case), GradScaler("cpu", enabled=case.precision == "fp16-mixed")
    optimizer, scheduler = sgd(model, case)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}
    if resume:
        for name, state in torch.load(folder / "last.pt").items():
            parts[name].load_state_dict(state)
    dtype = {"fp16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}.get(case.precision)
    for done, batch in islice(enumerate(loader(case), 1), case.save_after if resume else 0, None):
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss = model(**batch)["loss"] / case.window
        scaler.scale(loss).backward()
        if done % case.window == 0:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            scheduler.step()
        if done == case.save_after:
            torch.save({name: part.state_dict() for name, part in parts.items()}, folder / "last.pt")
    return model.w.item()


def _scale_as_on_a_gpu(accelerator, case):
    if case.precision == "fp16-mixed":
        accelerator.native_amp, accelerator.scaler = True, GradScaler("cpu")


def _accelerated(case, folder, resume):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)  # or a process could have only one precision
    GradientState._reset_state()
    mixed = {"fp16-mixed": "fp16", "bf16-mixed": "bf16"}.get(case.precision, "no")
    accelerator = Accelerator(cpu=True, mixed_precision=mixed, gradient_accumulation_steps=case.window)
    _scale_as_on_a_gpu(accelerator, case)
    model = Point(case)
    model, optimizer, scheduler, batches = accelerator.prepare(model, *sgd(model, case), loader(case))
    if resume:
        accelerator.load_state(folder)

    def update():
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

    return accelerator, model, batches, update


def accelerate_accumulate(case, folder, resume):
    """`accelerator.accumulate`, with `save_state` and `skip_first_batches`."""
    accelerator, model, batches, update = _accelerated(case, folder, resume)
    skipped = case.save_after if resume else 0
    for done, batch in enumerate(accelerator.skip_first_batches(batches, skipped), skipped + 1):
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch)["loss"])
            update()
        if done == case.save_after:
            accelerator.save_state(folder)
    return model.w.item()


def accelerate_by_tokens(case, folder, resume):
    """Its recipe for unequal samples: fetch a window and count its tokens. It saves between windows."""
    accelerator, model, batches, update = _accelerated(case, folder, resume)
    saved = case.save_after - case.save_after % case.window
    done = saved if resume else 0
    batches = iter(accelerator.skip_first_batches(batches, done))
    while window := list(islice(batches, case.window)):
        tokens = sum(batch["labels"].numel() for batch in window)
        for batch in window:
            accelerator.backward(model(**batch, num_items_in_batch=tokens)["loss"] * case.window)
        update()
        if (done := done + len(window)) == saved:
            accelerator.save_state(folder)
    return model.w.item()


def lightning_trainer(case, folder, resume):
    """`accumulate_grad_batches`, a scheduler by steps, and a loader that keeps its place."""
    import lightning
    from lightning.pytorch.plugins import MixedPrecision

    class Stateful:
        done = 0

        def __len__(self):
            return len(case.batches)

        def __iter__(self):
            for batch in islice(loader(case), self.done, None):
                self.done += 1
                yield batch

        def state_dict(self):
            return {"done": self.done}

        def load_state_dict(self, state):
            self.done = state["done"]

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.point = Point(case)

        def training_step(self, batch):
            return self.point(**batch)["loss"]

        def on_train_batch_end(self, outputs, batch, index):
            if index + 1 == case.save_after:
                self.trainer.save_checkpoint(folder / "last.ckpt")

        def configure_optimizers(self):
            optimizer, scheduler = sgd(self, case)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    precision = {"precision": "32-true" if case.precision == "fp32" else case.precision}
    if case.precision == "fp16-mixed":
        precision = {"plugins": MixedPrecision("16-mixed", "cpu", GradScaler("cpu"))}
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, accumulate_grad_batches=case.window, **precision, **quiet
    )
    trainer.fit(module := Module(), Stateful(), ckpt_path=folder / "last.ckpt" if resume else None)
    return module.point.w.item()


def mmengine_runner(case, folder, resume):
    """A `Runner` by iterations, with `accumulative_counts` and a `CheckpointHook`."""
    from mmengine.model import BaseModel
    from mmengine.optim.optimizer import amp_optimizer_wrapper
    from mmengine.runner import Runner

    class Model(BaseModel):
        def __init__(self):
            super().__init__()
            self.point = Point(case)

        def forward(self, labels, mode):
            return self.point(labels)

    wrapper = {"optimizer": {"type": "SGD", "lr": 1}, "accumulative_counts": case.window}
    if case.precision.endswith("mixed"):  # its autocast on a CPU is always bf16, which `Point` never meets
        wrapper |= {"type": "AmpOptimWrapper", "dtype": "bfloat16"}
    checkpoint = {"type": "CheckpointHook", "by_epoch": False, "interval": case.save_after or -1}
    runner = Runner(
        model := Model(),
        str(folder),
        train_dataloader=loader(case),
        train_cfg={"by_epoch": False, "max_iters": len(case.batches)},
        optim_wrapper=wrapper,
        param_scheduler={"type": "ExponentialLR", "gamma": case.decay, "by_epoch": False},
        default_hooks={"checkpoint": checkpoint},
        experiment_name=f"{folder.name}-{resume}",  # runners of one name and second share their loggers
        load_from=str(folder / f"iter_{case.save_after}.pth") if resume else None,
        resume=resume,
        log_level="ERROR",
    )
    as_on_a_gpu = {"is_cuda_available": lambda: True, "GradScaler": partial(GradScaler, "cpu")}
    with (
        mock.patch.multiple(amp_optimizer_wrapper, **as_on_a_gpu),
        mock.patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"),
    ):
        runner.train()
    return model.point.w.item()


def transformers_trainer(case, folder, resume):
    """The stock `Trainer`, on a model that takes `num_items_in_batch`. It saves between windows."""
    import transformers

    args = transformers.TrainingArguments(
        str(folder),
        use_cpu=True,
        fp16=case.precision == "fp16-mixed",
        bf16=case.precision == "bf16-mixed",
        per_device_train_batch_size=1,
        gradient_accumulation_steps=case.window,
        num_train_epochs=1,
        max_grad_norm=0,
        train_sampling_strategy="sequential",
        save_strategy="steps" if case.save_after else "no",
        save_steps=1,
        report_to=[],
        disable_tqdm=True,
    )
    model = Point(case)
    trainer = transformers.Trainer(
        model, args, train_dataset=loader(case).dataset, optimizers=sgd(model, case)
    )
    trainer.remove_callback(transformers.PrinterCallback)
    _scale_as_on_a_gpu(trainer.accelerator, case)
    trainer.train(str(folder / f"checkpoint-{case.save_after // case.window}") if resume else None)
    return model.w.item()


def surestep_stepper(case, folder, resume):
    model = Point(case)
    optimizer, scheduler = sgd(model, case, surestep.SGD)
    options = {"precision": case.precision, "accumulate": case.window, "scheduler": scheduler}
    stepper = surestep.Stepper(model, optimizer, **options)
    skipped = surestep.load(folder / "last.pt", stepper)["done"] if resume else 0
    for done, batch in islice(enumerate(loader(case), 1), skipped, None):
        with stepper.forward():
            loss = model(**batch)["loss"]
        stepper.step(loss, weight=batch["labels"].numel())
        if done == case.save_after:
            surestep.save(folder / "last.pt", stepper, {"done": done})
    stepper.flush()
    return model.w.item()


LOOPS = {
    "torch's recipe": torch_recipe,
    "Accelerate": accelerate_accumulate,
    "Accelerate, by tokens": accelerate_by_tokens,
    "Lightning": lightning_trainer,
    "mmengine": mmengine_runner,
    "Transformers": transformers_trainer,
    "surestep": surestep_stepper,
}
