"""Logging the losses without waiting for the GPU after each step."""

from typing import Any

import torch
from mmengine.hooks import LoggerHook, RuntimeInfoHook
from mmengine.runner import Runner
from mmyolo.registry import HOOKS


@HOOKS.register_module()
class DeferredRuntimeInfoHook(RuntimeInfoHook):
    """Copies the losses to the host when `LoggerHook` prints them. The stock hook does so after each step."""

    def before_train(self, runner: Runner) -> None:
        super().before_train(runner)
        self.pending: list[tuple[str, torch.Tensor]] = []
        self.interval = next((hook.interval for hook in runner.hooks if isinstance(hook, LoggerHook)), 50)

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        self.pending += [(name, value.detach()) for name, value in outputs.items()]
        if (grad_norm := getattr(runner.optim_wrapper, "grad_norm", None)) is not None:
            self.pending.append(("grad_norm", grad_norm))
        is_logged = self.every_n_inner_iters(batch_idx, self.interval)
        is_last = self.end_of_epoch(runner.train_dataloader, batch_idx) or self.is_last_train_iter(runner)
        if is_logged or is_last:
            self._flush_scalars(runner)

    def before_val(self, runner: Runner) -> None:
        if getattr(self, "pending", None):  # an iteration-based loop validates at any step
            self._flush_scalars(runner)
        super().before_val(runner)

    def _flush_scalars(self, runner: Runner) -> None:
        names, tensors = zip(*self.pending, strict=True)
        values = torch.stack([tensor.to(tensors[0]) for tensor in tensors]).tolist()
        for name, value in zip(names, values, strict=True):
            runner.message_hub.update_scalar(f"train/{name}", value)
        self.pending.clear()
