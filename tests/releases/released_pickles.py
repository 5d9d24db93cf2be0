"""The objects that a release pickles, and what is then done with each."""

import logging
import math
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from released_runs import BF16, FP16, LAYOUTS, filled, layer, loss, network, numbers, params_of, train
from torch import nn

import surestep
from surestep.integrations import apex, fairseq


class Case(NamedTuple):
    make: Callable
    use: Callable  # returns all that a later release has to reproduce
    host: str | None = None  # the library that it needs


def kind(value):
    return type(value).__name__


def fields(*names):
    return lambda value: {"kind": kind(value), **{name: getattr(value, name) for name in names}}


# Optimizers


def goes_on(optimizer):
    train(optimizer, [2])
    train(optimizer, [3], partial(surestep.guarded_step, clip_norm=1.0))
    return {"kind": kind(optimizer), "weights": params_of(optimizer), "state": optimizer.state_dict()}


def trained(build, dtype, **options):
    return train(build(layer(dtype).parameters(), lr=0.03, **options), [0, 1])


def in_layout(build, layout, **options):
    dtype, master, moments = LAYOUTS[layout]
    return trained(build, dtype, master=master, moments=moments, **options)


def with_masters(params, **options):
    return surestep.MasterWeights(torch.optim.RMSprop(params, momentum=0.5, **options))


def masters_go_on(optimizer):
    seen, inner = goes_on(optimizer), optimizer.optimizer
    inner.load_state_dict(inner.state_dict())  # which narrows the state, but for the wrapper's hook
    return {**seen, "dtypes": [str(entry["square_avg"].dtype) for entry in inner.state.values()]}


def larc(params, **options):
    inner = surestep.SGD(params, momentum=0.9, weight_decay=0.1, **options)
    return apex.parallel.LARC(inner, trust_coefficient=0.5, clip=False)


def guarded():
    optimizer = surestep.AdamW(layer(BF16).parameters(), lr=0.03)
    return train(optimizer, [0, 1], partial(surestep.guarded_step, clip_norm=1.0))


def under_a_stepper(build):
    model = network()
    optimizer = build(surestep.groups.no_decay(model, 0.1), lr=0.03)
    stepper = surestep.Stepper(model, optimizer, precision="bf16-true", accumulate=2, clip_norm=1.0)
    for step in range(4):
        stepper.step(loss(model.parameters(), step))
    return model, stepper.optimizers[0]


def under_a_new_stepper(pair):
    model, optimizer = pair
    stepper = surestep.Stepper(model, optimizer, precision="bf16-true")
    report = stepper.step(loss(model.parameters(), 4))
    return {"report": report.as_dict(), "weights": stepper.fp32_weights(), "state": optimizer.state_dict()}


CASES = {
    f"{name}-{layout}": Case(partial(in_layout, build, layout, **options), goes_on)
    for name, build, options in [
        ("adamw", surestep.AdamW, {}),
        ("adam", surestep.Adam, {"amsgrad": True, "weight_decay": 0.1}),
        ("sgd", surestep.SGD, {"momentum": 0.9, "nesterov": True}),
    ]
    for layout in ["fp32", "bf16", "bf16-split-int8", "bf16-none-bf16"]
}
CASES |= {
    "master-weights": Case(partial(trained, with_masters, BF16), masters_go_on),
    "after-guarded-step": Case(guarded, goes_on),
    "after-stepper": Case(partial(under_a_stepper, surestep.AdamW), under_a_new_stepper),
    "after-stepper-foreign": Case(partial(under_a_stepper, torch.optim.RMSprop), under_a_new_stepper),
}


# Results, errors and options


def small_stepper(**options):
    model = layer()
    return model, surestep.Stepper(model, surestep.SGD(model.parameters(), lr=0.03), **options)


def report(factor):
    model, stepper = small_stepper(loss_scale=8.0)
    return stepper.step(loss(model.parameters(), 0) * factor, weight=3)


def outcome(factor):
    optimizer = surestep.SGD(layer().named_parameters())
    (loss(params_of(optimizer), 0) * factor).backward()
    return surestep.guarded_step(optimizer)


def finding(sign):
    model, stepper = small_stepper()
    # Compiled under a name of its own, since a finding holds the name of the file.
    code = compile(f"lambda x: ({sign} * model(x).square()).sqrt().sum()", "train.py", "eval")
    return surestep.diagnose(stepper, eval(code, {"model": model}), numbers((2, 12), 0))


def read_finding(found):
    read = fields(
        *("cause", "phase", "module", "operation", "line", "bad_inputs", "bad_weights", "culprits"),
        *("in_fp32", "safe_scale", "rank"),
    )
    return {**read(found), "text": str(found), "true": bool(found)}


def raised(call):
    try:
        call()
    except (surestep.CheckpointError, surestep.DivergenceError) as error:
        return error
    raise AssertionError("nothing was raised")


def diverge():
    model, stepper = small_stepper(max_skips=1)
    for step in range(3):
        stepper.step(loss(model.parameters(), step) + (model.bias * 0).sqrt().sum())


def scales(rule):
    model, stepper = small_stepper(loss_scale=rule)
    reports = [stepper.step(loss(model.parameters(), step)) for step in range(6)]
    same = rule == dynamic_scale() and hash(rule) == hash(dynamic_scale())
    return {"same": same, "scales": [each.loss_scale for each in reports]}


def dynamic_scale():
    return surestep.DynamicLossScale(8.0, 4.0, 0.25, 2, 3, 0.5, 64.0)


def rule():
    return surestep.groups.Rule("0.*", role="bias", lr_mult=2.0, decay_mult=0.5, options={"eps": 1e-3})


def groups_by(found):
    groups = surestep.groups.from_rules(network(), [found], lr=0.1, weight_decay=0.2)
    return {"same": found == rule(), "groups": groups}


read_outcome = fields("applied", "grad_norm", "culprits")


def read_report(found):
    return {**read_outcome(found), "fields": found.as_dict(), "true": bool(found), "prints": bool(str(found))}


CASES |= {
    "report-applied": Case(partial(report, 1.0), read_report),
    "report-skipped": Case(partial(report, math.nan), read_report),
    "outcome-applied": Case(partial(outcome, 1.0), read_outcome),
    "outcome-skipped": Case(partial(outcome, math.inf), read_outcome),
    "finding-fault": Case(partial(finding, -1), read_finding),
    "finding-clean": Case(partial(finding, 1), read_finding),
    "checkpoint-error": Case(partial(raised, lambda: small_stepper()[1].load_state_dict({})), fields("args")),
    "divergence-error": Case(partial(raised, diverge), fields("args", "reason", "culprits")),
    "dynamic-loss-scale": Case(dynamic_scale, scales),
    "rule": Case(rule, groups_by),
}


# Apex


def amp_train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        with apex.amp.scale_loss(loss(model.parameters(), step), optimizer) as scaled:
            scaled.backward()
        optimizer.step()


def under_amp(level):
    model = network()
    optimizer = apex.optimizers.FusedAdam(model.parameters(), lr=0.03)
    apex.amp.initialize(model, optimizer, opt_level=level, loss_scale=128.0)
    amp_train(model, optimizer, [0, 1])
    return model, optimizer


def under_amp_again(level, pair):
    """The model keeps its casts. The optimizer has to go through `amp.initialize` again."""
    model, optimizer = pair
    inner = []
    with model[0].register_forward_hook(lambda _, inputs, out: inner.extend([inputs[0].dtype, out.dtype])):
        output = model.eval()(numbers((2, 4), 0))
    seen = {"dtypes": list(map(str, [*inner, output.dtype])), "output": output.bfloat16()}
    apex.amp.initialize(model, optimizer, opt_level=level, loss_scale=128.0)
    amp_train(model, optimizer, [2])
    return {**seen, "state": optimizer.state_dict(), "weights": list(model.parameters())}


def saves_in_fp32(model):
    output = model.eval()(numbers((2, 4), 0))
    return {"output": output.bfloat16(), "dtype of output": str(output.dtype), "saved": model.state_dict()}


def norms():
    layers = apex.normalization.FusedLayerNorm(4), apex.normalization.FusedRMSNorm(4)
    return filled(nn.Sequential(*layers, apex.parallel.SyncBatchNorm(4)))


def normalizes(model):
    return {"kinds": list(map(kind, model)), "output": model.eval()(numbers((2, 4), 0)).half()}


_fused_adam = partial(apex.optimizers.FusedAdam, weight_decay=0.1, adam_w_mode=False, bias_correction=False)
_fused_sgd = partial(apex.optimizers.FusedSGD, momentum=0.9, weight_decay=0.1, wd_after_momentum=True)
CASES |= {
    "apex-fused-adam": Case(partial(trained, _fused_adam, BF16, master_weights=True), goes_on),
    "apex-fused-sgd": Case(partial(trained, _fused_sgd, BF16), goes_on),
    "apex-npu-fused-adamw": Case(partial(trained, apex.optimizers.NpuFusedAdamW, BF16), goes_on),
    "apex-larc": Case(partial(trained, larc, torch.float32), goes_on),
    "apex-o1": Case(partial(under_amp, "O1"), partial(under_amp_again, "O1")),
    "apex-o2": Case(partial(under_amp, "O2"), partial(under_amp_again, "O2")),
    "apex-o2-model": Case(lambda: under_amp("O2")[0], saves_in_fp32),
    "apex-norms": Case(norms, normalizes),
}


# fairseq


def fp16_optimizer(name, key=0):
    args = Namespace(optimizer=name, lr=[0.03], weight_decay=0.1, momentum=0.9, fp16_scale_window=3)
    params = list(layer(FP16, key).parameters())
    if name != "rmsprop":
        return fairseq.FP16Optimizer.build_optimizer(args, params)
    flat = nn.Parameter(torch.cat([param.detach().float().flatten() for param in params]))
    return fairseq.FP16Optimizer(args, params, torch.optim.RMSprop([flat], lr=0.03), flat)


def fairseq_train(optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        optimizer.backward(loss(optimizer.params, step))
        optimizer.clip_grad_norm(1.0)
        optimizer.step()
    return optimizer


def fairseq_trained(name):
    return fairseq_train(fp16_optimizer(name), [0, 1])


def fairseq_goes_on(optimizer):
    optimizer.set_lr(optimizer.get_lr() / 2)
    fairseq_train(optimizer, [2, 3])
    read = fields("params", "fp32_params", "optimizer_config")
    return {**read(optimizer), "state": optimizer.state_dict()}


def follow(scaler, overflows):
    return [scaler.update_scale(overflow) or scaler.loss_scale for overflow in overflows]


def fairseq_scaler():
    follow(scaler := fairseq.DynamicLossScaler(64.0, 4.0, 3), [True, False])
    return scaler


CASES |= {
    f"fairseq-{name}": Case(partial(fairseq_trained, name), fairseq_goes_on)
    for name in ["adam", "sgd", "nag", "rmsprop"]
}
CASES["fairseq-scaler"] = Case(fairseq_scaler, partial(follow, overflows=[False, False, True]))


# Hosts. Their plugins, hooks and wrappers are pickled before a run, since they hold a stepper from then on.


def fit(plugin, epochs, checkpoint=None):
    """Two updates an epoch, of two micro-batches each, under a step scheduler."""
    from lightning.pytorch import LightningModule, Trainer

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = layer()

        def training_step(self, batch, at):
            return loss(self.parameters(), 4 * self.current_epoch + at)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.03)
            scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    quiet = dict.fromkeys(["enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = Trainer(
        plugins=plugin, accelerator="cpu", max_epochs=epochs, accumulate_grad_batches=2, logger=False, **quiet
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(range(4)), ckpt_path=checkpoint)
    return trainer


def end_of(stepper):
    return {"updates": stepper.updates, "scale": stepper.loss_scale, "weights": stepper.fp32_weights()}


def lightning_plugin():
    from surestep.integrations.lightning import SurestepPrecision

    return SurestepPrecision("bf16-weights", keep_fp32=["layer.bias"], loss_scale=dynamic_scale())


def lightning_fits(plugin):
    assert plugin.report is None
    fit(plugin, 1)
    return {**end_of(plugin.stepper), "report": plugin.report.as_dict()}


def lightning_optimizer():
    """Ours, which the plugin has put in the place of torch's."""
    return fit(lightning_plugin(), 1).optimizers[0]


def mmcv_hook(name, **options):
    from surestep.integrations import mmcv

    return getattr(mmcv, name)(grad_clip={"max_norm": 1.0}, **options)


def mmcv_runs(hook):
    from mmcv.runner import IterBasedRunner

    model = layer()
    model.train_step = lambda batch, _: {"loss": loss(model.parameters(), int(batch)), "num_samples": 1}
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)
    runner = IterBasedRunner(model, optimizer=optimizer, logger=logging.getLogger(__name__), max_iters=4)
    runner.register_hook(hook)
    runner.run([torch.utils.data.DataLoader(range(4))], [("train", 1)])
    return {"kind": kind(hook), **end_of(hook.stepper)}


def mmengine_object(name, *arguments, **options):
    from surestep.integrations import mmengine

    return getattr(mmengine, name)(*arguments, **options)


def mmengine_wrapper():
    from mmengine.logging import MessageHub

    model = layer()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)
    wrapper = mmengine_object("SurestepOptimWrapper", optimizer, 2, {"max_norm": 1.0}, "bf16-weights", 8.0)
    wrapper.message_hub = MessageHub("released")  # the current one holds whatever this process has logged
    return model, wrapper


def mmengine_trains(pair):
    model, wrapper = pair
    for step in range(4):
        with wrapper.optim_context(model):
            value = loss(model.parameters(), step)
        wrapper.update_params(value)
    return {**end_of(wrapper.stepper), "report": wrapper.report.as_dict()}


def mmengine_model():
    mmengine_trains(pair := mmengine_wrapper())
    return pair[0]


def mmengine_constructor():
    config = {"type": "OptimWrapper", "optimizer": {"type": "SurestepSGD", "lr": 0.03, "weight_decay": 0.1}}
    return mmengine_object("YOLOv5OptimizerConstructor", config, {"base_total_batch_size": 32})


def mmengine_hooks():
    return mmengine_object("CheckpointHook", interval=3), mmengine_object("ParamSchedulerHook")


def modelscope_objects():
    from surestep.integrations import modelscope

    return modelscope.ApexAMPOptimizerHook("O2"), modelscope.ApexOptimizerProcessor("O2")


CASES |= {
    "lightning-plugin": Case(lightning_plugin, lightning_fits, "lightning"),
    "lightning-optimizer": Case(
        lightning_optimizer, lambda optimizer: list(train(optimizer, [4]).state.values()), "lightning"
    ),
    "mmcv-cumulative-hook": Case(
        partial(mmcv_hook, "GradientCumulativeOptimizerHook", cumulative_iters=2), mmcv_runs, "mmcv"
    ),
    "mmcv-fp16-hook": Case(
        partial(mmcv_hook, "GradientCumulativeFp16OptimizerHook", loss_scale="dynamic"), mmcv_runs, "mmcv"
    ),
    "mmcv-apex-hook": Case(partial(mmcv_hook, "ApexOptimizerHook", update_interval=2), mmcv_runs, "mmcv"),
    "mmengine-wrapper": Case(mmengine_wrapper, mmengine_trains, "mmengine"),
    "mmengine-model": Case(mmengine_model, lambda model: model.eval()(numbers((2, 12), 0)), "mmengine"),
    "mmengine-constructor": Case(
        mmengine_constructor, lambda build: goes_on(build(network()).optimizer), "mmengine"
    ),
    "mmengine-hooks": Case(mmengine_hooks, lambda hooks: [*map(kind, hooks), hooks[0].interval], "mmengine"),
    "modelscope": Case(
        modelscope_objects, lambda pair: [*map(fields("opt_level"), pair), pair[1].stepper], "modelscope"
    ),
}
