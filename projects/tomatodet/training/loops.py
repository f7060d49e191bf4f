"""The stock loops, extended to complete the config first. A loop is the first object to get the runner."""

from typing import Any

import torch
from mmengine.device import get_device
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop, Runner, TestLoop, ValLoop
from mmyolo.registry import LOOPS

from tomatodet.training.run_setup import configure_runner
from tomatodet.utils.progress import track_progress


class _TrainLoopMixin:
    def __init__(self: Any, runner: Runner, dataloader: Any, **kwargs: Any) -> None:
        configure_runner(runner, training=True)
        super().__init__(runner, runner._train_dataloader, **kwargs)  # type: ignore[call-arg]
        self.progress_bar = None

    def run(self: Any) -> torch.nn.Module:
        try:
            return super().run()  # type: ignore[misc]
        finally:
            if self.progress_bar:
                self.progress_bar.close()

    def run_iter(self: Any, *args: Any) -> None:
        if self.runner.rank == 0:
            self.progress_bar = self.progress_bar or track_progress(
                range(self.iter, self.max_iters), "Training"
            )
            next(self.progress_bar, None)
        super().run_iter(*args)  # type: ignore[misc]


@LOOPS.register_module()
class TomatoEpochLoop(_TrainLoopMixin, EpochBasedTrainLoop):
    """`EpochBasedTrainLoop`, with its arguments, and a progress bar."""


@LOOPS.register_module()
class TomatoIterLoop(_TrainLoopMixin, IterBasedTrainLoop):
    """`IterBasedTrainLoop`, with its arguments, and a progress bar."""


@LOOPS.register_module()
class TomatoValLoop(ValLoop):
    """`ValLoop` in the precision of training. The stock loop runs float32, or float16 even after bfloat16.

    Args:
        fp16: Whether to use autocast. By default, whenever the optimizer wrapper does.
    """

    def __init__(self, runner: Runner, dataloader: Any, evaluator: Any, fp16: bool | None = None) -> None:
        configure_runner(runner, training=False)
        dtype = getattr(runner.optim_wrapper, "cast_dtype", torch.float32)
        self.dtype = None if dtype == torch.float32 else dtype
        super().__init__(
            runner, runner._val_dataloader, evaluator, dtype != torch.float32 if fp16 is None else fp16
        )

    def run_iter(self, idx: int, data_batch: Any) -> None:
        # The stock method's own autocast takes its type from this context.
        with torch.autocast(get_device(), self.dtype, enabled=self.fp16):
            super().run_iter(idx, data_batch)


@LOOPS.register_module()
class TomatoTestLoop(TestLoop):
    """`TestLoop`, with its arguments. The model takes its classes from the checkpoint."""

    def __init__(self, runner: Runner, dataloader: Any, evaluator: Any, fp16: bool = False) -> None:
        configure_runner(runner, training=False)
        super().__init__(runner, runner._test_dataloader, evaluator, fp16)
