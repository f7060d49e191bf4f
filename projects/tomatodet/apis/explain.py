"""Grad-CAM and attention visualizations of images: `tomatodet explain`."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from pathlib import Path

import numpy as np

from tomatodet.backends.onnx_model import is_checkpoint
from tomatodet.checkpoint import zoo
from tomatodet.checkpoint.io import load_model
from tomatodet.data.image_io import find_images, read_image, write_image
from tomatodet.evaluation.class_mapping import select_role_overrides
from tomatodet.inference.explained_model import ExplainedModel, get_target_class
from tomatodet.structures.class_names import get_class_roles
from tomatodet.structures.letterbox import check_input_size
from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.logging import logger
from tomatodet.utils.output_directory import open_output_directory, read_manifest
from tomatodet.utils.progress import track_progress
from tomatodet.visualization.panels import arrange_panels, overlay_heatmap, resize_to_panel

PANEL_SIZE = 800
Paths = str | Path | Sequence[str | Path]


def explain_photos(
    sources: Paths,
    weights: Paths = zoo.DEFAULT_MODEL,
    *,
    classes: Sequence[str] = (),
    class_roles: Mapping[str, str] | None = None,
    conf: float | None = None,
    imgsz: int | None = None,
    pooled: bool = False,
    config: Paths = (),
    out: str | Path | None = None,
) -> Path:
    """Draw Grad-CAM and attention heatmaps, with one panel for each model.

    Args:
        sources: Images and directories of images. An unreadable image raises after the others are drawn.
        weights: One or more zoo names or checkpoints.
        classes: The classes to draw; by default each one, and all fruit together.
        class_roles: `fruit`, `cluster` or `other` by class name; decides which classes are `all_fruit`.
        conf: The score threshold; by default the one stored with the weights.
        imgsz: The long side of the network's input; by default the one stored with the weights.
        pooled: Draw the original Grad-CAM, which averages gradients over the image, not the element-wise one.
        config: For models with third-party modules: the configs of the first `weights`, in order.
        out: The output directory; by default a new one in `runs/`.

    Returns:
        The output directory, with one subdirectory for each image.
    """
    weights, config = _to_list(weights), _to_list(config)
    if len(config) > len(weights):
        raise TomatodetError(f"`config` has {len(config)} entries for {len(weights)} `weights`")
    if conf is not None and not 0 <= conf <= 1:
        raise TomatodetError(f"`conf` must be from 0 to 1, not {conf}")
    image_paths = [path for source in _to_list(sources) for path in _find_source_images(Path(source))]
    models = [
        _load_explained_model(model_weights, model_config, class_roles, conf, imgsz)
        for model_weights, model_config in zip_longest(weights, config)
    ]
    get_class_roles([name for model in models for name in model.classes], class_roles)  # validates the names
    target_classes = _select_target_classes(models, classes)
    directory_names = _get_unique_stems(image_paths)
    min_side = max(PANEL_SIZE, *(2 * model.imgsz for model in models))

    unreadable_count = 0
    with open_output_directory(out, "explain", directory_names, inputs=image_paths) as output_directory:
        for path, directory_name in zip(
            track_progress(image_paths, "Explaining"), directory_names, strict=True
        ):
            try:
                image = read_image(path, min_side)
            except TomatodetError as error:
                logger.error(str(error))
                unreadable_count += 1
                continue
            for stem, visualization in _draw_heatmaps(image, models, target_classes, pooled).items():
                write_image(output_directory / directory_name / f"{stem}.jpg", visualization)
    if unreadable_count:
        remark = f"; the rest are in {output_directory}" if unreadable_count < len(image_paths) else ""
        raise TomatodetError(f"{unreadable_count} of {len(image_paths)} images could not be read{remark}")
    return output_directory


def _to_list(paths: Paths) -> list[str | Path]:
    return [paths] if isinstance(paths, str | Path) else list(paths)


def _find_source_images(source: Path) -> list[Path]:
    """Return the image `source`, or those in that directory, except the outputs of earlier commands."""
    if not source.exists():
        raise TomatodetError(f"{source} does not exist")
    if not source.is_dir():
        return [source]
    paths = find_images(source)
    directories = {parent for path in paths for parent in path.parents if parent.is_relative_to(source)}
    outputs = {directory / name for directory in directories for name in read_manifest(directory)}
    if not (paths := [path for path in paths if path not in outputs]):
        raise TomatodetError(f"there are no images in {source}")
    return paths


def _get_unique_stems(paths: Sequence[Path]) -> list[str]:
    """Return each path's stem, with `-2`, `-3`, ... appended where it repeats, ignoring case."""
    stems: dict[str, str] = {}
    suffix_numbers: dict[str, int] = defaultdict(lambda: 1)
    for path in paths:
        stem = base = path.stem.lstrip(".") or "image"
        while stem.casefold() in stems:
            suffix_numbers[base] += 1
            stem = f"{base}-{suffix_numbers[base]}"
        stems[stem.casefold()] = stem
    return list(stems.values())


def _load_explained_model(
    weights: str | Path,
    config: str | Path | None,
    class_roles: Mapping[str, str] | None,
    conf: float | None,
    imgsz: int | None,
) -> ExplainedModel:
    path = zoo.resolve_checkpoint(weights)
    if not is_checkpoint(path):
        raise TomatodetError(f"{weights} is not a checkpoint: explain needs a .pth file or a zoo name")
    network, card = load_model(path, config)
    from mmyolo.models import YOLOv8HeadModule  # importable once `load_model` has prepared the stack

    if not isinstance(getattr(getattr(network, "bbox_head", None), "head_module", None), YOLOv8HeadModule):
        raise TomatodetError(f"explain needs a head derived from YOLOv8HeadModule, which {weights} lacks")
    imgsz = card.imgsz if imgsz is None else imgsz
    check_input_size("imgsz", imgsz)
    role_overrides = {**card.class_roles, **select_role_overrides(class_roles, card.classes)}
    return ExplainedModel(
        title="/".join(Path(weights).parts[-2:]),  # every run has a best.pth, so include its directory
        network=network,
        classes=card.classes,
        roles=get_class_roles(card.classes, role_overrides),
        imgsz=imgsz,
        conf=card.conf if conf is None else conf,
    )


def _select_target_classes(models: list[ExplainedModel], classes: Sequence[str]) -> list[str]:
    available = list(dict.fromkeys(name for model in models for name in model.get_target_classes()))
    for name in classes:
        if get_target_class(name) not in available:
            raise TomatodetError(f"no model has the class {name!r}; choose from: {', '.join(available)}")
    return list(map(get_target_class, classes)) or available


def _draw_heatmaps(
    image: np.ndarray, models: list[ExplainedModel], target_classes: list[str], pooled: bool
) -> dict[str, np.ndarray]:
    """Return the visualizations of one image, by file stem."""
    panel = resize_to_panel(image, PANEL_SIZE)
    panels_by_stem: dict[str, list[tuple[str, np.ndarray]]] = defaultdict(lambda: [("image", panel)])
    for model in models:
        grad_cams, attention = model.compute_heatmaps(image, target_classes, pooled)
        for target_class, heatmap in grad_cams.items():
            caption = f"{model.title}: {target_class}"
            if not heatmap.any():
                caption += f" (no score above {model.conf:g})"
            stem = "gradcam-" + re.sub(r"\W", "_", target_class)[:60]
            panels_by_stem[stem].append((caption, overlay_heatmap(panel, heatmap)))
        for block_name, weights in attention.items():
            caption = f"{model.title}: {block_name}, {weights.min():.2f} to {weights.max():.2f}"
            normalized = (weights - weights.min()) / (np.ptp(weights) or 1)
            panels_by_stem["attention"].append((caption, overlay_heatmap(panel, normalized)))
    return {stem: arrange_panels(panels) for stem, panels in panels_by_stem.items()}
