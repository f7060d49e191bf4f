"""Running several post-processing settings of one model for the cost of one network pass."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from tomatodet.backends import Backend
from tomatodet.backends.onnx_backend import Anchors
from tomatodet.inference.detector import Detector
from tomatodet.structures.detections import Detections
from tomatodet.utils.parallel import iterate_batches

_CHUNK_SIZE = 64  # images whose anchors are held at once


class _CachingBackend:
    """A `Backend` that runs each distinct input once, at `min_score`, which no caller may go below."""

    def __init__(self, backend: Backend, min_score: float) -> None:
        self.name, self.card = backend.name, backend.card
        self.batch_size, self.nms = backend.batch_size, backend.nms
        self._backend, self._min_score = backend, min_score
        self._anchors_by_key: dict[int, Anchors] = {}

    def __call__(self, image: np.ndarray, min_score: float) -> Anchors:
        return self.run_batch([image], min_score)[0]

    def run_batch(self, images: Sequence[np.ndarray], min_score: float) -> list[Anchors]:
        keys = [hash((image.shape, image.tobytes())) for image in images]
        uncached = {
            key: image for key, image in zip(keys, images, strict=True) if key not in self._anchors_by_key
        }
        if uncached:
            outputs = self._backend.run_batch(list(uncached.values()), self._min_score)
            self._anchors_by_key.update(zip(uncached, outputs, strict=True))
        return [self._anchors_by_key[key] for key in keys]


def stream_detectors(
    detectors: Sequence[Detector], paths: Iterable[Path]
) -> Iterator[tuple[Detections, ...]]:
    """Yield, for each image, what each detector returns for it. An unreadable image raises.

    Args:
        detectors: Detectors with one back end, which differ in `conf` or `all_classes`.
        paths: The images.
    """
    detectors = [copy.copy(detector) for detector in detectors]
    backend, min_score = detectors[0].backend, min(detector.conf for detector in detectors)
    for chunk in iterate_batches(paths, _CHUNK_SIZE):
        caching_backend = _CachingBackend(backend, min_score)
        for detector in detectors:
            detector.backend = caching_backend
        yield from zip(*(detector(chunk) for detector in detectors), strict=True)
