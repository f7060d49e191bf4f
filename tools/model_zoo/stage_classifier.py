"""Model-labelled stages for a set that has only `tomato` boxes: softmax regression on hue histograms."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

from tomatodet.data.dataset import Dataset
from tomatodet.data.image_io import read_image
from tomatodet.structures.class_names import HALF_RIPENED, TOMATO, normalize_class_name

from .derived_labels import inscribe_ellipse, sample_skin_hues

STAGES = ("green", HALF_RIPENED, "fully_ripe")
HUE_EDGES = (-40, 0, 5, 10, 15, 20, 25, 30, 37, 45, 52, 60, 70, 85, 320)  # degrees
MIN_PROB = 0.8  # below it a fruit stays `tomato`, which trains as any stage
WEIGHT_DECAY = 1e-4


def compute_features(image: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """(N, bins + 1): the square root of the hue histogram of the middle of each box, and a constant."""
    counts = [
        np.histogram(sample_skin_hues(image, inscribe_ellipse(box, 0.75)), HUE_EDGES)[0] for box in boxes
    ]
    histograms = np.reshape(counts, (len(boxes), len(HUE_EDGES) - 1))
    return np.column_stack(
        [np.sqrt(histograms / histograms.sum(1, keepdims=True).clip(1)), np.ones(len(boxes))]
    )


class StageClassifier:
    """Fitted to the train split of a dataset whose classes are synonyms of `STAGES`."""

    def __init__(self, dataset: Dataset) -> None:
        stage_ids = np.array([STAGES.index(normalize_class_name(name)) for name in dataset.classes])
        samples = dataset.splits["train"]
        features = np.vstack([compute_features(read_image(each.path), each.boxes) for each in samples])
        targets = np.eye(len(STAGES))[np.concatenate([stage_ids[each.labels] for each in samples])]
        # Balanced classes, since another set has other proportions.
        row_weights = (targets / targets.sum(0).clip(1)).sum(1, keepdims=True) / len(STAGES)

        def compute_loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
            log_probs = log_softmax(features @ flat.reshape(-1, len(STAGES)), 1)
            gradient = features.T @ (row_weights * (np.exp(log_probs) - targets))
            loss = -(row_weights * targets * log_probs).sum() + WEIGHT_DECAY * flat @ flat / 2
            return loss, gradient.ravel() + WEIGHT_DECAY * flat

        fitted = minimize(
            compute_loss, np.zeros(features.shape[1] * len(STAGES)), jac=True, method="L-BFGS-B"
        )
        self.weights = fitted.x.reshape(-1, len(STAGES))

    def predict_stages(self, image: np.ndarray, boxes: np.ndarray) -> list[str]:
        """For each of (N, 4) boxes, its stage, or `tomato` if that is uncertain."""
        probs = softmax(compute_features(image, boxes) @ self.weights, 1)
        return [STAGES[row.argmax()] if row.max() >= MIN_PROB else TOMATO for row in probs]
