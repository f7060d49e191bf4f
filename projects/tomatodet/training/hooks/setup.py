"""Applying a `RunSetup`: the weights, the teacher, the metric's ground truth and the epoch's seed."""

from pathlib import Path
from typing import Any

from mmengine.hooks import Hook
from mmengine.model import BaseTTAModel
from mmengine.runner import Runner, set_random_seed
from mmyolo.registry import HOOKS

from tomatodet.checkpoint.finetune import transfer_weights
from tomatodet.checkpoint.io import load_model, load_weights
from tomatodet.training.metric import TomatoMetric
from tomatodet.training.resume import get_model, restore_training_state
from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.logging import logger

LOOP_HINT = (
    "the stock Runner reads the config's top-level keys only through TomatoEpochLoop, TomatoIterLoop, "
    "TomatoValLoop and TomatoTestLoop. For stock loops use RUNNERS.build(cfg), as the stock tools do"
)


@HOOKS.register_module()
class RunSetupHook(Hook):
    """Handles `load_from` and `resume` in place of the runner, whose loader can execute a file's content.

    `load_from` may be a zoo name, and its classes are matched to the data's by name.
    """

    priority = "HIGHEST"

    def before_run(self, runner: Runner) -> None:
        if not hasattr(runner, "run_setup"):
            raise TomatodetError(LOOP_HINT)
        runner._has_loaded = True

    def before_train(self, runner: Runner) -> None:
        setup, model = runner.run_setup, get_model(runner)
        if not setup.state:
            raise TomatodetError(f"this runner was set up for testing. Build a new one to train; {LOOP_HINT}")
        if runner.val_loop is not None:
            self._bind_metrics(runner, runner.val_loop)
        if setup.teacher:
            model.bbox_head.unlabeled_classes += setup.state["unlabeled_classes"]
            teacher, _ = load_model(setup.teacher)
            try:
                model.set_teacher(teacher, setup.teacher_class_map)
            except ValueError as error:
                hint = "" if runner.cfg.get("teacher") else "; set keep_clusters=False in the config"
                raise TomatodetError(f"cannot distill from {setup.teacher}: {error}{hint}") from error

        checkpoint, setup.checkpoint = setup.checkpoint, None
        message = f"Training {setup.card.name} on {len(runner.train_dataloader.dataset)} images "
        message += f"({', '.join(setup.card.classes)}) in {runner.work_dir}"
        if checkpoint and checkpoint.training:
            restore_training_state(runner, checkpoint)
            message += f"\nResuming after epoch {runner.iter / len(runner.train_dataloader):g}"
        elif checkpoint:
            message += "\n" + transfer_weights(model, setup.card.classes, checkpoint, setup.card.class_roles)
            runner._resume = False
            runner.call_hook("after_load_checkpoint", checkpoint={"state_dict": model.state_dict()})
        source = Path(runner.cfg.filename or "")
        if source.resolve() != Path(runner.work_dir, source.name).resolve():  # never over the user's own file
            Runner.dump_config(runner)  # the completed config, once nothing has refused it
        if runner.rank == 0:
            Path(runner.work_dir, "metrics.json").unlink(missing_ok=True)  # it marks a finished run
            logger.info(message)

    def before_train_epoch(self, runner: Runner) -> None:
        set_random_seed(hash((runner.seed, runner.iter, runner.rank)) % 2**32)

    def before_val(self, runner: Runner) -> None:
        self._bind_metrics(runner, runner.val_loop)
        self._load_test_weights(runner)

    def before_test(self, runner: Runner) -> None:
        self._bind_metrics(runner, runner.test_loop)
        self._load_test_weights(runner)

    def _bind_metrics(self, runner: Runner, loop: Any) -> None:
        setup = runner.run_setup
        for metric in loop.evaluator.metrics:
            if isinstance(metric, TomatoMetric) and metric.card is None:
                metric.bind_dataset(loop.dataloader.dataset, setup.card, bool(setup.state))

    def _load_test_weights(self, runner: Runner) -> None:
        checkpoint, runner.run_setup.checkpoint = runner.run_setup.checkpoint, None
        if checkpoint:
            model = get_model(runner)
            model = model.module if isinstance(model, BaseTTAModel) else model
            load_weights(model, checkpoint.state_dict, checkpoint.card.name)
            runner._resume = False
            runner.call_hook("after_load_checkpoint", checkpoint={"state_dict": model.state_dict()})
