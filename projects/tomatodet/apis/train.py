"""Training a detector: `tomatodet train` and tools/train.py."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmengine import Config
from mmengine.dist import barrier, is_main_process
from mmengine.evaluator import Evaluator
from mmengine.runner import TestLoop

from tomatodet.apis.evaluate_config import build_config, resolve_data_roots, write_metric_report
from tomatodet.checkpoint.io import Checkpoint, read_checkpoint
from tomatodet.checkpoint.migration import RUN_STATE_KEY
from tomatodet.checkpoint.unpickling import to_plain_data
from tomatodet.stack.config_files import get_run_name, read_config
from tomatodet.training.config import BATCH, EPOCHS, SEED, find_datasets
from tomatodet.training.datasets import reuse_loaded_sources
from tomatodet.training.metric import TomatoMetric
from tomatodet.training.resume import read_resumed_checkpoint
from tomatodet.training.run_setup import prepare_training
from tomatodet.training.runner import TomatoRunner, init_process_group, open_runner
from tomatodet.training.work_dir import open_work_dir
from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.logging import logger


def train(
    model: str | Path,
    data: str | Path | Sequence[str | Path] | None = None,
    *,
    epochs: int | None = None,
    imgsz: int | None = None,
    batch: int | None = None,
    weights: str | Path | None = None,
    work_dir: str | Path | None = None,
    resume: bool | str | Path = False,
    keep_classes: bool = False,
    class_roles: Mapping[str, str] | None = None,
    seed: int | None = None,
    recipe: str | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    launcher: str = "none",
    verbose: bool = False,
) -> Path:
    """Train a detector, write the report on its best weights, and return the work directory.

    Args:
        model: A model name, or a tomatodet, mmdet, mmyolo or mmrotate config file.
        data: One or several labelled directories. By default the config's datasets.
        epochs: The run's length.
        imgsz: The images' long side, in pixels.
        batch: Images per batch and process.
        weights: A zoo name or a checkpoint to start from, or "none".
        work_dir: The run's directory. By default a new one in `work_dirs/`.
        resume: Continue the run in `work_dir`, or from this checkpoint. Its arguments need no repeating.
        keep_classes: In an oriented model, keep the data's classes instead of merging all fruit.
        class_roles: `fruit`, `cluster` or `other` by class name, where the name alone does not tell.
        seed: The random seed.
        recipe: "paper" or "recommended" replaces all of the config but its model.
        cfg_options: Config values by dotted key. A key that nothing reads is refused.
        launcher: mmengine's launcher of a distributed run.
        verbose: Print mmengine's log.
    """
    arguments = {
        "data_root": resolve_data_roots(data),
        "imgsz": imgsz,
        EPOCHS: epochs,
        BATCH: batch,
        SEED: seed,
        "load_from": weights and str(weights),
        "keep_classes": keep_classes or None,
        "class_roles": dict(class_roles) if class_roles else None,
        "recipe": recipe,
    }
    overrides = {
        **(cfg_options or {}),
        **{key: value for key, value in arguments.items() if value is not None},
    }
    cfg = read_config(model)
    cfg.launcher = launcher
    init_process_group(cfg)
    configured_resume = overrides.pop("resume", cfg.get("resume", False))
    configured_work_dir = overrides.pop("work_dir", cfg.get("work_dir"))
    resume = resume or configured_resume
    resume_path = None if isinstance(resume, bool | None) else Path(resume)
    work_dir = work_dir or configured_work_dir or (resume_path and resume_path.parent)
    with open_work_dir(work_dir, get_run_name(model), bool(resume)) as work_dir, reuse_loaded_sources():
        resumed = read_resumed_checkpoint(work_dir, resume_path) if resume else None
        if resumed and resumed.training:
            overrides = _merge_overrides(resumed.training[RUN_STATE_KEY].get("overrides", {}), overrides)
        cfg = build_config(cfg, overrides, training=True)
        cfg.update(work_dir=str(work_dir), resume=bool(resume), launcher=launcher)
        setup = prepare_training(cfg, resumed)
        if resumed and _is_finished(cfg, resumed):
            logger.info(f"The run in {work_dir} is already finished")
            return work_dir
        for key, value in overrides.items():
            if key.endswith(".num_classes") and value != len(setup.card.classes) and find_datasets(cfg):
                raise TomatodetError(
                    f"{key}={value} would have no effect: the classes are {setup.card.classes}"
                )
        setup.card = replace(setup.card, name=get_run_name(model))
        setup.state["overrides"] = to_plain_data(overrides)
        with open_runner(cfg, setup, verbose) as runner:
            try:
                runner.train()
            except KeyboardInterrupt:
                logger.warning(f"Interrupted. `resume` continues the run in {work_dir} from its last epoch.")
                raise
            _report_best_weights(runner)
    return work_dir


def _merge_overrides(previous: dict[str, Any], current: dict[str, Any]) -> dict[str, Any]:
    for key in ("load_from", "recipe"):
        if key in current and previous.get(key, current[key]) != current[key]:
            raise TomatodetError(
                f"the run has {key}={previous.get(key)}, so it cannot resume with {current[key]}"
            )
    return {**previous, **current}


def _is_finished(cfg: Config, resumed: Checkpoint) -> bool:
    meta = (resumed.training or {})["meta"]
    unit = "epoch" if "max_epochs" in cfg.train_cfg else "iter"
    return meta[unit] >= cfg.train_cfg[f"max_{unit}s"] and Path(cfg.work_dir, "metrics.json").exists()


def _report_best_weights(runner: TomatoRunner) -> None:
    """Score best.pth on the validation images in float32, and write the report."""
    if runner.val_loop is None:
        return
    barrier()  # the first process writes best.pth
    runner.run_setup.checkpoint = best = read_checkpoint(Path(runner.work_dir, "best.pth"))
    metric = TomatoMetric()
    runner._test_loop = TestLoop(runner, runner.val_dataloader, Evaluator(metric))
    runner.test_loop.run()
    if is_main_process():
        write_metric_report(
            Path(runner.work_dir), metric, best.card, {"weights": "best.pth", "seed": runner.seed}
        )
