"""Three of the runner's hooks. They act as the stock ones do, unless a wrapper is ours."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from mmengine import hooks
from mmengine.optim import OptimWrapperDict

from surestep.integrations.mmengine.averaging import follow_masters
from surestep.integrations.mmengine.wrapper import SurestepOptimWrapper


class CheckpointHook(hooks.CheckpointHook):
    """Only rank 0 saves, so the ranks first share the open window."""

    def before_run(self, runner: Any) -> None:
        # Nearly every runner has this hook, so it reaches the EMA hooks that the registry did not build.
        for hook in runner.hooks:
            if isinstance(hook, hooks.EMAHook) and hasattr(hook, "ema_model"):
                follow_masters(hook, _ours(runner))

    def after_val_epoch(self, runner: Any, metrics: Any) -> None:
        self._share(runner)  # now, since ranks with a validation loss each may disagree on saving again
        super().after_val_epoch(runner, metrics)

    def _save_checkpoint_with_step(self, runner: Any, step: int, meta: dict[str, Any]) -> None:
        self._share(runner)
        super()._save_checkpoint_with_step(runner, step, meta)

    def _share(self, runner: Any) -> None:
        for wrapper in _ours(runner):
            if self.save_optimizer and wrapper._embedded:
                wrapper._embedded.checkpoint.share()


class EMAHook(hooks.EMAHook):
    """Of half weights, it averages the masters, in fp32."""

    def before_run(self, runner: Any) -> None:
        super().before_run(runner)
        follow_masters(self, _ours(runner))


class ParamSchedulerHook(hooks.ParamSchedulerHook):
    """From a skip until the next applied update, the schedulers that count iterations stand still.

    That update then has the rate of the skipped one, whatever the window, and nothing has to be undone.
    """

    def after_train_iter(self, runner: Any, *args: Any, **kwargs: Any) -> None:
        due, held = runner.param_schedulers, runner.optim_wrapper
        if isinstance(due, dict):
            due = {name: each for name, each in due.items() if not _skipped(held[name])}
        elif _skipped(held):
            return
        super().after_train_iter(SimpleNamespace(param_schedulers=due), *args, **kwargs)


def _ours(runner: Any) -> list[SurestepOptimWrapper]:
    held = runner.optim_wrapper
    wrappers = held.values() if isinstance(held, OptimWrapperDict) else [held]
    return [wrapper for wrapper in wrappers if isinstance(wrapper, SurestepOptimWrapper)]


def _skipped(wrapper: Any) -> bool:
    return isinstance(wrapper, SurestepOptimWrapper) and wrapper._skipped
