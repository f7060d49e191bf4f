"""Each fruit's center and diameter, from a sphere fitted to its box and to the depth inside it.

A box edge and the camera center span a plane that is tangent to the sphere, unless an occluder or the image
border truncates the box there. Depth samples lie on the sphere, unless they hit a hole or an occluder. All
fruit are fitted at once, on a fixed number of samples each, so the cost does not depend on their size.
"""

import numpy as np

from tomatodet.harvest.localization.camera import Intrinsics
from tomatodet.harvest.localization.depth_map import is_valid_depth

SAMPLE_COUNT = 64
MIN_INLIER_COUNT = 8
# No sample inside a fruit's silhouette is behind it, so this quantile is on its surface even when occluded.
_SURFACE_QUANTILE = 0.78
_MIN_CURVATURE = 0.4  # as a fraction of a sphere's
# In fruit radii:
_INLIER_RANGE = (-0.6, 0.5)
_EDGE_SIGMA, _TRUNCATED_EDGE_SIGMA, _MIN_SURFACE_SIGMA = 0.04, 0.4, 0.03

# Sample points in box coordinates, with the edges at -1 and 1: a Fermat spiral, then 3 outside each edge.
_indices = np.arange(SAMPLE_COUNT)
_inside = 0.86 * np.sqrt((_indices + 0.5) / SAMPLE_COUNT) * np.exp(1j * np.pi * (3 - 5**0.5) * _indices)
_outside = np.outer([-1j, 1, 1j, -1], [1.15 - 0.3j, 1.15, 1.15 + 0.3j]).ravel()
_points = np.concatenate([_inside, _outside])
_SAMPLE_POINTS = np.stack([_points.real, _points.imag, np.ones(len(_points))]).astype(np.float32)
# How far a unit sphere's surface is in front of its center, at each inside sample.
_SURFACE_OFFSETS = np.sqrt(1 - np.abs(_inside) ** 2).astype(np.float32)
# From the midpoints of the top, right, bottom and left edges to the box's two half-axes and its center.
_MIDPOINTS_TO_BASIS = np.array([[0, -2, 1], [2, 0, 1], [0, 2, 1], [-2, 0, 1]], np.float32) / 4


def fit_spheres(
    corners: np.ndarray, depth: np.ndarray, depth_scale: float, intrinsics: Intrinsics
) -> tuple[np.ndarray, np.ndarray]:
    """Fit a sphere to each box.

    Args:
        corners: (N, 4, 2) box corners in pixels, clockwise.
        depth: (H, W) z values, aligned to the image.
        depth_scale: Meters per unit of `depth`.
        intrinsics: The color camera.

    Returns:
        (N, 3) centers in the camera frame and (N,) diameters, in meters; NaN with too few valid samples.
    """
    midpoints = (corners + corners[:, [1, 2, 3, 0]]).astype(np.float32) / 2
    pixels = midpoints.transpose(0, 2, 1) @ _MIDPOINTS_TO_BASIS @ _SAMPLE_POINTS
    z = _sample_depth(depth, pixels) * np.float32(depth_scale)
    z, outside_z = z[:, :SAMPLE_COUNT], z[:, SAMPLE_COUNT:]
    edge_rays = intrinsics.unproject_points(midpoints)
    basis = edge_rays.transpose(0, 2, 1) @ _MIDPOINTS_TO_BASIS
    view_ray = basis[..., 2]

    with np.errstate(invalid="ignore", divide="ignore"):
        edge_directions = basis[..., [0, 1, 0, 1]].transpose(0, 2, 1) * [[-1], [-1], [1], [1]]
        normals = np.cross(edge_directions, edge_rays)
        normals = (normals / np.linalg.norm(normals, axis=2, keepdims=True)).astype(np.float32)
        # The radius, and the range of the center, for each meter of the center's z.
        radius_per_z = (normals @ view_ray[..., None]).mean(1)
        range_per_z = np.linalg.norm(view_ray, axis=1, keepdims=True)
        rays = basis @ _SAMPLE_POINTS[:, :SAMPLE_COUNT]
        ranges = z * np.sqrt(np.einsum("nik,nik->nk", rays, rays))
        implied_z = ranges / (range_per_z - radius_per_z * _SURFACE_OFFSETS)
        center_z, inlier_mask = _find_inliers(implied_z, radius_per_z)
        radius = center_z * radius_per_z

        surface_z, is_curved = _measure_curvature(z, ranges, inlier_mask, radius)
        is_truncated = (outside_z < center_z - 0.3 * radius).reshape(-1, 4, 3).any(2)
        points = (rays * z[:, None] - (view_ray * center_z)[..., None]) / radius[..., None]
        plane_distances = (normals @ view_ray[..., None])[..., 0] / radius_per_z

        # Without curvature, the center is one radius behind the surface.
        has_depth = inlier_mask.sum(1) >= MIN_INLIER_COUNT
        flat_z = np.where(has_depth[:, None], surface_z / (1 - radius_per_z / range_per_z), np.nan)
        centers, radii = view_ray * flat_z, (radius_per_z * flat_z)[:, 0]
    indices = np.flatnonzero(has_depth & is_curved)
    spheres = _refine_spheres(
        np.where(inlier_mask[:, None], points, 1)[indices],
        inlier_mask[indices],
        normals[indices],
        plane_distances[indices],
        is_truncated[indices],
    )
    centers[indices] = (view_ray * center_z)[indices] + spheres[:, :3] * radius[indices]
    radii[indices] = spheres[:, 3] * radius[indices, 0]
    return centers, 2 * radii


def _sample_depth(depth: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """Return (N, K) depth at (N, 2, K) pixels: NaN in a hole; 0, as if occluded, past a truncated edge."""
    height, width = depth.shape
    x, y = np.floor(pixels).astype(np.intp).transpose(1, 0, 2)
    out_of_bounds = (x < 0) | (y < 0) | (x >= width) | (y >= height)
    values = depth.take(y * width + x, mode="clip").astype(np.float32)
    values[out_of_bounds | ~is_valid_depth(values)] = np.nan
    values[:, SAMPLE_COUNT:][out_of_bounds[:, SAMPLE_COUNT:]] = 0
    return values


def _find_inliers(implied_z: np.ndarray, radius_per_z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From the center's z that each sample implies, return an (N, 1) estimate and the (N, K) inlier mask."""
    rank = ((~np.isnan(implied_z)).sum(1) * _SURFACE_QUANTILE).astype(np.intp)
    reference_z = np.sort(implied_z)[np.arange(len(rank)), rank, None]
    residuals = (implied_z - reference_z) / (reference_z * radius_per_z)
    inlier_mask = (residuals > _INLIER_RANGE[0]) & (residuals < _INLIER_RANGE[1])
    inlier_count = inlier_mask.sum(1, np.float32, keepdims=True)
    return np.where(inlier_mask, implied_z, 0).sum(1, keepdims=True) / inlier_count, inlier_mask


def _measure_curvature(
    z: np.ndarray, ranges: np.ndarray, inlier_mask: np.ndarray, radius: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the inliers' (N, 1) mean z, and (N,) whether their ranges follow a sphere's surface."""
    z, ranges = np.where(inlier_mask, z, 0), np.where(inlier_mask, ranges, 0)
    weights = inlier_mask.astype(np.float32)
    inlier_count = weights.sum(1, keepdims=True)
    offsets = (_SURFACE_OFFSETS - weights @ _SURFACE_OFFSETS[:, None] / inlier_count) * weights
    slope = -np.einsum("nk,nk->n", offsets, ranges) / np.einsum("nk,nk->n", offsets, offsets)
    return z.sum(1, keepdims=True) / inlier_count, slope > _MIN_CURVATURE * radius[:, 0]


def _refine_spheres(
    points: np.ndarray,
    inlier_mask: np.ndarray,
    normals: np.ndarray,
    plane_distances: np.ndarray,
    is_truncated: np.ndarray,
) -> np.ndarray:
    """Run reweighted Gauss-Newton from the unit sphere, and return (N, 4) centers and radii.

    `points` is (N, 3, K). Each edge's plane has (N, 4, 3) inward `normals` and (N, 4) `plane_distances` from
    the origin.
    """
    count = len(points)
    spheres = np.tile(np.array([0, 0, 0, 1], np.float32), (count, 1))
    jacobian = np.full((count, 4, SAMPLE_COUNT + 4), -1, np.float32)
    jacobian[:, :3, SAMPLE_COUNT:] = normals.transpose(0, 2, 1)
    residuals, sigmas = np.empty((2, count, SAMPLE_COUNT + 4), np.float32)
    sigmas[:, SAMPLE_COUNT:] = np.where(is_truncated, _TRUNCATED_EDGE_SIGMA, _EDGE_SIGMA)
    mask = np.hstack([inlier_mask, np.ones((count, 4))], dtype=np.float32)
    mean_weights = mask[:, :SAMPLE_COUNT] / mask[:, :SAMPLE_COUNT].sum(1, keepdims=True)
    for _ in range(3):
        offsets = spheres[:, :3, None] - points
        lengths = np.sqrt(np.einsum("nik,nik->nk", offsets, offsets)) + 1e-6
        np.divide(offsets, lengths[:, None], out=jacobian[:, :3, :SAMPLE_COUNT])
        residuals[:, :SAMPLE_COUNT] = lengths - spheres[:, 3:]
        residuals[:, SAMPLE_COUNT:] = (
            plane_distances + (spheres[:, None] @ jacobian[..., SAMPLE_COUNT:])[:, 0]
        )
        # The errors of neighboring depth pixels are correlated, so the observed deviation is inflated.
        deviation = np.einsum("nk,nk->n", np.abs(residuals[:, :SAMPLE_COUNT]), mean_weights)
        sigmas[:, :SAMPLE_COUNT] = 1.5 * deviation[:, None] + _MIN_SURFACE_SIGMA
        weighted = jacobian * (mask / (sigmas**2 + residuals**2))[:, None]
        step = np.linalg.solve(weighted @ jacobian.transpose(0, 2, 1), weighted @ residuals[..., None])
        spheres -= step[..., 0]
    return spheres
