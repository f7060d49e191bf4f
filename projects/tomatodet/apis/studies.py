"""The papers' tables as named studies, and training the rows of a comparison."""

import hashlib
import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tomatodet.stack.configs import config_dir
from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.fileio import atomic_path
from tomatodet.utils.logging import logger
from tomatodet.utils.text import read_text

_FRAMEWORK_PACKAGES = ("tomatodet", "afbf_yolo", "sn_yolo", "mmengine", "mmcv", "mmdet", "mmrotate", "mmyolo")
_AFBF = "afbf_yolo/{}_n_1xb16-200e_tomato.py".format
_SN = "sn_yolo/{}_n_1xb8-300e_tomato.py".format

_YOLO11N, _AFBF_YOLO = {"YOLO11n": _AFBF("yolo11n")}, {"AFBF-YOLO": _AFBF("afbf-yolo")}
_AFBF_SINGLES = {
    "With ACmix": _AFBF("yolo11n-acmix"),
    "With FreqFusion-BiFPN": _AFBF("yolo11n-neck"),
    "With Inner-Focaler-IoU": _AFBF("yolo11n-loss"),
}
_AFBF_PAIRS = {
    "With ACmix and FreqFusion-BiFPN": _AFBF("yolo11n-acmix-neck"),
    "With ACmix and Inner-Focaler-IoU": _AFBF("yolo11n-acmix-loss"),
    "With FreqFusion-BiFPN and Inner-Focaler-IoU": _AFBF("yolo11n-neck-loss"),
}
_YOLOV8N_OBB, _SN_YOLO = {"YOLOv8n-OBB": _SN("yolov8n-obb")}, {"SN-YOLO": _SN("sn-yolo")}

# For each study, its rows and their configs. The first row is the baseline.
STUDIES: dict[str, dict[str, str]] = {
    "afbf-ablation": _YOLO11N | _AFBF_SINGLES | _AFBF_PAIRS | _AFBF_YOLO,
    "afbf-singles": _YOLO11N | _AFBF_SINGLES | _AFBF_YOLO,
    "afbf-models": _YOLO11N | {"YOLOv5n": _AFBF("yolov5n"), "YOLOv8n": _AFBF("yolov8n")} | _AFBF_YOLO,
    "afbf-readings": {
        **_AFBF_YOLO,
        "Offset generator": _AFBF("afbf-yolo-offset"),
        "CIoU penalty": _AFBF("afbf-yolo-ciou"),
    },
    "sn-priors": {
        "No prior": _SN("sn-yolo-prior-none"),
        "Green": _SN("sn-yolo-prior-green"),
        "Blue": _SN("sn-yolo-prior-blue"),
        "RGB mean": _SN("sn-yolo-prior-mean"),
        "Red (SN-YOLO)": _SN("sn-yolo"),
    },
    "sn-models": _YOLOV8N_OBB | {"YOLO11n-OBB": _SN("yolo11n-obb")} | _SN_YOLO,
    "sn-backbones": {
        **_YOLOV8N_OBB,
        "Res2Net": _SN("yolov8n-obb-res2net"),
        "HRNet": _SN("yolov8n-obb-hrnet"),
        "ResNet-50 with FPN": _SN("yolov8n-obb-resnet50-fpn"),
        "RepVGG": _SN("yolov8n-obb-repvgg"),
        **_SN_YOLO,
    },
    "sn-ablation": {
        **_YOLOV8N_OBB,
        "StarNet' backbone": _SN("yolov8n-obb-starnet"),
        "CPSCA in the backbone": _SN("yolov8n-obb-cpsca-backbone"),
        "CPSCA in the neck": _SN("yolov8n-obb-cpsca-neck"),
        **_SN_YOLO,
    },
    "sn-readings": {
        **_SN_YOLO,
        "Star product": _SN("sn-yolo-star-product"),
        "Feature-channel prior": _SN("sn-yolo-prior-feature"),
        "Rotated IoU in the assigner": _SN("sn-yolo-rotated-iou"),
    },
}


@dataclass(frozen=True)
class TrainingRow:
    """A row of a comparison that is trained first."""

    name: str
    config: Path
    directory_name: str  # within the work directory
    recipe: str | None  # None keeps the config's own recipe and its `load_from`


def get_study_rows(study: str, recipe: str | None) -> list[TrainingRow]:
    """Return the rows of one of `STUDIES`, under `recipe` or else the paper's."""
    return [
        TrainingRow(name, config_dir() / config, Path(config).name.partition("_n_")[0], recipe or "paper")
        for name, config in STUDIES[study].items()
    ]


def _read_custom_sources(cfg: Mapping[str, Any]) -> list[bytes]:
    """Return the source files of the user's own `custom_imports`, which reading `cfg` has imported."""
    imports = (cfg.get("custom_imports") or {}).get("imports") or []
    paths: list[Path] = []
    for name in [imports] if isinstance(imports, str) else imports:
        file = getattr(sys.modules.get(name), "__file__", None)
        if file and name.partition(".")[0] not in _FRAMEWORK_PACKAGES:
            paths += (
                sorted(Path(file).parent.rglob("*.py")) if Path(file).stem == "__init__" else [Path(file)]
            )
    return [path.read_bytes() for path in paths]


def create_config_row(name: str, config: Path, recipe: str | None) -> TrainingRow:
    """Return the row of a user's config.

    The directory name has a digest of the resolved config, so that an edit to the file, to a `_base_` or
    to a module of its `custom_imports` starts new runs, and never reuses those of the former version.
    """
    from tomatodet.stack.config_files import read_config  # imports mmengine

    cfg = read_config(config)
    content = json.dumps([cfg.to_dict(), recipe, *_read_custom_sources(cfg)], default=repr)
    return TrainingRow(
        name, config, f"{config.stem}-{hashlib.sha256(content.encode()).hexdigest()[:8]}", recipe
    )


def get_default_work_dir(data: Path, budget: dict[str, Any]) -> Path:
    """Return a directory named after the data and the budget, so that a repeated command resumes."""
    settings = [f"{key}-{value}" for key, value in budget.items() if value is not None]
    return Path("runs/studies", "_".join([data.resolve().name, *settings]))


def _record_settings(work_dir: Path, settings: dict[str, Any]) -> None:
    """Write study.json, and refuse a work directory whose runs have other data or another budget."""
    path, requested = work_dir / "study.json", json.dumps(settings)
    if any(work_dir.glob("*/seed-*/last.pth")) and path.exists() and (stored := read_text(path)) != requested:
        raise TomatodetError(
            f"{work_dir} holds a study with {stored}: repeat those settings, or choose another `work_dir`"
        )
    with atomic_path(path) as temporary_path:
        temporary_path.write_text(requested)


def _validate_row(row: TrainingRow, data: Path, budget: dict[str, Any]) -> None:
    """Raise now what `train` would raise about the row's settings, after hours of training the others."""
    from tomatodet.apis.evaluate_config import build_config  # these import torch
    from tomatodet.stack.config_files import read_config
    from tomatodet.training.config import BATCH, EPOCHS

    values = {
        "recipe": row.recipe,
        EPOCHS: budget["epochs"],
        "imgsz": budget["imgsz"],
        BATCH: budget["batch"],
    }
    overrides = {key: value for key, value in values.items() if value is not None}
    build_config(read_config(row.config), {**overrides, "data_root": str(data.resolve())}, training=True)


def train_rows(
    rows: Sequence[TrainingRow],
    data: Path,
    work_dir: Path,
    seeds: Sequence[int],
    budget: dict[str, Any],
    class_roles: Mapping[str, str] | None = None,
) -> dict[str, list[Path]]:
    """Train each row with each seed, resuming unfinished runs and keeping finished ones.

    Args:
        rows: The models to train.
        data: The dataset's directory.
        work_dir: Receives the runs, as `ROW/seed-N`.
        seeds: The training seeds.
        budget: The `recipe`, `epochs`, `imgsz` and `batch` of all runs of `work_dir`; None for a default.
        class_roles: Roles by class name, as for `train`.

    Returns:
        The run directories of each row, by name.
    """
    from tomatodet.apis.train import train  # imports torch

    for row in rows:
        _validate_row(row, data, budget)
    settings = {"data": str(data.resolve()), **budget}
    if class_roles:
        settings["class_roles"] = dict(sorted(class_roles.items()))
    _record_settings(work_dir, settings)
    run_directories: dict[str, list[Path]] = {row.name: [] for row in rows}
    jobs = [(seed, row) for seed in dict.fromkeys(seeds) for row in rows]
    for job_number, (seed, row) in enumerate(jobs, 1):
        logger.info(f"Run {job_number} of {len(jobs)}: {row.name}, seed {seed}")
        run_directory = train(
            row.config,
            data,
            weights="none" if row.recipe else None,
            work_dir=work_dir / row.directory_name / f"seed-{seed}",
            resume=True,
            seed=seed,
            class_roles=class_roles,
            **{**budget, "recipe": row.recipe},
        )
        run_directories[row.name].append(run_directory)
    return run_directories
