"""The files that each epoch writes: best.pth, last.pth and history.csv."""

import math
import time
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

from mmengine.hooks import CheckpointHook, Hook
from mmengine.runner import Runner
from mmyolo.registry import HOOKS

from tomatodet.checkpoint.io import get_checkpoint_meta, save_checkpoint
from tomatodet.checkpoint.migration import RUN_STATE_KEY
from tomatodet.checkpoint.unpickling import to_plain_data
from tomatodet.evaluation.metrics import METRICS
from tomatodet.training.config import uses_own_head
from tomatodet.training.resume import collect_training_state
from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.logging import logger
from tomatodet.utils.tables import write_csv

HistoryRow = dict[str, float]


def compute_fitness(runner: Runner, row: HistoryRow) -> float | None:
    """Return the score that selects best.pth, or None if the epoch was not validated.

    It is the metric of `CheckpointHook.save_best` if set, else 0.1 mAP50 + 0.9 mAP50-95 of `TomatoMetric`,
    else the evaluator's first metric.
    """
    metric_names = list(row)[list(row).index("loss") + 1 :]
    if not metric_names:
        return None
    for hook in runner.hooks:
        if isinstance(hook, CheckpointHook) and hook.save_best and hook.key_indicators[0] in row:
            return row[hook.key_indicators[0]] * (-1 if hook.rules[0] == "less" else 1)
    if "map50_95" in row:
        return 0.1 * row["map50"] + 0.9 * row["map50_95"]
    return row[metric_names[0]]


@HOOKS.register_module()
class BestAndLastHook(Hook):
    """Writes best.pth, last.pth and history.csv atomically after each epoch and its validation.

    In an iteration-based loop it writes them after each validation. It also adds the model card to the
    files of `CheckpointHook`, and reduces them to plain data. Until the first validation, best.pth holds the
    latest weights.

    Args:
        early_stop_epochs: Stop after this many epochs without a new best.pth. None never stops.
    """

    priority = "LOW"  # after `EMAHook`, before `CheckpointHook`

    def __init__(self, early_stop_epochs: int | None = None) -> None:
        self.early_stop_epochs = early_stop_epochs
        self.metrics: HistoryRow = {}
        self.recorded_iter: int | None = None  # None outside training

    def before_train(self, runner: Runner) -> None:
        self.run_state = runner.run_setup.state
        self.recorded_iter, self.start_time = runner.iter, time.perf_counter()
        self._check_early_stop(runner)

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        self.loss_names = [name for name in outputs if "loss" in name and name != "loss"]
        scalars = runner.message_hub.log_scalars
        for name in self.loss_names:
            if (key := f"train/{name}") in scalars and not math.isfinite(value := scalars[key].current()):
                raise TomatodetError(
                    f"{name} is {value} in epoch {runner.epoch + 1}; lower optim_wrapper.optimizer.lr "
                    f"(now {runner.optim_wrapper.defaults['lr']:g})"
                )

    def after_val_epoch(self, runner: Runner, metrics: Any = None) -> None:
        self.metrics = {name: float(value) for name, value in metrics.items() if isinstance(value, Real)}
        if "best_conf" in metrics:
            runner.run_setup.card = replace(runner.run_setup.card, conf=round(metrics["best_conf"], 3))

    # mmengine has no event for the end of an epoch and its optional validation; the first of these is it.
    def after_val(self, runner: Runner) -> None:
        self._record_epoch(runner)

    def before_train_epoch(self, runner: Runner) -> None:
        self._record_epoch(runner)

    def after_train(self, runner: Runner) -> None:
        self._record_epoch(runner)

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        checkpoint["meta"].update(get_checkpoint_meta(runner.run_setup.card))
        checkpoint[RUN_STATE_KEY] = self.run_state
        checkpoint["message_hub"].update(log_scalars={}, resumed_keys={})
        checkpoint.update({key: to_plain_data(checkpoint[key]) for key in checkpoint if key != "state_dict"})

    def _record_epoch(self, runner: Runner) -> None:
        if self.recorded_iter is None or runner.iter == self.recorded_iter:
            return
        row = self._build_row(runner, runner.iter - self.recorded_iter)
        self.run_state["history"].append(row)
        self.recorded_iter, self.start_time, self.metrics = runner.iter, time.perf_counter(), {}
        fitness, best = compute_fitness(runner, row), self.run_state["best"]
        # Of equal scores the latest wins, since early epochs all score 0.
        is_best = fitness is not None and (best is None or not fitness < best["fitness"])
        if is_best:
            self.run_state["best"] = {"epoch": row["epoch"], "fitness": fitness}
        self._check_early_stop(runner)
        if runner.rank == 0:
            self._save_files(runner, is_best or self.run_state["best"] is None)
            scores = "".join(f", {title} {row[name]:.3f}" for name, title in METRICS.items() if name in row)
            epoch_count = runner.max_iters / len(runner.train_dataloader)
            logger.info(f"Epoch {row['epoch']:g}/{epoch_count:g}: loss {row['loss']:.3f}{scores}")

    def _build_row(self, runner: Runner, iter_count: int) -> HistoryRow:
        scalars, history = runner.message_hub.log_scalars, self.run_state["history"]
        # `TaskAlignedHead` sums its losses over the batch; the history holds them per image.
        batch_size = runner.cfg.train_dataloader.batch_size * runner.world_size
        divisor = batch_size if uses_own_head(runner.cfg) else 1
        losses = {
            name: float(scalars[f"train/{name}"].mean(iter_count)) / divisor for name in self.loss_names
        }
        return {
            "epoch": runner.iter / len(runner.train_dataloader),
            "seconds": time.perf_counter() - self.start_time + (history[-1]["seconds"] if history else 0),
            "lr": float(scalars["train/lr"].current()),
            **losses,
            "loss": sum(losses.values()),
            **self.metrics,
        }

    def _save_files(self, runner: Runner, is_best: bool) -> None:
        work_dir, card, history = Path(runner.work_dir), runner.run_setup.card, self.run_state["history"]
        training_state = collect_training_state(runner)
        state_dict = training_state.pop("state_dict")
        if is_best:
            save_checkpoint(work_dir / "best.pth", state_dict, card)
        other_names = (name for row in history for name in row if name not in ("loss", "best_conf"))
        names = dict.fromkeys(["epoch", "seconds", "lr", *self.loss_names, *METRICS, *other_names])
        rows = ([_round_cell(row.get(name)) for name in names] for row in history)
        write_csv(work_dir / "history.csv", list(names), rows)
        # last.pth is written last: until then, a resumed run repeats this epoch and rewrites its files.
        save_checkpoint(work_dir / "last.pth", state_dict, card, training_state)

    def _check_early_stop(self, runner: Runner) -> None:
        best, history = self.run_state["best"], self.run_state["history"]
        if self.early_stop_epochs and best and history[-1]["epoch"] - best["epoch"] >= self.early_stop_epochs:
            runner.train_loop.stop_training = True


def _round_cell(value: float | None) -> float | str:
    if value is None:
        return ""
    return int(value) if float(value).is_integer() else float(f"{value:.6g}")
