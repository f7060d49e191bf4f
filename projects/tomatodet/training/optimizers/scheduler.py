"""The recipes' learning rate schedule."""

from typing import Any

import numpy as np
from mmengine.optim import OptimWrapper, _ParamScheduler
from mmyolo.registry import PARAM_SCHEDULERS

from tomatodet.utils.errors import TomatodetError


@PARAM_SCHEDULERS.register_module()
class WarmupDecayScheduler(_ParamScheduler):
    """A linear warm-up, a constant learning rate, then a linear decay to the end of the run.

    Stock schedulers take their milestones as absolute numbers. This one takes fractions of the run, so it
    follows `train_cfg.max_epochs`. The defaults are the papers' recipe.

    Args:
        optimizer: The optimizer wrapper.
        end: The iteration at which the decay ends. The runner sets it.
        begin: The iteration at which the warm-up starts.
        epoch_length: Iterations per epoch. The runner sets it if `convert_to_iter_based=True`.
        warmup_epochs: The length of the warm-up.
        min_warmup_iters: The minimum length of the warm-up.
        warmup_bias_lr: The initial learning rate of biases. Other parameters start from 0.
        warmup_momentum: The initial momentum, for optimizers that have one.
        hold_fraction: The fraction of the run before the decay starts.
        final_lr_factor: The final learning rate, relative to the base one.
        decay_by_epoch: Whether the decay advances once per epoch instead of once per iteration.
        by_epoch: Must be False: the scheduler steps after each iteration.
    """

    def __init__(
        self,
        optimizer: OptimWrapper,
        end: int,
        begin: int = 0,
        epoch_length: int = 0,
        warmup_epochs: float = 3,
        min_warmup_iters: int = 100,
        warmup_bias_lr: float = 0.1,
        warmup_momentum: float = 0.8,
        hold_fraction: float = 0,
        final_lr_factor: float = 0.01,
        decay_by_epoch: bool = True,
        by_epoch: bool = True,
    ) -> None:
        if by_epoch or (not epoch_length and (warmup_epochs or decay_by_epoch)):
            raise TomatodetError(
                "WarmupDecayScheduler needs convert_to_iter_based=True, or in an iteration-based run "
                "by_epoch=False, warmup_epochs=0 and decay_by_epoch=False"
            )
        self.warmup_iters = max(warmup_epochs * epoch_length, min_warmup_iters, 1)
        self.warmup_momentum = warmup_momentum
        self.hold_fraction, self.final_lr_factor = hold_fraction, final_lr_factor
        self.decay_interval = epoch_length if decay_by_epoch else 1
        # Scaled by each group's `lr_mult`, so that a frozen bias stays frozen during the warm-up.
        bias_factor = warmup_bias_lr / (optimizer.defaults["lr"] or 1)
        self.start_lrs = [
            group["lr"] * bias_factor * group.get("is_bias", 0) for group in optimizer.param_groups
        ]
        self.momentums = [group.get("momentum") for group in optimizer.param_groups]
        super().__init__(optimizer, "lr", begin, end, by_epoch=False)

    @classmethod
    def build_iter_from_epoch(
        cls, *, epoch_length: int, end: float, begin: float = 0, **kwargs: Any
    ) -> "WarmupDecayScheduler":
        """Build the scheduler from `begin` and `end` in epochs."""
        bounds = {"begin": int(begin * epoch_length), "end": int(end * epoch_length)}
        return cls(**{**kwargs, **bounds, "by_epoch": False}, epoch_length=epoch_length)

    @property
    def warmup_progress(self) -> float:
        """The completed fraction of the warm-up."""
        return min(self.last_step / self.warmup_iters, 1)

    def _get_value(self) -> list[float]:
        progress = (self.last_step - self.last_step % self.decay_interval) / (self.end - self.begin)
        factor = float(np.interp(progress, [self.hold_fraction, 1], [1, self.final_lr_factor]))
        for group, momentum in zip(self.optimizer.param_groups, self.momentums, strict=True):
            if momentum:
                group["momentum"] = self._interpolate_warmup(self.warmup_momentum, momentum)
        pairs = zip(self.start_lrs, self.base_values, strict=True)
        return [self._interpolate_warmup(start_lr, base_lr * factor) for start_lr, base_lr in pairs]

    def _interpolate_warmup(self, start: float, end: float) -> float:
        return start + (end - start) * self.warmup_progress
