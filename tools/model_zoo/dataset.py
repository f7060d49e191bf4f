"""The zoo's training sets: the publishers' downloads under the five paper classes, by derived labels."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tomatodet import Detector
from tomatodet.data.dataset import Dataset
from tomatodet.data.export import write_dataset
from tomatodet.data.image_io import read_image
from tomatodet.structures.bbox import points_to_boxes
from tomatodet.structures.class_names import CLUSTER, HALF_RIPENED, TOMATO, normalize_class_name
from tomatodet.structures.iou import box_iou
from tomatodet.structures.sample import Sample
from tomatodet.utils.output_directory import atomic_directory

from .derived_labels import RIPE_FRACTION, compute_colored_fraction, derive_clusters, inscribe_ellipse
from .stage_classifier import StageClassifier

# The last two are not outputs of the model: training reads them as "turning or ripe" and "any stage".
CLASSES = (CLUSTER, "green", "turning", "ripe", "fully_ripe", HALF_RIPENED, TOMATO)
# A fraction of the image's side. Larger unannotated detections are planting holes, leaves and machines.
MAX_FAR_FRUIT_SIZE = 0.036


@dataclass
class LabelDeriver:
    """Derives the zoo's labels for one set.

    Attributes:
        use_polygons: Whether the publisher drew polygons. Otherwise only the boxes are read.
        stage_classifier: Labels the stage of plain `tomato` boxes in the train split.
        far_fruit_detector: Its small detections beyond the train split's annotations become ignore regions.
    """

    use_polygons: bool = False
    stage_classifier: StageClassifier | None = None
    far_fruit_detector: Detector | None = None

    def derive_sample(self, sample: Sample, classes: tuple[str, ...], is_training: bool) -> Sample:
        """The sample with labels that index `CLASSES`, and with its clusters."""
        image = read_image(sample.path)
        names = [normalize_class_name(classes[label]) for label in sample.labels]
        polygons = list(sample.polygons) if self.use_polygons and sample.polygons else [None] * len(names)
        if self.stage_classifier and is_training and names:
            names = self.stage_classifier.predict_stages(image, sample.boxes)
        for index, polygon in enumerate(polygons):
            if names[index] == HALF_RIPENED and polygon is not None:
                names[index] = (
                    "ripe" if compute_colored_fraction(image, polygon) > RIPE_FRACTION else "turning"
                )
        pairs = zip(sample.boxes, polygons, strict=True)
        clusters = derive_clusters([inscribe_ellipse(box) if each is None else each for box, each in pairs])
        ignored = self._find_far_fruit(image, sample.boxes) if is_training else np.zeros((0, 4))
        names += [CLUSTER] * len(clusters) + ["green"] * len(ignored)
        polygons += [each.astype(np.float32) if self.use_polygons else None for each in clusters]
        boxes = np.vstack([sample.boxes, *(points_to_boxes(each[None]) for each in clusters), ignored])
        return Sample(
            sample.path,
            sample.width,
            sample.height,
            np.array([CLASSES.index(name) for name in names], np.int64),
            boxes.astype(np.float32),
            np.concatenate([sample.crowd, np.zeros(len(clusters), bool), np.ones(len(ignored), bool)]),
            polygons + [None] * len(ignored),
        )

    def _find_far_fruit(self, image: np.ndarray, annotated: np.ndarray) -> np.ndarray:
        if self.far_fruit_detector is None:
            return np.zeros((0, 4))
        boxes = self.far_fruit_detector(image).boxes
        is_far = (boxes[:, 2:] - boxes[:, :2]).max(1) < MAX_FAR_FRUIT_SIZE * max(image.shape)
        return boxes[is_far & (box_iou(boxes, annotated).max(1, initial=0) < 0.2)]

    def write_dataset(self, dataset: Dataset, output_directory: Path) -> None:
        """Write the train and val splits with derived labels, as COCO. A test split is left out."""
        splits = {
            split: [
                self.derive_sample(each, dataset.classes, split == "train") for each in dataset.splits[split]
            ]
            for split in ("train", "val")
        }
        with atomic_directory(output_directory) as staging:
            write_dataset(Dataset(output_directory, "coco", CLASSES, splits), "coco", staging)
