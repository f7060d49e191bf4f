"""Significance of a difference in mAP, against the sampling of images and against the training seed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tomatodet.evaluation.matching import Matches
from tomatodet.evaluation.metrics import compute_weighted_ap

RESAMPLE_COUNT = 1000
_MAX_WEIGHTS_PER_CHUNK = 1 << 21
_MIN_IMAGE_COUNT = 10


def resample_images(image_count: int) -> np.ndarray:
    """Return (RESAMPLE_COUNT, image_count) draw counts. The seed is fixed, which pairs all models."""
    probs = np.full(image_count, 1 / image_count)
    return np.random.default_rng(0).multinomial(image_count, probs, RESAMPLE_COUNT).astype(np.int16)


def compute_resampled_maps(matches: Matches, draw_counts: np.ndarray) -> np.ndarray:
    """Score each resample of the images.

    Args:
        matches: The matched split.
        draw_counts: (resamples, images) how often each image is drawn.

    Returns:
        (resamples, 2) mAP50 and mAP50-95; NaN for a resample without annotations.
    """
    gt_counts = np.zeros((matches.image_count, len(matches.mapping.classes)), np.int32)
    np.add.at(gt_counts, (matches.gt_instances.image_indices, matches.gt_instances.class_ids), 1)
    chunk_size = max(_MAX_WEIGHTS_PER_CHUNK // max(len(matches.pred_instances), 1), 32)
    ap = np.concatenate(
        [
            compute_weighted_ap(
                matches, chunk.take(matches.pred_instances.image_indices, 1), chunk @ gt_counts
            )
            for chunk in np.split(draw_counts, range(chunk_size, len(draw_counts), chunk_size))
        ]
    )
    maps = np.ma.masked_invalid(ap).mean(1).filled(np.nan)
    return np.stack([maps[:, 0], maps.mean(1)], 1)


@dataclass(frozen=True)
class Gain:
    """A model's mean over seeds minus the baseline's, with the 95% interval over images."""

    value: float
    low: float
    high: float
    verdict: str


def _exceeds_seed_noise(model_values: Sequence[float], baseline_values: Sequence[float]) -> bool:
    """Apply Welch's t-test at the 5% level."""
    from scipy.stats import ttest_ind_from_stats  # slow import

    model_stats, baseline_stats = (
        (np.mean(values), np.std(values, ddof=1) + 1e-12, len(values))
        for values in (model_values, baseline_values)
    )
    return bool(ttest_ind_from_stats(*model_stats, *baseline_stats, equal_var=False).pvalue < 0.05)


def compute_gain(
    model_values: Sequence[float],
    baseline_values: Sequence[float],
    differences: np.ndarray,
    image_count: int,
) -> Gain:
    """Test one metric's difference from the baseline.

    Args:
        model_values: The model's value for each seed.
        baseline_values: The baseline's value for each seed.
        differences: (resamples,) the model's value minus the baseline's on the same resample.
        image_count: The number of scored images.
    """
    value = float(np.mean(model_values) - np.mean(baseline_values))
    low, high = np.nanquantile(differences, [0.025, 0.975]).tolist()
    direction = "better" if low > 0 else "worse"
    if image_count < _MIN_IMAGE_COUNT:
        verdict = "undecided: too few images"
    elif low <= 0 <= high:
        verdict = "within noise"
    elif min(len(model_values), len(baseline_values)) < 2:
        verdict = f"{direction}, on one seed"
    elif _exceeds_seed_noise(model_values, baseline_values):
        verdict = direction
    else:
        verdict = "within seed noise"
    return Gain(value, low, high, verdict)
