"""The moving average of the weights, which is validated and saved in their place."""

import math
from typing import Any

import torch
from mmengine.dist import broadcast
from mmengine.hooks import EMAHook
from mmengine.runner import Runner
from mmyolo.registry import HOOKS


@HOOKS.register_module()
class WeightAverageHook(EMAHook):
    """`EMAHook` with one fused update per optimizer step, where the stock hook loops after each batch.

    It averages batch norm statistics too. If the config has another `EMAHook`, that one replaces it.

    Args:
        decay: The limit of the decay, which is `decay * (1 - exp(-steps / ramp_steps))`.
        ramp_steps: The time constant of the decay's ramp, in optimizer steps.
        horizon: If given, the average instead spans this fraction of the steps so far.
    """

    def __init__(self, decay: float = 0.9999, ramp_steps: int = 2000, horizon: float | None = None) -> None:
        super().__init__(ema_type="mmengine.ExponentialMovingAverage", update_buffers=True)
        self.decay, self.ramp_steps, self.horizon = decay, ramp_steps, horizon

    def before_run(self, runner: Runner) -> None:
        other_hooks = [hook for hook in runner.hooks if hook is not self]
        if any(isinstance(hook, EMAHook) for hook in other_hooks):
            runner._hooks = other_hooks
        elif not hasattr(self, "ema_model"):  # `test` after `train` scores the average
            super().before_run(runner)

    def before_train(self, runner: Runner) -> None:
        state_dict = self.src_model.state_dict()
        if runner.iter == 0:  # `before_run` precedes weight initialization
            self.ema_model.module.load_state_dict(state_dict)
        names = [name for name, tensor in state_dict.items() if tensor.is_floating_point()]
        self.source_tensors = [state_dict[name] for name in names]
        self.averaged_tensors = [self.ema_model.avg_parameters[name] for name in names]

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if not runner.optim_wrapper.should_update():  # gradients are still accumulating
            return
        step_count = int(self.ema_model.steps.add_(1))  # this buffer is on the CPU
        if self.horizon:
            weight = 1 / max(self.horizon * step_count, 1)
        else:
            weight = 1 - self.decay * (1 - math.exp(-step_count / self.ramp_steps))
        torch._foreach_lerp_(self.averaged_tensors, self.source_tensors, weight)

    def before_val_epoch(self, runner: Runner) -> None:
        for buffer in self.ema_model.module.buffers():
            broadcast(buffer)  # each process has its own batch norm statistics
        super().before_val_epoch(runner)
