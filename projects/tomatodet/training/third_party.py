"""Rewriting an mmdet, mmyolo or mmrotate config to run on a labelled directory and on this machine."""

import math
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from mmengine import Config, ConfigDict
from mmengine.dist import get_world_size
from mmengine.runner.checkpoint import CheckpointLoader, get_external_models, get_torchvision_models

from tomatodet.checkpoint.io import read_checkpoint
from tomatodet.models.box_type import is_oriented
from tomatodet.training.config import DATALOADER_KEYS, add_custom_import
from tomatodet.training.datasets import load_sources
from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.logging import logger

DATASET_TYPE = "mmyolo.TomatoDataset"
METRIC_TYPE = "mmyolo.TomatoMetric"
# The mmengine checkpoint scheme under which `init_cfg` reads a local file without executing it.
CHECKPOINT_SCHEME = "tomatodet://"
MAX_WARMUP_FRACTION = 0.1

# Keys whose value is a number of epochs, in epoch-based schedulers and in hooks.
_SCHEDULER_EPOCH_KEYS = ("begin", "end", "T_max", "step_size", "milestones")
_HOOK_EPOCH_KEYS = ("max_epochs", "total_epochs", "switch_epoch", "num_last_epochs")
# For each of mmyolo's scheduler hooks: its key for the minimum warm-up iterations, and its default epochs.
_WARMUP_HOOKS = {
    "YOLOv5ParamSchedulerHook": ("warmup_mim_iter", 3),
    "PPYOLOEParamSchedulerHook": ("warmup_min_iter", 5),
}
_DEFAULT_WARMUP_ITERATIONS = 1000


def is_third_party(cfg: Config) -> bool:
    """Return whether `cfg` does not inherit tomatodet's `default_runtime.py`."""
    return "imgsz" not in cfg


def adapt_config(
    cfg: Config,
    data_roots: Sequence[str] | None,
    original_max_epochs: int | None = None,
    *,
    cfg_options: Mapping[str, Any] | None = None,
    training: bool = True,
) -> None:
    """Rewrite a third-party config in place. Its model, pipelines, optimizer and loops stay its own.

    Args:
        cfg: The config, with the user's options merged.
        data_roots: Labelled directories that replace its datasets, or None to keep them.
        original_max_epochs: The file's `train_cfg.max_epochs`. If the merged value differs, the epochs in
            schedulers and hooks are scaled by the same ratio.
        cfg_options: The dotted keys that the user set. They override the rewrite.
        training: Whether the config is to be trained, and not only tested.
    """
    if data_roots:
        _replace_datasets(cfg, [str(root) for root in data_roots])
    if training and (max_epochs := cfg.train_cfg.get("max_epochs")):
        if original_max_epochs and original_max_epochs != max_epochs:
            _scale_epochs(cfg, max_epochs / original_max_epochs)
        if data_roots:
            _limit_warmup(cfg, max_epochs, _count_epoch_iterations(cfg, data_roots))
    cfg.merge_from_dict(dict(cfg_options or {}))

    _resolve_pretrained_weights(cfg, training)
    if training:
        _check_albumentations(cfg)
    if not torch.cuda.is_available():
        _replace_cuda_only_losses(cfg)
    if training and "batch_size_per_gpu" in cfg.optim_wrapper.get("optimizer", {}):
        cfg.optim_wrapper.optimizer.batch_size_per_gpu = cfg.train_dataloader.batch_size


@CheckpointLoader.register_scheme(prefixes=CHECKPOINT_SCHEME)
def load_from_tomatodet(filename: str, map_location: object = None) -> dict[str, Any]:
    """Read `tomatodet://PATH` for mmengine, whose own loader unpickles whatever a file holds."""
    return {"state_dict": read_checkpoint(filename.removeprefix(CHECKPOINT_SCHEME)).state_dict}


def _iterate_dicts(value: Any, key: str = "") -> Iterator[tuple[str, dict]]:
    """Yield every dict in `value` with its dotted key, parents first."""
    if isinstance(value, dict):
        yield key, value
        for name, child in list(value.items()):
            yield from _iterate_dicts(child, f"{key}.{name}")
    elif isinstance(value, list | tuple):
        for index, child in enumerate(value):
            yield from _iterate_dicts(child, f"{key}.{index}")


def _get_type_name(entry: Mapping[str, Any]) -> str:
    """Return an entry's `type` without its scope. In a pure Python config the type is a class."""
    entry_type = entry.get("type", "")
    return getattr(entry_type, "__name__", str(entry_type)).rpartition(".")[2]


def _list_schedulers(cfg: Config) -> list[dict]:
    return [entry for _, entry in _iterate_dicts(cfg.get("param_scheduler")) if "type" in entry]


def _list_hooks(cfg: Config) -> list[dict]:
    hooks = [*(cfg.get("default_hooks") or {}).values(), *(cfg.get("custom_hooks") or ())]
    return [hook for hook in hooks if hook]


def _replace_datasets(cfg: Config, data_roots: list[str]) -> None:
    if not (cfg.get("train_dataloader") and cfg.get("val_dataloader")):
        raise TomatodetError(
            f"{cfg.filename} needs a `train_dataloader` and a `val_dataloader` to take `data`"
        )
    oriented = is_oriented(cfg)
    cfg.data_root = data_roots
    cfg.test_dataloader = cfg.get("test_dataloader") or cfg.val_dataloader.copy()
    cfg.test_cfg = cfg.get("test_cfg") or {}
    for name in DATALOADER_KEYS:
        arguments = {"data_root": data_roots, "oriented": oriented, "test_mode": name != "train_dataloader"}
        cfg[name].dataset = _replace_source_dataset(cfg[name].dataset, arguments)
    cfg.val_evaluator, cfg.test_evaluator = {"type": METRIC_TYPE}, {"type": METRIC_TYPE}
    for hook in _list_hooks(cfg):
        if _get_type_name(hook) == "CheckpointHook":
            # These name a key of the replaced evaluator. The run saves best.pth by its own score.
            hook.pop("save_best", None)
            hook.pop("rule", None)
    for _, transform in _iterate_dicts([cfg.get(key) for key in (*DATALOADER_KEYS, "custom_hooks")]):
        transform.pop("rect_obj_labels", None)  # class ids of the replaced dataset
        if oriented and _get_type_name(transform) == "LoadAnnotations":
            transform["box_type"] = "qbox"
    add_custom_import(cfg, __name__)


def _replace_source_dataset(dataset: ConfigDict, arguments: dict[str, Any]) -> ConfigDict:
    """Return `dataset` with a `TomatoDataset` inside its wrappers. Of several datasets the first is used."""
    if "datasets" in dataset:
        return _replace_source_dataset(dataset.datasets[0], arguments)
    if "dataset" in dataset:
        return ConfigDict({**dataset, "dataset": _replace_source_dataset(dataset.dataset, arguments)})
    if _get_type_name(dataset) == "TomatoDataset":
        return ConfigDict({**arguments, **dataset, "data_root": arguments["data_root"]})
    # Without `filter_cfg`, images without annotations are kept as negatives.
    return ConfigDict(type=DATASET_TYPE, pipeline=_scope_pipeline(dataset), **arguments)


def _scope_pipeline(dataset: ConfigDict) -> list:
    """Return the dataset's pipeline, in which each transform has the `_scope_` that the dataset had."""
    scope = dataset.get("_scope_")
    pipeline = dataset.get("pipeline") or []
    return [{"_scope_": scope, **transform} for transform in pipeline] if scope else pipeline


def _scale_epochs(cfg: Config, ratio: float) -> None:
    def scale(epochs: Any) -> Any:
        if isinstance(epochs, list | tuple):
            return [scale(value) for value in epochs]
        return max(1, round(epochs * ratio)) if epochs > 0 else epochs

    def scale_keys(entry: dict, keys: Sequence[str]) -> None:
        entry.update({key: scale(entry[key]) for key in keys if entry.get(key) is not None})

    for scheduler in _list_schedulers(cfg):
        if scheduler.get("by_epoch", True):
            scale_keys(scheduler, _SCHEDULER_EPOCH_KEYS)
            if "end" in scheduler:  # mmengine refuses an empty range
                scheduler["end"] = max(scheduler["end"], scheduler.get("begin", 0) + 1)
    for hook in _list_hooks(cfg):
        scale_keys(hook, _HOOK_EPOCH_KEYS)
        if _get_type_name(hook) == "CheckpointHook" and hook.get("by_epoch", True):
            scale_keys(hook, ["interval"])
    scale_keys(cfg.train_cfg, ["val_interval", "val_begin"])
    if intervals := cfg.train_cfg.get("dynamic_intervals"):
        cfg.train_cfg.dynamic_intervals = [tuple(scale(pair)) for pair in intervals]
    logger.info(f"Scaled the epochs in the config's schedulers and hooks by {ratio:.3g}.")


def _count_epoch_iterations(cfg: Config, data_roots: Sequence[str]) -> int:
    image_count = len(load_sources(data_roots).dataset.splits["train"])
    repeat_count = math.prod(
        entry.get("times", 1) for _, entry in _iterate_dicts(cfg.train_dataloader.dataset)
    )
    return math.ceil(image_count * repeat_count / (cfg.train_dataloader.batch_size * get_world_size()))


def _limit_warmup(cfg: Config, max_epochs: int, epoch_iterations: int) -> None:
    """A warm-up of COCO's 500 or 1,000 iterations can be longer than a whole run on a small dataset."""
    # LinearLR divides by one less than its length.
    limit = max(2, round(MAX_WARMUP_FRACTION * max_epochs * epoch_iterations))
    original_lengths = [0]
    for scheduler in _list_schedulers(cfg):
        is_warmup = _get_type_name(scheduler) == "LinearLR" and not scheduler.get("begin")
        if is_warmup and not scheduler.get("by_epoch", True) and "end" in scheduler:
            original_lengths.append(scheduler["end"])
            scheduler["end"] = min(scheduler["end"], limit)
    for hook in _list_hooks(cfg):
        if _get_type_name(hook) in _WARMUP_HOOKS:
            key, default_epochs = _WARMUP_HOOKS[_get_type_name(hook)]
            iterations = hook.get(key, _DEFAULT_WARMUP_ITERATIONS)
            epochs = hook.get("warmup_epochs", default_epochs)
            original_lengths += [iterations, epochs * epoch_iterations]
            hook.update({key: min(iterations, limit), "warmup_epochs": min(epochs, limit / epoch_iterations)})
    if max(original_lengths) > limit:
        logger.info(f"Shortened the config's warm-up from {max(original_lengths)} to {limit} iterations.")


def _iterate_pretrained_entries(cfg: Config) -> Iterator[tuple[str, dict, str]]:
    """Yield the dotted key, the dict and the dict's key of each setting that names initial weights."""
    for key, entry in _iterate_dicts(cfg.model, "model"):
        if _get_type_name(entry) == "Pretrained":
            yield f"{key}.checkpoint", entry, "checkpoint"
        elif entry.get("pretrained"):
            yield f"{key}.pretrained", entry, "pretrained"


def _resolve_pretrained_weights(cfg: Config, training: bool) -> None:
    """Drop, refuse or safely load each initial weights file, so that nothing is downloaded or executed."""
    load_from = str(cfg.get("load_from") or "")
    if training and "://" in load_from:
        raise _create_download_error("load_from", load_from)
    if load_from or not training:
        _drop_pretrained_weights(cfg, unfreeze=training and load_from.lower() == "none")
    for key, entry, name in _iterate_pretrained_entries(cfg):
        location = str(entry[name]).removeprefix(CHECKPOINT_SCHEME)
        if entry[name] is True or "://" in location:
            raise _create_download_error(key, location)
        if not Path(location).expanduser().is_file():
            raise TomatodetError(f"`{key}` names {location}, which is not a file")
        entry[name] = f"{CHECKPOINT_SCHEME}{Path(location).expanduser().resolve()}"
        add_custom_import(cfg, __name__)


def _drop_pretrained_weights(cfg: Config, unfreeze: bool) -> None:
    for _, module in _iterate_dicts(cfg.model):
        init_cfg = module.get("init_cfg")
        initializers = init_cfg if isinstance(init_cfg, list | tuple) else [init_cfg or {}]
        remaining = [entry for entry in initializers if _get_type_name(entry) != "Pretrained"]
        if len(remaining) == len(initializers) and not module.get("pretrained"):
            continue
        module.pop("pretrained", None)
        if init_cfg:
            module["init_cfg"] = remaining or None
        if unfreeze:
            _unfreeze_module(module)


def _unfreeze_module(module: dict) -> None:
    """Frozen layers and fixed normalization statistics would stay at their random initial values."""
    for key, value in (("frozen_stages", -1), ("norm_eval", False)):
        if key in module:
            module[key] = value
    if "requires_grad" in (module.get("norm_cfg") or {}):
        module["norm_cfg"] = {**module["norm_cfg"], "requires_grad": True}


def _create_download_error(key: str, location: str) -> TomatodetError:
    scheme, _, name = location.partition("://")
    get_urls = {"torchvision": get_torchvision_models, "open-mmlab": get_external_models}.get(scheme, dict)
    return TomatodetError(
        f"the config's `{key}` would download {get_urls().get(name, location)}. Download it, and set "
        f"`{key}` to the file in `cfg_options`; or train from scratch with `weights=none`"
    )


def _check_albumentations(cfg: Config) -> None:
    for key, transform in _iterate_dicts(cfg.train_dataloader, "train_dataloader"):
        if _get_type_name(transform) == "Albu" and find_spec("albumentations") is None:
            raise TomatodetError(f'{key} needs albumentations; run: pip install "onedl-mmdetection[albu]"')


def _replace_cuda_only_losses(cfg: Config) -> None:
    """mmrotate's `RotatedIoULoss` has no CPU kernel. SN-YOLO's polygon IoU loss computes the same value."""
    for _, loss in _iterate_dicts(cfg.model):
        if _get_type_name(loss) == "RotatedIoULoss":
            mode = "linear" if loss.pop("linear", False) else loss.get("mode", "log")
            loss.pop("eps", None)
            loss.update(type="mmrotate.ProbIoULoss", polygon_share=1.0, mode=mode)
            loss.setdefault("reduction", "mean")
            add_custom_import(cfg, "sn_yolo")
            import_module("sn_yolo")
