"""Editing a config: applying the user's overrides, and propagating its top-level keys."""

import inspect
import os
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

from mmengine import Config
from mmengine.device import get_device
from mmengine.hooks import CheckpointHook
from mmengine.runner import Runner
from mmyolo.registry import MODELS

from tomatodet.models.box_type import is_oriented
from tomatodet.models.head import TaskAlignedHead
from tomatodet.stack.configs import config_dir
from tomatodet.structures.letterbox import MIN_INPUT_SIZE, STRIDE
from tomatodet.utils.errors import TomatodetError

MAX_IMGSZ = 4096
EPOCHS, BATCH, SEED = "train_cfg.max_epochs", "train_dataloader.batch_size", "randomness.seed"
DATALOADER_KEYS = ("train_dataloader", "val_dataloader", "test_dataloader")
# Top-level keys that each `TomatoDataset` inherits unless it sets them itself.
DATASET_KEYS = ("data_root", "imgsz", "keep_classes", "class_roles")
# Top-level keys that only a model with `TaskAlignedHead` reads.
DETECTOR_KEYS = ("teacher", "cuda_graphs", "head_train_cfg", "keep_clusters")
RUNNER_KEYS = (
    *(
        name
        for name in inspect.signature(Runner).parameters
        if name not in ("cfg", "launcher", "data_preprocessor")
    ),
    *("model_wrapper_cfg", "sync_bn", "find_unused_parameters", "compile", "tta_model", "tta_pipeline"),
    *("activation_checkpointing", "efficient_conv_bn_eval", "finetune_lr_share"),
)
# The keys of the sections in which mmengine ignores unknown ones.
SECTION_KEYS = {
    "auto_scale_lr": ("enable", "base_batch_size"),
    "env_cfg": ("cudnn_benchmark", "mp_cfg", "dist_cfg", "resource_limit"),
    "default_hooks.checkpoint": (
        "type",
        "priority",
        "_delete_",
        *inspect.signature(CheckpointHook).parameters,
    ),
}


def get_config_value(cfg: Config, dotted_key: str) -> Any:
    """Return the value at a key such as `train_cfg.max_epochs`, or None."""
    return reduce(lambda section, key: (section or {}).get(key), dotted_key.split("."), cfg)


def find_configs(value: Any, type_name: str) -> Iterator[Any]:
    """Yield each dict within `value` whose `type`, without its scope, is `type_name`."""
    if isinstance(value, dict):
        if str(value.get("type")).rpartition(".")[2] == type_name:
            yield value
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from find_configs(item, type_name)


def find_datasets(cfg: Config, *dataloader_keys: str) -> list[Any]:
    """Return the `TomatoDataset` configs of the given dataloaders, or of all three."""
    return list(find_configs([cfg.get(key) for key in dataloader_keys or DATALOADER_KEYS], "TomatoDataset"))


def get_detector_config(cfg: Config) -> Any:
    """Return `cfg.model`, or the detector within a test-time augmentation wrapper."""
    return cfg.model.get("module", cfg.model)


def uses_own_head(cfg: Config) -> bool:
    """Return whether the model's `bbox_head` is a `TaskAlignedHead`."""
    head = get_detector_config(cfg).get("bbox_head")
    head_type = head.get("type") if isinstance(head, dict) else None
    head_class = MODELS.get(head_type) if isinstance(head_type, str) else head_type
    return inspect.isclass(head_class) and issubclass(head_class, TaskAlignedHead)


def add_custom_import(cfg: Config, module_name: str) -> None:
    """Add a module to `custom_imports`, so that the saved config also runs in the stock tools."""
    custom_imports = cfg.get("custom_imports") or {}
    imports = custom_imports.get("imports") or []
    imports = [imports] if isinstance(imports, str) else list(imports)
    cfg.custom_imports = {**custom_imports, "imports": list(dict.fromkeys([*imports, module_name]))}


def replace_recipe(cfg: Config, recipe: str) -> Config:
    """Return the config's model with the `paper` or the `recommended` recipe."""
    file_stems = {"paper": "sn_paper" if is_oriented(cfg) else "afbf_paper", "recommended": "recommended"}
    if recipe not in file_stems:
        raise TomatodetError(f"`recipe` must be paper or recommended, not {recipe!r}")
    if not uses_own_head(cfg):
        raise TomatodetError(f"`recipe` needs a model with TaskAlignedHead, which {cfg.filename} lacks")
    settings = Config.fromfile(config_dir() / "_base_" / "recipes" / f"{file_stems[recipe]}.py").to_dict()
    settings.update({key: cfg[key] for key in ("model", "custom_imports", "default_scope") if key in cfg})
    return Config(settings, filename=cfg.filename)


def apply_overrides(cfg: Config, overrides: Mapping[str, Any]) -> None:
    """Merge dotted keys into `cfg`, and refuse those that nothing would read."""
    readable_keys = {*RUNNER_KEYS, *(DETECTOR_KEYS if uses_own_head(cfg) else ())}
    if find_datasets(cfg) or overrides.get("data_root"):
        readable_keys.update(key for key in DATASET_KEYS if key != "imgsz" or key in cfg)
    if EPOCHS in overrides and get_config_value(cfg, EPOCHS) is None:
        raise TomatodetError(f"`epochs` does not apply to {cfg.filename}: set train_cfg.max_iters")
    for key in overrides:
        if key.partition(".")[0] not in readable_keys:
            raise TomatodetError(f"{key} would have no effect: nothing reads it when {cfg.filename} runs")
        for dataset in find_datasets(cfg) if key in DATASET_KEYS else ():
            dataset.pop(key, None)
    try:
        cfg.merge_from_dict(dict(overrides))
    except (KeyError, TypeError) as error:
        raise TomatodetError(f"cannot apply `cfg_options`: {error}") from error


def validate_config(cfg: Config) -> None:
    """Check the numbers that users commonly set, and the sections that mmengine does not check."""
    minimums = {EPOCHS: 1, BATCH: 1, SEED: 0, "imgsz": MIN_INPUT_SIZE}
    for key, minimum in minimums.items():
        value = get_config_value(cfg, key)
        if value is not None and (not isinstance(value, int) or value < minimum):
            raise TomatodetError(f"{key} must be an integer of at least {minimum}, not {value!r}")
    if (imgsz := cfg.get("imgsz", STRIDE)) % STRIDE or imgsz > MAX_IMGSZ:
        raise TomatodetError(f"imgsz must be a multiple of {STRIDE} up to {MAX_IMGSZ}, not {imgsz}")
    for section_key, known_keys in SECTION_KEYS.items():
        section = get_config_value(cfg, section_key) or {}
        unknown_keys = section.keys() - {*known_keys, "_scope_"}
        if unknown_keys and str(section.get("type", "CheckpointHook")).rpartition(".")[2] == "CheckpointHook":
            raise TomatodetError(f"{section_key}.{min(unknown_keys)} would have no effect: nothing reads it")


def fill_datasets(cfg: Config, **values: Any) -> None:
    """Give each `TomatoDataset` the `values` that it does not set itself.

    `cfg.dataset_defaults` records them, so that a run's saved config can run again with other values.
    """
    previous_values = cfg.get("dataset_defaults", {})
    for dataset in find_datasets(cfg):
        for key, value in values.items():
            if dataset.get(key) in (None, previous_values.get(key)):
                dataset[key] = value
        for transform in find_configs(dataset, "Letterbox") if "imgsz" in values else ():
            transform["imgsz"] = dataset["imgsz"]
    cfg.dataset_defaults = {**previous_values, **values}


def adapt_to_device(cfg: Config) -> None:
    """Choose the dataloaders' workers, and replace the settings that a CPU would refuse."""
    on_cpu = get_device() == "cpu"
    for dataloader in filter(None, map(cfg.get, DATALOADER_KEYS)):
        # On a CPU the network needs every core, and loading is a small fraction of the work.
        dataloader.setdefault("num_workers", 0 if on_cpu else min(8, (os.cpu_count() or 1) // 2))
        if not dataloader.num_workers or "persistent_workers" not in dataloader:
            dataloader.persistent_workers = dataloader.num_workers > 0
        if any(find_configs(dataloader, "ShapeGroupedBatchSampler")) and not any(
            find_configs(dataloader, "TomatoDataset")
        ):
            dataloader.batch_sampler = None  # it was inherited, and needs a `TomatoDataset`
        dataloader.pin_memory = dataloader.get("pin_memory", True) and not on_cpu
    detector = get_detector_config(cfg)
    if uses_own_head(cfg) or "use_syncbn" in detector:
        detector.use_syncbn = detector.get("use_syncbn", False) and not on_cpu
    # `--amp` of the stock tools, and many configs, set one of these two types over our wrapper's `amp`.
    wrapper = cfg.get("optim_wrapper") or {}
    wrapper_type = str(wrapper.get("type", "OptimWrapper")).rpartition(".")[2]
    if wrapper_type == "AmpOptimWrapper" and (on_cpu or "amp" in wrapper):
        wrapper.update(type="mmyolo.AutocastOptimWrapper", amp=True)
    elif wrapper_type == "OptimWrapper" and "amp" in wrapper:
        wrapper.update(type="mmyolo.AutocastOptimWrapper")


def enable_tta(cfg: Config) -> None:
    """Wrap the model in `tta_model` and test through `tta_pipeline`, as `--tta` of the stock tools does."""
    if not (cfg.get("tta_model") and cfg.get("tta_pipeline")):
        raise TomatodetError(f"`tta` needs tta_model and tta_pipeline, which {cfg.filename} lacks")
    cfg.model = {**cfg.tta_model, "module": cfg.model}
    dataset = cfg.test_dataloader.dataset
    while "dataset" in dataset:
        dataset = dataset.dataset
    dataset.pop("batch_shapes_cfg", None)
    dataset.pipeline = cfg.tta_pipeline
