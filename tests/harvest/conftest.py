import cv2
import numpy as np
import pytest

from tomatodet.data.synthetic.layer import generate_smooth_noise
from tomatodet.structures.model_card import ModelCard


class RedBlobBackend:
    """Detects each patch of pure red as the last class."""

    name = "red blobs"
    card = ModelCard("red blobs", ("cluster", "green", "ripe"), 320, False, {})
    batch_size = 1
    nms = None

    def __call__(self, image, min_score):
        stats = cv2.connectedComponentsWithStats(cv2.inRange(image, (0, 0, 170), (90, 90, 255)))[2][1:]
        left, top, width, height, _ = stats[stats[:, 4] > 40].T
        boxes = np.stack([left, top, left + width, top + height], 1).astype(np.float32)
        return boxes, np.tile(np.float32([0, 0, 0.9]), (len(boxes), 1))


@pytest.fixture
def red_blob_weights(monkeypatch):
    """Opens any weights as `RedBlobBackend`, so that the expected detections are known."""
    monkeypatch.setattr("tomatodet.inference.detector.open_backend", lambda *args: RedBlobBackend())


@pytest.fixture(scope="session")
def wall():
    """A 240 px strip of green texture with red discs of radius 16, and their (N, 2) centers."""
    rng = np.random.default_rng(0)
    image = np.zeros((240, 2400, 3), np.uint8)
    image[..., 1] = (120 + 60 * generate_smooth_noise(rng, (240, 2400), 5)).clip(0, 255)
    centers = np.array([(x, rng.integers(40, 200)) for x in range(60, 2300, 70)])
    for center in centers.tolist():
        cv2.circle(image, center, 16, (0, 0, 255), -1)
    return image, centers
