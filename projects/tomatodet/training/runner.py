"""Our configs' `runner_type`, and its use by our commands. The configs also run on the stock `Runner`."""

from collections.abc import Iterator
from contextlib import contextmanager
from logging import FileHandler
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from mmengine import Config
from mmengine.device import get_device
from mmengine.dist import init_dist, is_distributed, master_only
from mmengine.logging import MMLogger
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODEL_WRAPPERS
from mmengine.runner import Runner
from mmyolo.registry import RUNNERS

from tomatodet.models.precision import optimize_for_training
from tomatodet.training.config import add_custom_import, find_configs, uses_own_head
from tomatodet.training.metric import TomatoMetric
from tomatodet.training.run_setup import RunSetup, attach_setup, configure_runner
from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.fileio import atomic_path

LOOP_TYPES = {"EpochBasedTrainLoop": "mmyolo.TomatoEpochLoop", "IterBasedTrainLoop": "mmyolo.TomatoIterLoop"}


def init_process_group(cfg: Config) -> None:
    """Start the process group for `cfg.launcher`. mmengine would require a GPU even for gloo."""
    if cfg.get("launcher", "none") == "none" or is_distributed():
        return
    if get_device() == "cpu":
        torch.distributed.init_process_group("gloo")
    else:
        init_dist(cfg.launcher, **cfg.get("env_cfg", {}).get("dist_cfg", {}))


def add_required_modules(cfg: Config) -> None:
    """Add the hooks and the metric that write and score a run, where a config lacks them."""
    if cfg.get("runner_type", "Runner") not in ("Runner", "mmyolo.TomatoRunner"):
        raise TomatodetError(f"runner_type={cfg.runner_type!r} is not supported: use the stock tools")
    cfg.default_hooks = cfg.get("default_hooks") or {}
    for key, hook_type in (("setup", "RunSetupHook"), ("best_and_last", "BestAndLastHook")):
        if not any(find_configs([cfg.default_hooks, cfg.get("custom_hooks")], hook_type)):
            cfg.default_hooks[key] = {"type": f"mmyolo.{hook_type}"}
    for key in ("val_evaluator", "test_evaluator"):
        if cfg.get(key) and not any(find_configs(cfg[key], "TomatoMetric")):
            has_metrics = isinstance(cfg[key], dict) and "metrics" in cfg[key]
            parent, name = (cfg[key], "metrics") if has_metrics else (cfg, key)
            metrics = [parent[name]] if isinstance(parent[name], dict) else parent[name]
            parent[name] = [*metrics, {"type": "mmyolo.TomatoMetric"}]
    if (loop_type := (cfg.get("train_cfg") or {}).get("type")) in LOOP_TYPES:
        cfg.train_cfg.type = LOOP_TYPES[loop_type]
    add_custom_import(cfg, "tomatodet.training")


def get_metric(loop: Any) -> TomatoMetric:
    """Return the `TomatoMetric` of a validation or test loop."""
    return next(metric for metric in loop.evaluator.metrics if isinstance(metric, TomatoMetric))


@RUNNERS.register_module()
class TomatoRunner(Runner):
    """`Runner` that completes the config for any loop type, and supports distributed runs on CPUs.

    It also writes the files of `CheckpointHook` atomically, and keeps the saved config if a run is refused.
    """

    run_setup: RunSetup

    def setup_env(self, env_cfg: dict) -> None:
        init_process_group(self.cfg)
        super().setup_env(env_cfg)

    def build_train_loop(self, loop: Any) -> Any:
        configure_runner(self, training=True)
        return super().build_train_loop(loop)

    def build_val_loop(self, loop: Any) -> Any:
        configure_runner(self, training=False)
        return super().build_val_loop(loop)

    def build_test_loop(self, loop: Any) -> Any:
        configure_runner(self, training=False)
        return super().build_test_loop(loop)

    def build_logger(
        self, log_level: int | str = "INFO", log_file: str | None = None, **kwargs: Any
    ) -> MMLogger:
        # mmengine shares instances by name, and two runs may start within one second.
        return super().build_logger(log_level, log_file, name=uuid4().hex, **kwargs)

    def build_message_hub(self, message_hub: dict | None = None) -> Any:
        return super().build_message_hub({"name": uuid4().hex})

    def build_visualizer(self, visualizer: Any = None) -> Any:
        return super().build_visualizer(visualizer and {**visualizer, "name": uuid4().hex})

    def wrap_model(self, model_wrapper_cfg: dict | None, model: torch.nn.Module) -> torch.nn.Module:
        if uses_own_head(self.cfg):
            optimize_for_training(getattr(model, "module", model))
        if self.distributed and get_device() == "cpu":
            wrapper_cfg = model_wrapper_cfg or {
                "broadcast_buffers": False,
                "find_unused_parameters": self.cfg.get("find_unused_parameters", False),
            }
            defaults = {"type": "MMDistributedDataParallel", "module": revert_sync_batchnorm(model)}
            return MODEL_WRAPPERS.build(wrapper_cfg, default_args=defaults)
        return super().wrap_model(model_wrapper_cfg, model)

    def dump_config(self) -> None:
        """Do nothing: `RunSetupHook` saves the config once the run is accepted."""

    @master_only
    def save_checkpoint(self, out_dir: str, filename: str, *args: Any, **kwargs: Any) -> None:
        if "://" in str(out_dir):  # remote storage
            super().save_checkpoint(out_dir, filename, *args, **kwargs)
            return
        with atomic_path(Path(out_dir, filename)) as temporary_path:
            super().save_checkpoint(str(temporary_path.parent), temporary_path.name, *args, **kwargs)


class QuietRunner(TomatoRunner):
    """Writes mmengine's log to its file only."""

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        logger = super().build_logger(*args, **kwargs)
        logger.handlers[0].setLevel("ERROR")
        return logger


@contextmanager
def open_runner(cfg: Config, setup: RunSetup, verbose: bool) -> Iterator[TomatoRunner]:
    """Yield the runner of a completed config. A module that refuses its arguments raises `TomatodetError`.

    Args:
        cfg: The config, as `prepare_training` or `prepare_test` left it.
        setup: What that function returned.
        verbose: Whether to print mmengine's log.
    """
    runner = None
    try:
        runner = (TomatoRunner if verbose else QuietRunner).from_cfg(cfg)
        attach_setup(runner, setup)
        yield runner
    except (AssertionError, ImportError, KeyError, TypeError, ValueError) as error:
        if runner is not None and {"epoch", "eta"} & runner.message_hub.runtime_info.keys():
            raise  # a loop had started
        raise TomatodetError(f"cannot build what {cfg.filename} describes: {error}") from error
    finally:
        # The logger stays mmengine's current one, and any later `init_weights` writes to its file handlers.
        for handler in list(runner.logger.handlers) if runner else ():
            if isinstance(handler, FileHandler):
                runner.logger.removeHandler(handler)  # type: ignore[union-attr]
                handler.close()
