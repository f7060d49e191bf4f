"""Drawing trusses, distances and counted fruit."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import cv2
import numpy as np

from tomatodet.harvest.tracking.static_tracks import StaticTrack
from tomatodet.structures.class_names import CLUSTER
from tomatodet.structures.detections import Detections
from tomatodet.visualization.drawing import (
    WHITE,
    draw_detections,
    get_class_color,
    get_display_names,
    get_line_thickness,
)

MAX_VIDEO_SIZE = 1280  # pixels along the long side; encoding 4K would take longer than counting


def draw_harvest(image: np.ndarray, detections: Detections) -> np.ndarray:
    """Draw detections with each truss's ripe count and readiness, distances, and the axes of long fruit.

    Args:
        image: The detections' BGR image, at any scale.
        detections: The result of `assess`.

    Returns:
        An annotated copy of `image`.
    """
    trusses = detections.trusses or []
    if not trusses and detections.positions is None:
        return draw_detections(image, detections)
    class_names = get_display_names(detections.classes)
    values = [f"{score:.2f}" for score in detections.scores.tolist()]
    if detections.positions is not None:
        for index in np.flatnonzero(np.isfinite(detections.positions[:, 2])):
            values[index] = f"{detections.positions[index, 2]:.2f} m"
    captions: list[Sequence[str]] = [
        (f"{class_names[label]} {value}", value)
        for label, value in zip(detections.labels.tolist(), values, strict=True)
    ]
    colors = [get_class_color(name) for name in detections.names]
    for truss in trusses:
        captions[truss["row"]] = _format_truss_captions(truss)
        if truss["ready"]:
            colors[truss["row"]] = WHITE
        for index in truss["fruit"]:
            captions[index] = ""  # fruit on a truss touch, and the legend gives their stage

    # Drawn first, so that the labels are on top.
    canvas, thickness = image.copy(), get_line_thickness(image)
    corners = detections.get_corners() * (image.shape[1] / detections.width)
    for index in np.flatnonzero(detections.angle_reliable):
        axis = (corners[index, :2] + corners[index, :1:-1]) / 2
        cv2.polylines(canvas, [axis.astype(np.int32)], False, colors[index], thickness, cv2.LINE_AA)
    ready_polygons = [corners[truss["row"]].round().astype(np.int32) for truss in trusses if truss["ready"]]
    cv2.polylines(canvas, ready_polygons, True, WHITE, 2 * thickness)
    return draw_detections(canvas, detections, captions, colors)


def _format_truss_captions(truss: dict[str, Any]) -> list[str]:
    """Return a truss's caption and its shorter alternatives. A `+` marks a truss that is not complete."""
    total = f"{len(truss['fruit'])}{'' if truss['complete'] else '+'}"
    if truss["ripe_share"] is None:
        short, text = total, f"{total} fruit"
    else:
        short = f"{round(truss['ripe_share'] * len(truss['fruit']))}/{total}"
        text = f"READY {short} ripe" if truss["ready"] else f"{short} ripe"
    if truss.get("position"):
        return [f"{text}, {truss['position'][2]:.2f} m", text, short]
    return [text, short]


def draw_counted_fruit(
    frame: np.ndarray, detections: Detections, tracks: Mapping[int, StaticTrack], total: int
) -> np.ndarray:
    """Draw the counted fruit with their ids and voted stages, the clusters, and the running total.

    Args:
        frame: A BGR frame.
        detections: Its detections.
        tracks: The result of `FruitCounter.update` for them.
        total: The number of fruit so far.

    Returns:
        An annotated copy of `frame`, at most `MAX_VIDEO_SIZE` pixels along its long side.
    """
    labels, is_drawn = detections.labels.copy(), detections.has_role(CLUSTER)
    captions = [""] * len(detections)
    for index, track in tracks.items():
        if track.is_counted:
            labels[index], is_drawn[index], captions[index] = track.label, True, str(track.id)
    if (scale := MAX_VIDEO_SIZE / max(frame.shape[:2])) < 1:
        frame = cv2.resize(frame, None, fx=scale, fy=scale)
    return draw_detections(
        frame,
        replace(detections, labels=labels)[is_drawn],
        [captions[index] for index in np.flatnonzero(is_drawn)],
        header=f"{total} fruit so far",
    )
