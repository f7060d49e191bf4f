"""Accuracy in bins of object size and of image brightness."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import cv2
import numpy as np

from tomatodet.data.image_io import read_image
from tomatodet.evaluation.matching import UNMATCHED, Matches
from tomatodet.evaluation.metrics import compute_weighted_ap
from tomatodet.structures.iou import compute_areas
from tomatodet.structures.sample import Sample
from tomatodet.utils.parallel import parallel_map

MAX_DECODED_IMAGES = 500
_BRIGHTNESS_BIN_COUNT = 4
_SIZE_EDGES = 2 ** np.arange(4, 10)


def _compute_bin_metrics(
    matches: Matches, conf: float, bin_names: Sequence[str], gt_bins: np.ndarray, pred_bins: np.ndarray
) -> list[dict[str, Any]]:
    """Return mAP50 and recall of each annotated bin. A true positive counts in its annotation's bin."""
    is_tp = matches.gt_indices[0] != UNMATCHED
    pred_bins = np.where(is_tp, gt_bins[matches.gt_indices[0]], pred_bins)
    class_count = len(matches.mapping.classes)
    entries = []
    for index, name in enumerate(bin_names):
        gt_counts = np.bincount(matches.gt_instances.class_ids[gt_bins == index], minlength=class_count)
        if not (gt_count := int(gt_counts.sum())):
            continue
        in_bin = pred_bins == index
        map50 = float(np.nanmean(compute_weighted_ap(matches, in_bin[None], gt_counts[None], 1)))
        tp_count = int((in_bin & is_tp & (matches.pred_instances.scores >= conf)).sum())
        entries.append({"band": name, "labels": gt_count, "map50": map50, "recall": tp_count / gt_count})
    return entries


def compute_size_breakdown(matches: Matches, conf: float) -> list[dict[str, Any]]:
    """Return `by_size` of metrics.json: bins of doubling square root of the box area, in image pixels.

    Args:
        matches: The matched split.
        conf: The score threshold of the recall.
    """
    inner_names = [f"{start} to {end}" for start, end in pairwise(_SIZE_EDGES)]
    bin_names = [f"under {_SIZE_EDGES[0]}", *inner_names, f"over {_SIZE_EDGES[-1]}"]
    gt_bins = np.digitize(compute_areas(matches.gt_instances.bboxes), _SIZE_EDGES**2)
    pred_bins = np.digitize(compute_areas(matches.pred_instances.bboxes), _SIZE_EDGES**2)
    return _compute_bin_metrics(matches, conf, bin_names, gt_bins, pred_bins)


def _measure_brightness(sample: Sample) -> float:
    return float(cv2.cvtColor(read_image(sample.path, min_side=64), cv2.COLOR_BGR2GRAY).mean())


def compute_brightness_breakdown(
    matches: Matches, conf: float, samples: Sequence[Sample]
) -> list[dict[str, Any]]:
    """Return `by_brightness` of metrics.json: quartiles of the images' mean gray level.

    Args:
        matches: The matched split.
        conf: The score threshold of the recall.
        samples: The images of `matches`, of which at most `MAX_DECODED_IMAGES`, evenly spaced, count.
    """
    indices = np.unique(np.linspace(0, len(samples) - 1, MAX_DECODED_IMAGES).round().astype(int))
    levels = np.round(list(parallel_map(_measure_brightness, (samples[index] for index in indices))))
    edges = np.quantile(levels, np.linspace(0, 1, _BRIGHTNESS_BIN_COUNT + 1), method="nearest")
    image_bins = np.full(len(samples), -1)
    image_bins[indices] = np.digitize(levels, edges[1:-1])
    return _compute_bin_metrics(
        matches,
        conf,
        [f"{start:.0f} to {end:.0f}" for start, end in pairwise(edges)],
        image_bins[matches.gt_instances.image_indices],
        image_bins[matches.pred_instances.image_indices],
    )
