"""Gradient accumulation up to a fixed number of images per optimizer step."""

from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmyolo.registry import HOOKS

from tomatodet.training.optimizers.optim_wrapper import AutocastOptimWrapper
from tomatodet.utils.errors import TomatodetError


@HOOKS.register_module()
class NominalBatchHook(Hook):
    """Sums the gradients of as many batches as hold `batch_size` images, whatever the real batch size.

    The count rises from 1 during the warm-up of `WarmupDecayScheduler`. An explicit
    `optim_wrapper.accumulative_counts` takes precedence, with its usual meaning.

    Args:
        batch_size: Images per optimizer step, over all processes.
    """

    def __init__(self, batch_size: int = 64) -> None:
        self.batch_size = batch_size
        self.batches_per_step: float | None = None

    def before_train(self, runner: Runner) -> None:
        if "accumulative_counts" in runner.cfg.optim_wrapper:
            return
        if not isinstance(runner.optim_wrapper, AutocastOptimWrapper):
            raise TomatodetError("NominalBatchHook needs optim_wrapper.type='mmyolo.AutocastOptimWrapper'")
        self.batches_per_step = self.batch_size / (runner.cfg.train_dataloader.batch_size * runner.world_size)
        # The loss sums over a step's images, so the weight decay scales with their real number.
        for group in runner.optim_wrapper.param_groups:
            group["weight_decay"] *= max(round(self.batches_per_step), 1) / self.batches_per_step

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        if self.batches_per_step is not None:
            schedulers = runner.param_schedulers or ()
            progress = min((getattr(scheduler, "warmup_progress", 1) for scheduler in schedulers), default=1)
            runner.optim_wrapper.summed_counts = max(round(1 + (self.batches_per_step - 1) * progress), 1)
