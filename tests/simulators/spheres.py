"""Ray-traced spheres as a depth camera would see them, for measuring position estimates."""

from typing import NamedTuple

import cv2
import numpy as np

from tomatodet.data.synthetic.layer import angle_to_vector, generate_smooth_noise

CAMERA = {"fx": 615.0, "fy": 615.0, "cx": 319.5, "cy": 239.5, "width": 640, "height": 480}


class SphereView(NamedTuple):
    depth: np.ndarray  # (480, 640) uint16 millimeters, 0 in holes
    box: np.ndarray  # (4,) around the whole sphere
    visible_box: np.ndarray  # (4,) around the part that the leaf does not occlude
    center: np.ndarray  # (3,) meters
    diameter: float


def render_sphere(seed: int, hole_fraction: float = 0.3, occluded_fraction: float = 0.3) -> SphereView:
    """Render a sphere of 25 to 70 mm at 0.3 to 1 m before a wall, with a leaf 2 to 15 cm in front of it.

    The noise has a standard deviation of 0.5 mm + 3 mm * z^2. Half of its variance, and the holes, are
    spatially correlated, as from a stereo camera. The leaf occludes one side, or a band across the center.
    """
    rng = np.random.default_rng(seed)
    radius, z = rng.uniform(0.0125, 0.035), rng.uniform(0.3, 1)
    center = np.array([rng.uniform(-0.35, 0.35), rng.uniform(-0.24, 0.24), 1]) * z
    focal, principal_point = CAMERA["fx"], np.array([CAMERA["cx"], CAMERA["cy"]])
    pixel, half_extent = center[:2] / z * focal + principal_point, 1.5 * radius / z * focal
    (left, top), (right, bottom) = np.clip([pixel - half_extent, pixel + half_extent], 0, (640, 480)).astype(
        int
    )
    y, x = np.mgrid[top:bottom, left:right]
    rays = np.dstack([(np.dstack([x, y]) - principal_point) / focal, np.ones(x.shape)])
    projections, squared_norms = rays @ center, (rays**2).sum(2)
    discriminant = projections**2 - squared_norms * (center @ center - radius**2)
    sphere_mask = discriminant > 0
    patch = np.where(sphere_mask, (projections - np.sqrt(discriminant.clip(0))) / squared_norms, z + 0.3)

    offsets = (np.dstack([x, y]) - pixel) @ angle_to_vector(rng.uniform(0, 2 * np.pi))
    offsets = np.abs(offsets) if rng.random() < 0.3 else offsets
    leaf_mask = (offsets < np.quantile(offsets[sphere_mask], occluded_fraction)) & (occluded_fraction > 0)
    patch[leaf_mask] = z - radius - rng.uniform(0.02, 0.15)
    noise = (rng.standard_normal(x.shape) + generate_smooth_noise(rng, x.shape, 4)) / 2**0.5
    patch += noise * (0.0005 + 0.003 * patch**2)
    hole_noise = generate_smooth_noise(rng, x.shape, 4)
    patch[hole_noise < np.quantile(hole_noise[sphere_mask], hole_fraction)] = 0

    depth = np.full((480, 640), round((z + 0.3) * 1000), np.uint16)
    depth[top:bottom, left:right] = (patch * 1000).round()
    masks = (sphere_mask, sphere_mask & ~leaf_mask)
    boxes = np.array([cv2.boundingRect(mask.view(np.uint8)) for mask in masks], np.float32)
    boxes[:, :2] += (left, top)
    boxes[:, 2:] += boxes[:, :2]
    return SphereView(depth, boxes[0], boxes[1], center, 2 * radius)
