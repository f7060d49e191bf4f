"""Writing checkpoints atomically as plain data, and reading ours and others' without executing them."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from mmengine.registry import DATASETS, DefaultScope
from torch import nn

from tomatodet.checkpoint.activations import inherit_activations
from tomatodet.checkpoint.migration import CARD_KEY, is_format_1_checkpoint, read_card
from tomatodet.checkpoint.mmengine_import import clean_state_dict, derive_card
from tomatodet.checkpoint.model_builder import build_model, check_architecture, to_builtin
from tomatodet.checkpoint.ultralytics_import import convert_ultralytics_checkpoint, is_ultralytics_checkpoint
from tomatodet.checkpoint.unpickling import load_torch_file, to_plain_data
from tomatodet.stack.config_files import read_config
from tomatodet.structures.model_card import ModelCard
from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.fileio import atomic_path


class Checkpoint(NamedTuple):
    """A checkpoint's content.

    Attributes:
        card: The stored card, or one derived from an imported file.
        state_dict: The weights, on the CPU.
        training: Every other top-level key, `meta` included, if there is a training state. For a format 1
            file, its `training` entry.
    """

    card: ModelCard
    state_dict: dict[str, torch.Tensor]
    training: dict[str, Any] | None


def get_checkpoint_meta(card: ModelCard) -> dict[str, Any]:
    """The entries of a checkpoint's `meta` that hold the card, and the class names that mmdet reads."""
    return {"dataset_meta": {"classes": card.classes}, CARD_KEY: card.to_dict()}


def save_checkpoint(
    path: Path | str,
    state_dict: Mapping[str, torch.Tensor],
    card: ModelCard,
    training: Mapping[str, Any] | None = None,
) -> None:
    """Atomically write an mmengine checkpoint of plain data, with the card in its `meta`.

    Args:
        path: The file to write or replace.
        state_dict: The weights.
        card: The model's card.
        training: Further top-level entries, such as mmengine's `meta`, `optimizer` and `message_hub`.
    """
    content = dict(training or {})
    content["meta"] = {**content.get("meta", {}), **get_checkpoint_meta(card)}
    content["state_dict"] = {key: tensor.contiguous() for key, tensor in state_dict.items()}
    # Given a path instead of a file object, torch would store the temporary name in the archive.
    with atomic_path(Path(path)) as temporary_path, temporary_path.open("wb") as file:
        torch.save(to_plain_data(content), file)


def read_checkpoint(path: Path | str, config: Mapping[str, Any] | None = None) -> Checkpoint:
    """Read a tomatodet, mmengine or Ultralytics checkpoint, or a bare state dict.

    Args:
        path: The file.
        config: The model's config, from which the card of a file without one is derived. By default the
            config text in the file's `meta` is parsed.
    """
    path = Path(path)
    if not path.is_file():
        raise TomatodetError(f"there is no weights file {path}")
    content = load_torch_file(path)
    try:
        if is_ultralytics_checkpoint(content):
            return Checkpoint(*convert_ultralytics_checkpoint(content, path), None)
        return _parse_checkpoint(to_plain_data(content), path, config)
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise TomatodetError(f"{path} is damaged, or is not a detector's checkpoint: {error!r}") from error


def _parse_checkpoint(content: dict[str, Any], path: Path, config: Mapping[str, Any] | None) -> Checkpoint:
    if "state_dict" not in content:
        content = {"state_dict": content}
    state_dict = content.pop("state_dict")
    if not state_dict or not all(isinstance(value, torch.Tensor) for value in state_dict.values()):
        raise TomatodetError(f"{path} is damaged, or is not a detector's checkpoint: it has no `state_dict`")
    if is_format_1_checkpoint(content):
        return Checkpoint(read_card(content["card"], path), state_dict, content.get("training"))
    meta = content.get("meta") or {}
    training = content if content.keys() - {"meta"} else None
    if CARD_KEY in meta:
        return Checkpoint(read_card(meta[CARD_KEY], path), state_dict, training)
    return Checkpoint(derive_card(path.stem, meta, config), clean_state_dict(state_dict), training)


def load_weights(model: nn.Module, state_dict: Mapping[str, torch.Tensor], source: object) -> None:
    """Load `state_dict` strictly. `source` is the file to name in the error message."""
    try:
        model.load_state_dict(state_dict)
    except RuntimeError as error:
        mismatch = str(error).splitlines()[1].strip()[:200]
        raise TomatodetError(
            f"the weights in {source} do not fit this model's architecture: {mismatch}"
        ) from error


def load_model(path: Path | str, config: Path | str | None = None) -> tuple[nn.Module, ModelCard]:
    """Build a checkpoint's detector and load its weights.

    Args:
        path: Any file that `read_checkpoint` reads.
        config: A config file or model name. It is required for a model with third-party modules, and for
            a file that stores no architecture.

    Returns:
        The detector, on the CPU in eval mode, and its card.
    """
    cfg = None if config is None else read_config(config)
    card, state_dict, _ = read_checkpoint(path, cfg)
    if cfg is None:
        if not card.architecture or not card.classes:
            raise TomatodetError(f"{path} stores no architecture or no class names: pass its `config`")
        architecture, scope = card.architecture, "mmyolo"
        check_architecture(architecture, path)
    else:
        card = replace(card, classes=card.classes or _get_dataset_classes(cfg, path))
        architecture, scope = to_builtin(cfg.model), cfg.get("default_scope") or "mmyolo"
        head = architecture.get("bbox_head")
        if isinstance(head, dict) and str(head.get("type")).endswith(("TaskAlignedHead", "OrientedHead")):
            inherit_activations(architecture, card.architecture, path)
    try:
        with torch.random.fork_rng(devices=[]):  # initialization must not advance the host's generator
            model = build_model(architecture, len(card.classes), scope)
    except Exception as error:  # constructors raise any exception type
        raise TomatodetError(f"cannot build the model that {config or path} describes: {error!r}") from error
    load_weights(model, state_dict, path)
    # Our head resizes itself to the state dict that it loads.
    class_count = getattr(getattr(model, "bbox_head", None), "num_classes", len(card.classes))
    if class_count != len(card.classes):
        raise TomatodetError(
            f"{path} has outputs for {class_count} classes, but {len(card.classes)} class names"
        )
    return model.eval(), card


def _get_dataset_classes(cfg: Any, path: Path | str) -> tuple[str, ...]:
    """The default classes of the config's test dataset, such as COCO's."""
    dataset_type = (cfg.get("test_dataloader") or {}).get("dataset", {}).get("type")
    with DefaultScope.overwrite_default_scope(cfg.get("default_scope")):
        dataset_class = DATASETS.get(dataset_type) if isinstance(dataset_type, str) else dataset_type
    if classes := getattr(dataset_class, "METAINFO", {}).get("classes"):
        return tuple(classes)
    raise TomatodetError(
        f"{path} stores no class names: set test_dataloader.dataset.metainfo.classes in {cfg.filename}"
    )
