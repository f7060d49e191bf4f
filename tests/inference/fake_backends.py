"""Back ends without a network, for tests of everything around it."""

import cv2
import numpy as np

from tomatodet.structures.model_card import ModelCard

STAGES = ("cluster", "green", "turning", "ripe", "fully_ripe")


class FakeBackend:
    name, nms = "fake", None

    def __init__(self, classes, imgsz=640, oriented=False, batch_size=1):
        self.card = ModelCard("fake", tuple(classes), imgsz, oriented, {})
        self.batch_size, self.batch_lengths = batch_size, []

    def run_batch(self, images, min_score):
        self.batch_lengths.append(len(images))
        return [self(image, min_score) for image in images]


class FixedBackend(FakeBackend):
    """Returns the given anchors for any image."""

    def __init__(self, boxes, scores, classes=STAGES):
        super().__init__(classes, oriented=len(boxes[0]) == 5)
        self.anchors = np.array(boxes, np.float32), np.array(scores, np.float32)

    def __call__(self, image, min_score):
        return self.anchors


class RedBlobBackend(FakeBackend):
    """Detects each red region of 8 input pixels or more as `ripe`, scored by its pixel values."""

    def __init__(self, **options):
        super().__init__(("green", "ripe"), **options)

    def __call__(self, image, min_score):
        contours, _ = cv2.findContours(
            cv2.inRange(image, (0, 0, 160), (90, 90, 255)), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE
        )
        rectangles = [rectangle for rectangle in map(cv2.boundingRect, contours) if min(rectangle[2:]) >= 8]
        boxes = [(x, y, x + width, y + height) for x, y, width, height in rectangles]
        scores = [(0.05, image[y1:y2, x1:x2, 2].mean() / 280) for x1, y1, x2, y2 in boxes]
        return np.array(boxes, np.float32).reshape(-1, 4), np.array(scores, np.float32).reshape(-1, 2)


def draw_red_discs(count=3, width=320, height=240, radius=20):
    """Return a noisy BGR image with `count` discs in a row."""
    image = np.random.default_rng(count).integers(0, 60, (height, width, 3), np.uint8)
    for index in range(count):
        cv2.circle(image, (width * (index + 1) // (count + 1), height // 2), radius, (20, 20, 240), -1)
    return image
