"""Excluding a model's training images from its scores."""

from collections.abc import Sequence

from tomatodet.data.image_hash import compute_image_hash, find_near_duplicates
from tomatodet.structures.sample import Sample
from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.logging import logger
from tomatodet.utils.parallel import parallel_map


def exclude_training_images(samples: Sequence[Sample], trained_on: Sequence[str]) -> list[Sample]:
    """Return the samples that the model has not trained on, and log how many were excluded.

    Args:
        samples: The images to score.
        trained_on: Perceptual hashes of the training images, as in `ModelCard.trained_on`.

    Raises:
        TomatodetError: No sample remains.
    """
    if not trained_on or not samples:
        return list(samples)
    hashes = list(parallel_map(compute_image_hash, (sample.path for sample in samples)))
    is_leaked = find_near_duplicates(hashes, trained_on)
    if is_leaked.all():
        raise TomatodetError(
            f"these weights, or their ancestors, trained on all {len(samples)} images to be scored: "
            "add val images that they have not seen, or train from scratch with `weights` none"
        )
    if is_leaked.any():
        logger.warning(
            f"Excluded {is_leaked.sum()} of {len(samples)} images: these weights, or their ancestors, "
            f"trained on them (the first is {samples[int(is_leaked.argmax())].path.name})."
        )
    return [sample for sample, leaked in zip(samples, is_leaked, strict=True) if not leaked]
