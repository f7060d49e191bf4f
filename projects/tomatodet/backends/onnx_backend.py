"""What the back ends that run an ONNX model have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tomatodet.backends.onnx_model import OnnxModel

Anchors = tuple[np.ndarray, np.ndarray]  # (N, 4 or 5) boxes and (N, classes) scores


class OnnxBackend(ABC):
    """A `Backend` that runs one image at a time, and pickles as its ONNX model."""

    name: str
    batch_size = 1
    nms: Callable[..., np.ndarray] | None = None

    def __init__(self, file: OnnxModel) -> None:
        self.card = file.card
        self._file = file

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._file,)

    def __call__(self, image: np.ndarray, min_score: float) -> Anchors:
        return self._run_graph(image[None], np.array([min_score * self._file.min_score_factor], np.float32))

    def run_batch(self, images: Sequence[np.ndarray], min_score: float) -> list[Anchors]:
        return [self(image, min_score) for image in images]

    @abstractmethod
    def _run_graph(self, image: np.ndarray, min_score: np.ndarray) -> Anchors:
        """Run the graph on its inputs: (1, H, W, 3) uint8 and (1,) float32."""
