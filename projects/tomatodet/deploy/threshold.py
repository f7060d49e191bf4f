"""Choosing a model's default score threshold from its detections on several validation sets."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tomatodet.deploy.validation_set import ValidationSet
from tomatodet.evaluation.matching import UNMATCHED, match_detections
from tomatodet.structures.class_names import FRUIT
from tomatodet.structures.detections import Detections
from tomatodet.utils.errors import TomatodetError

THRESHOLDS = np.arange(5, 96) / 100
# F1 is averaged over this many neighboring thresholds, so that a single detection does not decide.
SMOOTHING_WINDOW = 5


class OperatingPoint(NamedTuple):
    """A score threshold, and what `predict` achieves with it on the pooled sets at IoU 0.5."""

    conf: float
    precision: float
    recall: float
    f1: float
    negative_fraction: float | None  # of the images without annotations, those with a detection


def choose_threshold(
    validation_sets: Sequence[ValidationSet],
    detections: Sequence[Sequence[Detections]],
    max_negative_fraction: float | None = None,
) -> OperatingPoint:
    """Choose the entry of `THRESHOLDS` with the best F1, pooling the sets' counts.

    Fruit count as one class, whatever their stage, and no other class counts. A model without fruit classes
    is scored on its own classes.

    Args:
        validation_sets: The sets, of which some may hold only negative images.
        detections: For each set, what `Detector` returns for each sample at `THRESHOLDS[0]`.
        max_negative_fraction: The largest allowed fraction of negative images with a detection of any class.
    """
    true_positives, predictions = np.zeros((2, len(THRESHOLDS)))
    gt_count, negative_scores = 0, []
    for validation_set, results in zip(validation_sets, detections, strict=True):
        mapping = validation_set.mapping
        if FRUIT in mapping.roles:
            mapping = mapping.merge_fruit_classes()
        matches = match_detections(validation_set.samples, results, mapping)
        passing = (matches.pred_instances.scores > THRESHOLDS[:, None]) & ~matches.ignored[0]
        predictions += passing.sum(1)
        true_positives += (passing & (matches.gt_indices[0] != UNMATCHED)).sum(1)
        gt_count += len(matches.gt_instances)
        pairs = zip(validation_set.samples, results, strict=True)
        negative_scores += [
            result.scores.max(initial=0) for sample, result in pairs if not len(sample.labels)
        ]

    f1 = 2 * true_positives / np.maximum(predictions + gt_count, 1)
    smoothed = np.convolve(np.pad(f1, SMOOTHING_WINDOW // 2, "edge"), np.ones(SMOOTHING_WINDOW), "valid")
    negative_fractions = (np.array(negative_scores) > THRESHOLDS[:, None]).sum(1) / max(
        len(negative_scores), 1
    )
    if max_negative_fraction is not None:
        if not negative_scores:
            raise TomatodetError("`max_negative_fraction` needs val images without annotations in `data`")
        if negative_fractions[-1] > max_negative_fraction:
            raise TomatodetError(
                f"no threshold meets `max_negative_fraction`: at {THRESHOLDS[-1]}, "
                f"{negative_fractions[-1]:.1%} of the negative images still have a detection"
            )
        smoothed[negative_fractions > max_negative_fraction] = -1
    maxima = np.flatnonzero(smoothed >= smoothed.max() - 1e-12)
    index = maxima[len(maxima) // 2]
    return OperatingPoint(
        float(THRESHOLDS[index]),
        float(true_positives[index] / max(predictions[index], 1)),
        float(true_positives[index] / max(gt_count, 1)),
        float(f1[index]),
        float(negative_fractions[index]) if negative_scores else None,
    )
