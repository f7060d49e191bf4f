"""From one image's detections to trusses, 3D positions and pick targets."""

from dataclasses import dataclass, replace

import numpy as np

from tomatodet.harvest.localization.camera import Intrinsics
from tomatodet.harvest.localization.depth_map import resolve_depth_scale, validate_depth
from tomatodet.harvest.localization.fruit_position import fit_spheres
from tomatodet.harvest.ripeness import ReadyRule, get_ripe_class_mask
from tomatodet.harvest.trusses import NO_TRUSS, assign_trusses, describe_trusses, suppress_nested_trusses
from tomatodet.structures.class_names import CLUSTER, FRUIT
from tomatodet.structures.detections import Detections
from tomatodet.utils.errors import TomatodetError

DiameterRange = tuple[float, float]
DEFAULT_DIAMETER_RANGE = (0.015, 0.12)  # meters, from a small cherry tomato to a large beefsteak


def assess(
    detections: Detections,
    depth: np.ndarray | None = None,
    intrinsics: Intrinsics | None = None,
    *,
    depth_scale: float | None = None,
    max_distance: float | None = None,
    ready: ReadyRule | str | None = None,
    diameter_range: DiameterRange | None = None,
) -> Detections:
    """Group fruit into trusses and, given depth, locate them.

    Args:
        detections: One image's detections.
        depth: An (H, W) map of z values, aligned to the image.
        intrinsics: The color camera; required with `depth`.
        depth_scale: Meters per unit of `depth`. By default `intrinsics.depth_scale`, or else 0.001 for
            integers and 1 for floats.
        max_distance: Drop fruit whose z in meters is greater, and trusses that have only such fruit.
        ready: The readiness rule; by default `ripe=80%`.
        diameter_range: The smallest and largest plausible fruit, in meters; by default 0.015 and 0.12.

    Returns:
        The detections with `trusses` if the model has a cluster class, and with `positions` and `diameters`
        if `depth` is given.

    Raises:
        TomatodetError: If the median diameter is far outside `diameter_range`, which means a wrong unit.
    """
    validate_depth_options(
        depth is not None, intrinsics is not None, depth_scale, max_distance, diameter_range
    )
    rule = ReadyRule.parse(ready)
    if depth is not None and intrinsics is not None:
        diameter_range = diameter_range or DEFAULT_DIAMETER_RANGE
        detections = _locate_fruit(detections, depth, intrinsics, depth_scale, diameter_range)
    if max_distance is not None:
        detections = _drop_distant_fruit(detections, max_distance)
    if CLUSTER not in detections.roles:
        if ready is not None:
            raise TomatodetError("`ready` needs a model with a cluster class, such as afbf-yolo")
        return detections
    detections = suppress_nested_trusses(detections)
    return replace(detections, trusses=describe_trusses(detections, rule))


def validate_depth_options(
    has_depth: bool,
    has_intrinsics: bool,
    depth_scale: float | None,
    max_distance: float | None,
    diameter_range: DiameterRange | None,
) -> None:
    """Raise TomatodetError for an argument of `assess` that is invalid or would have no effect."""
    if has_depth != has_intrinsics:
        raise TomatodetError("`depth` and `intrinsics` are needed together")
    options = {"depth_scale": depth_scale, "max_distance": max_distance, "diameter_range": diameter_range}
    for name, value in options.items():
        if value is not None and not has_depth:
            raise TomatodetError(f"`{name}` needs `depth`")
    if max_distance is not None and not max_distance > 0:
        raise TomatodetError(f"`max_distance` is {max_distance:g}; expected a positive number of meters")
    if diameter_range is not None:
        _validate_diameter_range(diameter_range)


def _validate_diameter_range(diameter_range: DiameterRange) -> None:
    if len(diameter_range) != 2 or not 0 <= diameter_range[0] < min(diameter_range[1], 1):
        raise TomatodetError(
            f"`diameter_range` is {diameter_range}; expected a minimum and a maximum in meters, "
            f"such as {DEFAULT_DIAMETER_RANGE}"
        )


def _locate_fruit(
    detections: Detections,
    depth: np.ndarray,
    intrinsics: Intrinsics,
    depth_scale: float | None,
    diameter_range: DiameterRange,
) -> Detections:
    depth = validate_depth(depth, detections.width, detections.height)
    depth_scale = resolve_depth_scale(depth, depth_scale, intrinsics.depth_scale)
    intrinsics.check_size(detections.width, detections.height)
    is_fruit = detections.has_role(FRUIT)
    positions, diameters = np.full((len(detections), 3), np.nan), np.full(len(detections), np.nan)
    corners = detections.get_corners()[is_fruit]
    positions[is_fruit], diameters[is_fruit] = fit_spheres(corners, depth, depth_scale, intrinsics)
    _check_median_diameter(diameters[np.isfinite(diameters)], diameter_range, depth_scale)
    return replace(detections, positions=positions, diameters=diameters)


def _check_median_diameter(diameters: np.ndarray, diameter_range: DiameterRange, depth_scale: float) -> None:
    if not len(diameters):
        return
    # A few false positives, such as a face, can be the only detections, so the tolerance shrinks with N.
    tolerance = 1 + 2 / len(diameters) ** 0.5
    median = np.sort(diameters)[len(diameters) // 2]
    min_diameter, max_diameter = diameter_range
    if not min_diameter / tolerance <= median <= max_diameter * tolerance:
        raise TomatodetError(
            f"at {depth_scale:g} m per depth unit, the median fruit is {median:.3g} m across, outside "
            f"`diameter_range` ({min_diameter:g} to {max_diameter:g} m): "
            "set `depth_scale` to the meters per stored unit, and check fx and fy"
        )


def _drop_distant_fruit(detections: Detections, max_distance: float) -> Detections:
    """A fruit without a position is kept, unless all the located fruit of its truss are too far."""
    assert detections.positions is not None
    z, truss_indices = detections.positions[:, 2], assign_trusses(detections)
    is_far, assigned = z > max_distance, truss_indices != NO_TRUSS
    near_trusses = truss_indices[assigned & (z <= max_distance)]
    is_far[np.setdiff1d(truss_indices[assigned & is_far], near_trusses)] = True
    is_far[assigned] |= is_far[truss_indices[assigned]]
    return detections[~is_far]


@dataclass(frozen=True)
class PickTarget:
    """A fruit to pick. Lengths are meters in the camera frame: x right, y down, z forward.

    Attributes:
        row: The fruit's index in the detections.
        label: Its class name.
        position: (3,) its center.
        diameter: The fitted sphere's diameter.
        axis: (3,) unit vector along the fruit, perpendicular to the view ray; None for a round fruit or a
            model with horizontal boxes.
    """

    row: int
    label: str
    position: np.ndarray
    diameter: float
    axis: np.ndarray | None


def pick_targets(
    detections: Detections,
    stage: str | None = "ripe",
    *,
    diameter_range: DiameterRange = DEFAULT_DIAMETER_RANGE,
) -> list[PickTarget]:
    """Select the located fruit that are ripe enough and have a tomato's size.

    Args:
        detections: The result of `assess` with depth.
        stage: The least ripe stage to pick; None for every fruit.
        diameter_range: The smallest and largest diameter to pick, in meters.

    Returns:
        The targets, nearest first.
    """
    positions, diameters = detections.positions, detections.diameters
    if positions is None or diameters is None:
        raise TomatodetError("pick targets need positions: call assess with `depth` and `intrinsics` first")
    _validate_diameter_range(diameter_range)
    is_target = (
        detections.has_role(FRUIT) & (diameters >= diameter_range[0]) & (diameters <= diameter_range[1])
    )
    if stage is not None:
        is_ripe = get_ripe_class_mask(detections.classes, detections.roles, stage)
        if not is_ripe.any():
            raise TomatodetError(
                f"the model has no class at stage {stage!r} or riper: pass stage=None for all"
            )
        is_target &= is_ripe[detections.labels]
    indices = np.flatnonzero(is_target)
    indices = indices[np.argsort(np.linalg.norm(positions[indices], axis=1))]
    names, has_axis = detections.names, detections.angle_reliable
    return [
        PickTarget(
            index,
            names[index],
            positions[index],
            float(diameters[index]),
            _compute_axis(detections, index) if has_axis[index] else None,
        )
        for index in indices.tolist()
    ]


def _compute_axis(detections: Detections, index: int) -> np.ndarray:
    """Return the unit vector, perpendicular to the view ray, that projects to the rbox's angle."""
    assert detections.rboxes is not None and detections.positions is not None
    angle, view_ray = detections.rboxes[index, 4], detections.positions[index]
    axis = np.cross(view_ray, np.cross([np.cos(angle), np.sin(angle), 0], view_ray))
    return axis / np.linalg.norm(axis)
