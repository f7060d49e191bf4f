"""Completing a config with what only the data and the weights can tell: classes, split and model card."""

import hashlib
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from mmengine import Config
from mmengine.dist import get_world_size, is_main_process
from mmengine.registry import DATASETS, DefaultScope
from mmengine.runner import Runner

from tomatodet.checkpoint.activations import inherit_activations
from tomatodet.checkpoint.io import Checkpoint, read_checkpoint
from tomatodet.checkpoint.migration import RUN_STATE_KEY
from tomatodet.checkpoint.mmengine_import import derive_card
from tomatodet.checkpoint.model_builder import has_only_known_modules, set_num_classes, to_builtin
from tomatodet.checkpoint.zoo import resolve_checkpoint
from tomatodet.data.image_hash import compute_image_hash
from tomatodet.evaluation.class_mapping import select_role_overrides
from tomatodet.models.box_type import is_oriented
from tomatodet.models.precision import optimize_for_training
from tomatodet.stack.config_files import get_run_name
from tomatodet.structures.class_names import CLUSTER, FRUIT, get_class_key, normalize_class_name
from tomatodet.structures.model_card import ModelCard
from tomatodet.training.config import (
    BATCH,
    DATALOADER_KEYS,
    DATASET_KEYS,
    SEED,
    adapt_to_device,
    fill_datasets,
    find_configs,
    find_datasets,
    get_config_value,
    get_detector_config,
    uses_own_head,
    validate_config,
)
from tomatodet.training.datasets import TomatoDataset
from tomatodet.training.resume import check_work_dir_is_unused, get_model, read_resumed_checkpoint
from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.logging import logger
from tomatodet.utils.parallel import parallel_map

# Settings that the stored optimizer state, the iteration count or the history depend on.
FIXED_KEYS = ("imgsz", BATCH, SEED, "optim_wrapper.optimizer.type", "optim_wrapper.paramwise_cfg")


@dataclass
class RunSetup:
    """What the hooks need beside the config. A runner holds it as `run_setup`.

    Attributes:
        card: The card of the model that is trained or tested.
        checkpoint: The weights to load, until they are loaded. With a training state, the run resumes.
        state: The plain data that last.pth stores about the run. It is empty in a test.
        teacher: The checkpoint to distill from.
        teacher_class_map: Teacher class indices by student class index.
    """

    card: ModelCard
    checkpoint: Checkpoint | None
    state: dict[str, Any] = field(default_factory=dict)
    teacher: Path | None = None
    teacher_class_map: dict[int, int] | None = None


def prepare_test(cfg: Config, checkpoint: Checkpoint | None) -> RunSetup:
    """Complete `cfg` in place for testing `checkpoint`, whose classes and activations the model takes."""
    validate_config(cfg)
    card = checkpoint.card if checkpoint else None
    _propagate_keys(cfg)
    if card is None or not card.classes:
        dataloader_key = "test_dataloader" if cfg.get("test_dataloader") else "val_dataloader"
        classes = _build_datasets(cfg, dataloader_key)[0].metainfo["classes"]
        card = replace(card or _build_card(cfg), classes=tuple(classes))
    card = replace(
        card, class_roles=card.class_roles | select_role_overrides(cfg.get("class_roles"), card.classes)
    )
    if checkpoint and uses_own_head(cfg):
        inherit_activations(get_detector_config(cfg), card.architecture, card.name)
    _set_classes(cfg, card.classes)
    return RunSetup(card, checkpoint and checkpoint._replace(training=None))


def prepare_training(cfg: Config, resumed: Checkpoint | None) -> RunSetup:
    """Complete `cfg` in place for training, from `load_from` or from the `resumed` checkpoint."""
    validate_config(cfg)
    if not cfg.get("resume"):
        check_work_dir_is_unused(Path(cfg.work_dir))
    _propagate_keys(cfg)
    previous_state: dict[str, Any] = {}
    recorded_split = None
    if resumed and resumed.training:
        previous_state, recorded_split = resumed.training[RUN_STATE_KEY], resumed.card.split
        if get_config_value(cfg, SEED) is None:
            cfg.merge_from_dict({SEED: resumed.training["meta"].get("seed")})
    start_path = previous_state.get("start") if resumed else resolve_weights(cfg.get("load_from"))
    start = resumed or (read_checkpoint(start_path, cfg)._replace(training=None) if start_path else None)
    if (lr_share := cfg.pop("finetune_lr_share", 1)) != 1 and start_path:
        cfg.optim_wrapper.optimizer.lr *= lr_share

    dataset = _build_datasets(cfg, "train_dataloader", recorded_split)[0]
    setup = RunSetup(_build_card(cfg, dataset), start, teacher=resolve_weights(cfg.get("teacher")))
    ancestors = [start.card] if start else []
    unlabeled_classes = []
    if not resumed or previous_state.get("unlabeled_classes"):
        unlabeled_classes = _keep_clusters(cfg, setup, dataset, setup.teacher or start_path)
    if setup.teacher:
        ancestors.append(teacher_card := read_checkpoint(setup.teacher).card)
        distilled = range(len(setup.card.classes)) if cfg.get("teacher") else unlabeled_classes
        setup.teacher_class_map = {
            i: _find_teacher_class(setup.card.classes[i], teacher_card) for i in distilled
        }
    _set_classes(cfg, setup.card.classes)

    train_datasets, val_datasets = (
        _build_datasets(cfg, key, recorded_split) if find_datasets(cfg, key) else []
        for key in DATALOADER_KEYS[:2]
    )
    architecture = to_builtin(cfg.model)
    if uses_own_head(cfg):
        del architecture["train_cfg"]
        if train_datasets:
            cfg.model.train_cfg.class_unions = train_datasets[0].metainfo["class_unions"]
    paths = {sample.path for dataset in train_datasets for sample in dataset.samples}
    hashes = set(parallel_map(compute_image_hash, paths))
    settings = {key: to_builtin(get_config_value(cfg, key)) for key in FIXED_KEYS}
    setup.state = {
        **{"history": [], "best": None, **previous_state},
        "settings": {**settings, "world_size": get_world_size()},
        "data_digest": _compute_data_digest(train_datasets + val_datasets),
        "start": start_path and str(start_path),
        "unlabeled_classes": unlabeled_classes,
    }
    if resumed:
        _check_resumable(setup, resumed.card, previous_state, hashes)
    setup.card = replace(
        setup.card,
        conf=(resumed or setup).card.conf,
        architecture=architecture,
        trained_on=sorted(hashes.union(*(ancestor.trained_on for ancestor in ancestors))),
        licenses=sorted({name for ancestor in ancestors for name in ancestor.licenses}),
    )
    return setup


def attach_setup(runner: Runner, setup: RunSetup) -> None:
    """Give `setup`, and the dataloaders of the completed `runner.cfg`, to a runner without loops."""
    runner.run_setup = setup
    for key in DATALOADER_KEYS:
        dataloader = deepcopy(runner.cfg.get(key))
        # The split lists every image, so it stays out of the config that is logged and saved.
        for dataset in find_configs(dataloader, "TomatoDataset") if setup.card.split else ():
            dataset.setdefault("recorded_split", setup.card.split)
        setattr(runner, f"_{key}", dataloader)


def configure_runner(runner: Runner, training: bool) -> None:
    """Complete the config of a stock runner, which has already built its model, and update the runner."""
    if hasattr(runner, "run_setup"):
        return
    cfg = runner.cfg
    if "model" not in cfg:
        raise TomatodetError("tomatodet's loops and hooks need the config: use Runner.from_cfg")
    original_model_cfg, weights = deepcopy(cfg.model), resolve_weights(cfg.get("load_from"))
    if training:
        resumed = None
        if cfg.get("resume"):  # a `load_from` without a training state is where the run started
            can_resume = weights and "optimizer" in (read_checkpoint(weights).training or ())
            resumed = read_resumed_checkpoint(Path(runner.work_dir), weights if can_resume else None)
        setup = prepare_training(cfg, resumed)
        runner.optim_wrapper, runner.param_schedulers = deepcopy(
            (cfg.optim_wrapper, cfg.get("param_scheduler"))
        )
    else:
        setup = prepare_test(cfg, read_checkpoint(weights, cfg) if weights else None)
    attach_setup(runner, setup)
    if cfg.model != original_model_cfg or uses_own_head(cfg):
        runner.set_randomness(**{**runner._randomness_cfg, "seed": runner.seed})
        model = runner.build_model(deepcopy(cfg.model))
        # Unaffected modules stay, with whatever the caller has done to them.
        for name in ("backbone", "neck"):
            if cfg.model.get(name) and cfg.model[name] == original_model_cfg[name]:
                setattr(model, name, getattr(get_model(runner), name))
        if uses_own_head(cfg):
            optimize_for_training(getattr(model, "module", model))
        runner.model = runner.wrap_model(cfg.get("model_wrapper_cfg"), model)


def resolve_weights(weights: str | Path | None) -> Path | None:
    """Return the file of a zoo name or a path, or None for None and "none"."""
    return None if not weights or str(weights).lower() == "none" else resolve_checkpoint(weights).resolve()


def _propagate_keys(cfg: Config) -> None:
    adapt_to_device(cfg)
    values = {key: cfg[key] for key in DATASET_KEYS if cfg.get(key) is not None}
    fill_datasets(cfg, **values, oriented=is_oriented(cfg), metainfo=None)
    if get_config_value(cfg, "train_cfg.max_iters"):  # the runner would end the decay after one epoch
        for scheduler in find_configs(cfg.get("param_scheduler"), "WarmupDecayScheduler"):
            scheduler.update(convert_to_iter_based=False, by_epoch=False)
    if uses_own_head(cfg):
        detector = get_detector_config(cfg)
        detector.train_cfg = {**cfg.pop("head_train_cfg", {}), **(detector.get("train_cfg") or {})}
        if detector.type.endswith("YOLODetector"):  # the same network, plus distillation and CUDA graphs
            detector.type = "mmyolo.TaskAlignedDetector"
        if "cuda_graphs" in cfg:
            detector.cuda_graphs = cfg.pop("cuda_graphs") and not cfg.get("compile")
    elif cfg.get("teacher"):
        raise TomatodetError(f"teacher needs a model with TaskAlignedHead, which {cfg.filename} lacks")


def _build_datasets(cfg: Config, dataloader_key: str, recorded_split: dict | None = None) -> list[Any]:
    """Build a dataloader's `TomatoDataset`s without loading images, or else its dataset lazily."""
    datasets = find_datasets(cfg, dataloader_key)
    datasets = [{"recorded_split": recorded_split, **dataset, "pipeline": []} for dataset in datasets]
    datasets = datasets or [{**cfg[dataloader_key].dataset, "lazy_init": True}]
    try:
        with DefaultScope.overwrite_default_scope(cfg.get("default_scope")):
            return list(map(DATASETS.build, datasets))
    except (KeyError, TypeError) as error:
        raise TomatodetError(f"cannot build {dataloader_key}.dataset: {error}") from error


def _build_card(cfg: Config, dataset: Any = None) -> ModelCard:
    card = derive_card(get_run_name(cfg.filename or "model"), {}, cfg)
    classes = tuple(dataset.metainfo.get("classes") or ()) if dataset is not None else ()
    if classes and dataset.metainfo.get("class_unions") and not uses_own_head(cfg):
        classes = tuple(dataset.data_classes)  # only our head learns a label that may be several classes
    roles = getattr(dataset, "class_roles", cfg.get("class_roles"))
    val_datasets = find_datasets(cfg, "val_dataloader") if "imgsz" in cfg else []
    return replace(
        card,
        classes=classes,
        imgsz=val_datasets[0].imgsz if val_datasets else cfg.get("imgsz", card.imgsz),
        split=getattr(dataset, "recorded_split", None),
        class_roles=select_role_overrides(roles, classes),
    )


def _set_classes(cfg: Config, classes: tuple[str, ...]) -> None:
    fill_datasets(cfg, metainfo={"classes": classes})
    for dataset in find_datasets(cfg):
        if tuple(configured := dataset.metainfo.setdefault("classes", classes)) != classes:
            raise TomatodetError(f"a dataset has metainfo.classes={configured}, but the model has {classes}")
    if uses_own_head(cfg) or find_datasets(cfg):
        set_num_classes(cfg.model, len(classes))


def _keep_clusters(cfg: Config, setup: RunSetup, dataset: Any, source: Path | str | None) -> list[int]:
    """If the data has no clusters but the weights in `source` do, make those weights teach that class.

    Returns:
        The indices of the cluster classes, which get no loss from the annotations.
    """
    card = setup.card
    if not source or not cfg.get("keep_clusters", True) or FRUIT not in card.roles:
        return []
    teacher = read_checkpoint(source, cfg).card
    clusters = [name for name, role in zip(teacher.classes, teacher.roles, strict=True) if role == CLUSTER]
    declared = [index for index, role in enumerate(card.roles) if role == CLUSTER]
    is_own_dataset = isinstance(dataset, TomatoDataset)
    labels = (label for index in range(len(dataset)) for label in dataset.get_cat_ids(index))
    if not clusters or (declared and (not is_own_dataset or not set(declared).isdisjoint(labels))):
        return []
    if (
        not (is_own_dataset and uses_own_head(cfg) and has_only_known_modules(teacher.architecture))
        or teacher.oriented != card.oriented
        or (card.oriented and not dataset.keep_classes)
        or (not declared and find_datasets(cfg, "train_dataloader")[0].metainfo)
    ):
        if is_main_process():
            logger.warning(
                f"The model trains without {clusters[0]} annotations, so it will not detect trusses."
            )
        return []
    if is_main_process():
        logger.info(
            f"The data has no {clusters[0]} annotations, so that class is distilled from the {teacher.name} "
            "weights. keep_clusters=False in the config drops it, and trains faster."
        )
    setup.teacher = Path(source)
    if not declared:
        overrides = select_role_overrides(teacher.class_roles, clusters)
        setup.card = replace(
            card, classes=(*card.classes, *clusters), class_roles=card.class_roles | overrides
        )
    return declared or list(range(len(card.classes), len(setup.card.classes)))


def _find_teacher_class(name: str, teacher: ModelCard) -> int:
    for get_key in (get_class_key, normalize_class_name):
        if get_key(name) in (keys := list(map(get_key, teacher.classes))):
            return keys.index(get_key(name))
    raise TomatodetError(f"the teacher has no class {name}: its classes are {', '.join(teacher.classes)}")


def _compute_data_digest(datasets: list[Any]) -> str:
    """Hash the images' names and sizes and all annotations. Moving the data does not change the result."""
    digest = hashlib.sha256()
    for dataset in datasets:
        digest.update(repr(dataset.data_classes).encode())
        for sample in dataset.samples:
            digest.update(ascii((sample.path.name, sample.path.stat().st_size)).encode())
            polygons = (polygon for polygon in sample.polygons or () if polygon is not None)
            for array in (sample.labels, sample.boxes, sample.crowd, *polygons):
                digest.update(np.asarray(array, np.float32).tobytes())
    return digest.hexdigest()


def _check_resumable(
    setup: RunSetup, previous_card: ModelCard, previous_state: dict, hashes: set[str]
) -> None:
    for key, previous_value in previous_state.get("settings", {}).items():
        value = setup.state["settings"][key]
        if value != previous_value and (key, previous_value) != (SEED, None):  # a random seed is restored
            raise TomatodetError(f"the run has {key}={previous_value}, so it cannot resume with {value}")
    digest = setup.state["data_digest"]
    has_new_images = previous_card.trained_on and not hashes.issubset(previous_card.trained_on)
    if (
        has_new_images
        or previous_state.get("data_digest", digest) != digest
        or previous_card.classes not in ((), setup.card.classes)
    ):
        raise TomatodetError(
            "the images, annotations or classes have changed since the run started, so its scores would not "
            "be comparable: restore them, or start a new run with its last.pth as `weights`"
        )
