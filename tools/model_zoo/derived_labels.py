"""Labels that no public set has, derived from other labels: the turning and ripe stages, and clusters."""

import cv2
import numpy as np
import shapely
from scipy.sparse.csgraph import connected_components

RIPE_FRACTION = 0.75  # AFBF-YOLO calls a fruit ripe when more of its skin than this is red or yellow
YELLOW_HUE = 40  # degrees; above it the skin still shows green
LEAF_HUE = 62  # degrees; above it a pixel is a leaf or the calyx
TOUCHING_GAP = 0.15  # fraction of the smaller fruit's width
MAX_SIZE_RATIO = 2.2  # above it, the smaller fruit is assumed to hang further back


def sample_skin_hues(image: np.ndarray, polygon: np.ndarray) -> np.ndarray:
    """The hues, from -40 to 320 degrees, inside a (K, 2) polygon, without highlights and deep shade."""
    left, top, width, height = cv2.boundingRect(points := polygon.round().astype(np.int32).clip(0))
    crop = image[top : top + height, left : left + width]
    mask = cv2.fillPoly(np.zeros((height, width), np.uint8), [points - (left, top)], (1,))
    pixels = crop[mask[: crop.shape[0], : crop.shape[1]] > 0]
    if not len(pixels):
        return np.zeros(0)
    hue, saturation, value = cv2.cvtColor(pixels[None] / np.float32(255), cv2.COLOR_BGR2HSV)[0].T
    return (hue[(saturation > 0.2) & (value > 0.12)] + 40) % 360 - 40


def compute_colored_fraction(image: np.ndarray, polygon: np.ndarray) -> float:
    """The fraction of red to yellow skin inside a (K, 2) polygon, not counting leaves."""
    hues = sample_skin_hues(image, polygon)
    return np.count_nonzero(hues < YELLOW_HUE) / max(np.count_nonzero(hues < LEAF_HUE), 1)


def inscribe_ellipse(box: np.ndarray, scale: float = 1) -> np.ndarray:
    """The (16, 2) polygon of a round fruit that fills a horizontal box, scaled about its center."""
    angles = np.linspace(0, 2 * np.pi, 16, endpoint=False)
    radii = scale * (box[2:] - box[:2]) / 2
    return (box[:2] + box[2:]) / 2 + np.column_stack([np.cos(angles), np.sin(angles)]) * radii


def derive_clusters(polygons: list[np.ndarray]) -> list[np.ndarray]:
    """The convex hull of each group of two or more touching fruit. It leaves out the stalk."""
    if not polygons:
        return []
    hulls = shapely.convex_hull(np.array([shapely.linestrings(polygon) for polygon in polygons], object))
    widths = 2 * shapely.minimum_bounding_radius(hulls)
    smaller, larger = np.minimum.outer(widths, widths), np.maximum.outer(widths, widths)
    touching = shapely.distance(hulls[:, None], hulls) <= TOUCHING_GAP * smaller
    group_count, group_ids = connected_components(touching & (larger <= MAX_SIZE_RATIO * smaller))
    groups = (hulls[group_ids == group_id] for group_id in range(group_count))
    return [
        shapely.get_coordinates(shapely.GeometryCollection(list(group)).convex_hull)[:-1]
        for group in groups
        if len(group) > 1
    ]
