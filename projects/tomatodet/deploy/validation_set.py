"""The images on which a deployed model is calibrated and scored."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tomatodet.data.image_io import read_image
from tomatodet.data.load import load_dataset
from tomatodet.data.split import ensure_val_split
from tomatodet.evaluation.class_mapping import ClassMapping
from tomatodet.evaluation.evaluation_set import select_evaluation_set
from tomatodet.structures.letterbox import letterbox
from tomatodet.structures.model_card import ModelCard
from tomatodet.structures.sample import Sample
from tomatodet.utils.errors import TomatodetError

CALIBRATION_IMAGE_COUNT = 64


@dataclass(frozen=True)
class ValidationSet:
    """A dataset's images to calibrate on, and its val images that the model has not trained on."""

    name: str
    calibration_samples: list[Sample]
    samples: list[Sample]
    mapping: ClassMapping

    @classmethod
    def read(cls, data_root: str | Path, card: ModelCard) -> "ValidationSet":
        """Load a dataset, and match its classes to those of `card`. It may have no annotations at all."""
        dataset, _ = ensure_val_split(load_dataset(Path(data_root)), card.split)
        if not dataset.splits.get("val"):
            raise TomatodetError(f"{data_root} has no val images to score on")
        selection = select_evaluation_set(dataset, card)
        # Calibration reads no annotations, so the val images can stand in for a missing train split.
        calibration_samples = dataset.splits.get("train") or selection.samples
        return cls(Path(data_root).resolve().name, calibration_samples, selection.samples, selection.mapping)

    @property
    def is_annotated(self) -> bool:
        """Whether any val image has an annotation. Otherwise the set holds only negatives."""
        return any(len(sample.labels) for sample in self.samples)


def read_calibration_images(validation_sets: Sequence[ValidationSet], imgsz: int) -> list[np.ndarray]:
    """Return up to `CALIBRATION_IMAGE_COUNT` letterboxed images, equally many from each set."""
    images = []
    for validation_set in validation_sets:
        samples = validation_set.calibration_samples
        positions = np.linspace(0, len(samples) - 1, max(CALIBRATION_IMAGE_COUNT // len(validation_sets), 1))
        for index in np.unique(positions.astype(int)):
            images.append(letterbox(read_image(samples[index].path), imgsz)[0])
    return images
