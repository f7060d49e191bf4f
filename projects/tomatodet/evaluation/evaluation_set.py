"""Selecting the images and classes on which a model is tested, for every test entry point."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tomatodet.data.dataset import Dataset
from tomatodet.data.split import select_split
from tomatodet.evaluation.class_mapping import ClassMapping, build_class_mapping
from tomatodet.evaluation.leakage import exclude_training_images
from tomatodet.structures.model_card import ModelCard
from tomatodet.structures.sample import Sample
from tomatodet.utils.logging import logger


@dataclass(frozen=True)
class EvaluationSet:
    """What a test scores."""

    split: str
    samples: list[Sample]
    mapping: ClassMapping
    metadata: dict[str, Any]  # the `data`, `split` and `left_out` entries of metrics.json


def select_evaluation_set(
    dataset: Dataset,
    card: ModelCard,
    split: str = "val",
    class_map: Mapping[str, str] | None = None,
    class_roles: Mapping[str, str] | None = None,
) -> EvaluationSet:
    """Select a split, exclude the model's training images from it, and map the classes.

    Args:
        dataset: The annotated images.
        card: The model's classes, training images and, for a dataset without a val split, recorded split.
        split: `val`, `test`, `all`, or `train`, from which nothing is excluded.
        class_map: Class renames; see `build_class_mapping`.
        class_roles: Roles by class name, which take precedence over the card's.
    """
    class_roles = {**card.class_roles, **(class_roles or {})}
    # A dataset of only negative images suits any model, whatever classes it declares.
    is_annotated = any(len(sample.labels) for sample in dataset.get_samples())
    data_classes = dataset.classes if is_annotated else ()
    mapping = build_class_mapping(card.classes, data_classes, class_map, class_roles=class_roles)
    logger.info(mapping.describe())
    split, candidates = select_split(dataset, split, card.split)
    samples = candidates if split == "train" else exclude_training_images(candidates, card.trained_on)
    excluded_paths = {sample.path for sample in candidates} - {sample.path for sample in samples}
    metadata = {
        "data": str(dataset.root.resolve()),
        "split": split,
        "left_out": sorted(map(str, excluded_paths)),
    }
    return EvaluationSet(split, samples, mapping, metadata)
