"""Tracks of objects that stand still while the camera moves.

A track's box is moved by the camera's motion, so it keeps its identity while it is occluded or out of view.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import count

import lap
import numpy as np

from tomatodet.harvest.tracking.camera_motion import Motion
from tomatodet.structures.detections import Detections
from tomatodet.structures.iou import (
    box_iou,
    compute_aligned_intersection,
    compute_areas,
    find_overlapping_pairs,
)

ACTIVE_MARGIN = 1  # frame sizes; a track further outside the frame is archived
MIN_DETECTION_COUNT = 3
# A camera that travels this many frame sizes in fewer frames than MIN_DETECTION_COUNT needs fewer detections.
_CONFIRMATION_TRAVEL = 0.2
# The fraction of its time in view for which a track must be detected, by its mean score.
HIGH_SCORE, HIGH_SCORE_DETECTION_RATE, LOW_SCORE_DETECTION_RATE = 0.6, 0.1, 0.5
_MIN_RECENT_IOU, _MIN_SIMILARITY, _MIN_RESTORED_SIMILARITY, _DUPLICATE_IOU = 0.3, 0.3, 0.45, 0.6
_RECENT_FRAMES = 5
_FRAGMENT_CONTAINMENT = 0.85  # the fraction of a box inside a larger one
# A frame's weight grows with the camera's step, in frame sizes, so that a pause does not dominate a vote.
_MIN_FRAME_WEIGHT, _FULL_WEIGHT_STEP = 0.05, 0.005
_TIMEOUT_PER_DETECTION = 10  # frames until an undetected track that is not counted is dropped
_BORDER_MARGIN = 0.01  # of the frame size


@dataclass(eq=False)
class StaticTrack:
    """One fruit's box in the current frame, and the evidence for counting it."""

    box: np.ndarray
    class_votes: np.ndarray  # (C,) weighted sums of class probabilities
    first_frame: int
    last_frame: int
    id: int = 0  # assigned when it is first counted
    merged_into: "StaticTrack | None" = None
    is_confirmed: bool = False  # it left the frame as counted, which a later, worse pass does not undo
    detection_count: int = 0
    contained_count: int = 0  # detections that lay inside another fruit's box
    score_sum: float = 0
    detected_weight: float = 0  # the sums of frame weights
    visible_weight: float = 0
    frame_weight: float = _MIN_FRAME_WEIGHT  # of the current frame
    travel: float = 0  # frame sizes moved in `travel_frames`
    travel_frames: int = 0

    @property
    def label(self) -> int:
        return int(self.class_votes.argmax())

    @property
    def score(self) -> float:
        return self.score_sum / self.detection_count

    @property
    def is_counted(self) -> bool:
        """Whether the track is taken for a fruit. This can change until it `is_confirmed`."""
        if self.merged_into is not None:
            return False
        if self.is_confirmed:
            return True
        min_count = MIN_DETECTION_COUNT
        if self.travel > 0:
            confirmation_frames = round(_CONFIRMATION_TRAVEL * self.travel_frames / self.travel)
            min_count = min(min_count, max(confirmation_frames, 1))
        if self.detection_count < min_count:
            return False
        rate = self.detected_weight / self.visible_weight
        # Occlusion explains a low rate, but not for a box inside another, which is likely a fragment of it.
        is_contained = 2 * self.contained_count > self.detection_count
        if self.score >= HIGH_SCORE and self.detection_count >= MIN_DETECTION_COUNT and not is_contained:
            return rate >= HIGH_SCORE_DETECTION_RATE
        # A track that flickers needs more detections than a steady one.
        return rate >= LOW_SCORE_DETECTION_RATE and self.detection_count * rate >= min_count

    def resolve(self) -> "StaticTrack":
        """Return the track that this one was merged into, or else this one."""
        track = self
        while track.merged_into is not None:
            track = track.merged_into
        return track

    def add_step(self, step: float, elapsed_frames: int) -> None:
        """Record that the box moved by `step` frame sizes."""
        self.travel += step
        self.travel_frames += elapsed_frames
        self.frame_weight = min(max(step / _FULL_WEIGHT_STEP, _MIN_FRAME_WEIGHT), 1)

    def add_detection(self, frame_index: int, score: float, class_probs: np.ndarray) -> None:
        self.last_frame = frame_index
        self.detection_count += 1
        self.score_sum += score
        self.detected_weight += self.frame_weight
        self.class_votes += class_probs * (score * self.frame_weight)

    def merge(self, duplicate: "StaticTrack") -> None:
        """Add the evidence of a later track of the same fruit."""
        self.id = self.id or duplicate.id
        self.is_confirmed |= duplicate.is_confirmed
        self.last_frame = max(self.last_frame, duplicate.last_frame)
        self.detection_count += duplicate.detection_count
        self.contained_count += duplicate.contained_count
        self.score_sum += duplicate.score_sum
        self.detected_weight += duplicate.detected_weight
        self.class_votes += duplicate.class_votes
        duplicate.merged_into = self


class StaticTracker:
    """Associates detections with tracks. The cost of a frame depends only on the active tracks.

    Attributes:
        active: The tracks in or near the frame.
        archived: The counted tracks whose position is no longer followed, until `restore_tracks`.
    """

    def __init__(self) -> None:
        self.active: list[StaticTrack] = []
        self.archived: set[StaticTrack] = set()
        self._ids = count(1)

    def get_counted_tracks(self) -> list[StaticTrack]:
        """Return the counted tracks, in order of `id`."""
        tracks = [*self.archived, *(track for track in self.active if track.is_counted)]
        return sorted(tracks, key=lambda track: track.id)

    def move_tracks(self, motion: Motion, frame_size: np.ndarray, elapsed_frames: int) -> None:
        """Move the active tracks into the next frame, of (width, height) `frame_size`."""
        for track, box in zip(
            self.active, _add_steps(self.active, motion, frame_size, elapsed_frames), strict=True
        ):
            track.box = box

    def archive_tracks(self) -> None:
        """Stop following all tracks, because the camera's position is lost."""
        self.archived.update(track for track in self.active if track.is_counted)
        self.active = []

    def restore_tracks(
        self, frame_index: int, tracks: Sequence[StaticTrack], boxes: np.ndarray, is_verified: np.ndarray
    ) -> None:
        """Put the tracks of a recognized view at their (N, 4) `boxes` in the current frame.

        An active track is moved only if it is undetected and its new box `is_verified`. A track that has
        started on one of these fruit in the meantime is merged with it.
        """
        box_by_track = {track.resolve(): box for track, box in zip(tracks, boxes, strict=True)}
        verified = {tracks[index].resolve() for index in np.flatnonzero(is_verified)}
        active = set(self.active)
        others = [track for track in self.active if track not in box_by_track]
        displaced = []
        for track, box in box_by_track.items():
            if track not in active:
                self.archived.discard(track)
                self.active.append(track)
            elif track not in verified or track.last_frame >= frame_index - 1:
                continue
            track.box = box
            displaced.append(track)
        similarities = _compute_similarities(stack_boxes(others), stack_boxes(displaced))
        for other_index, index in match_pairs(similarities, _MIN_RESTORED_SIMILARITY):
            self._merge_tracks(others[other_index], displaced[index])

    def update(
        self, frame_index: int, detections: Detections, motion: Motion, elapsed_frames: int
    ) -> list[StaticTrack]:
        """Add a frame's fruit, after `move_tracks` with the same motion, and return their tracks."""
        frame_size = np.array([detections.width, detections.height])
        tracks = self._associate(frame_index, detections, frame_size)
        new_tracks = [track for track in tracks if not track.detection_count]
        next_boxes = _add_steps(new_tracks, motion, frame_size, elapsed_frames)
        if elapsed_frames:
            # A track that starts inside the frame was missed in the previous one, which matters at speed.
            was_visible = _is_visible(2 * stack_boxes(new_tracks) - next_boxes, frame_size)
            for index in np.flatnonzero(was_visible):
                new_tracks[index].visible_weight += new_tracks[index].frame_weight
        self.active += new_tracks

        is_visible = _is_visible(stack_boxes(self.active), frame_size)
        for track in {self.active[index] for index in np.flatnonzero(is_visible)}.union(tracks):
            track.visible_weight += track.frame_weight

        # Where the border truncates a detection, the track keeps its extent beyond the border.
        detected, predicted = detections.boxes, stack_boxes(tracks)
        margin = _BORDER_MARGIN * frame_size
        is_truncated = np.hstack([detected[:, :2] < margin, detected[:, 2:] > frame_size - margin])
        unions = np.hstack([np.minimum(detected, predicted)[:, :2], np.maximum(detected, predicted)[:, 2:]])
        boxes = (predicted + np.where(is_truncated, unions, detected)) / 2
        class_probs = detections.class_probs
        if class_probs is None:
            class_probs = np.eye(len(detections.classes))[detections.labels]
        for track, box, score, probs in zip(
            tracks, boxes, detections.scores.tolist(), class_probs, strict=True
        ):
            track.box = box
            track.add_detection(frame_index, score, probs)
        for index in _find_contained_boxes(detected):
            tracks[index].contained_count += 1

        # Two detections on one fruit leave two tracks, which are then detected alternately.
        undetected = [track for track in self.active if track.last_frame < frame_index]
        for index, other_index in match_pairs(box_iou(boxes, stack_boxes(undetected)), _DUPLICATE_IOU):
            tracks[index] = self._merge_tracks(tracks[index], undetected[other_index])
        for track in (*tracks, *undetected):
            if not track.id and track.is_counted:
                track.id = next(self._ids)
        self._prune_tracks(frame_index, frame_size)
        return tracks

    def _associate(
        self, frame_index: int, detections: Detections, frame_size: np.ndarray
    ) -> list[StaticTrack]:
        """Match detections to recently detected tracks, then to any track, and start tracks for the rest."""
        boxes = stack_boxes(self.active).clip(0, np.tile(frame_size, 2))
        in_frame = np.flatnonzero(compute_areas(boxes) > 0)
        candidates, boxes = [self.active[index] for index in in_frame], boxes[in_frame]
        is_recent = np.array([frame_index - track.last_frame <= _RECENT_FRAMES for track in candidates], bool)
        matches = dict(match_pairs(box_iou(detections.boxes, boxes) * is_recent, _MIN_RECENT_IOU))
        if len(matches) < len(detections):
            similarities = _compute_similarities(detections.boxes, boxes)
            similarities[list(matches)] = 0
            similarities[:, list(matches.values())] = 0
            matches.update(match_pairs(similarities, _MIN_SIMILARITY))
        return [
            candidates[matches[index]]
            if index in matches
            else StaticTrack(box, np.zeros(len(detections.classes)), frame_index, frame_index)
            for index, box in enumerate(detections.boxes)
        ]

    def _merge_tracks(self, current: StaticTrack, other: StaticTrack) -> StaticTrack:
        """Merge the later track into the earlier, and return that one with the box of `current`."""
        earlier, later = sorted((other, current), key=lambda track: track.first_frame)
        earlier.merge(later)
        earlier.box = current.box
        self.active.remove(later)
        return earlier

    def _prune_tracks(self, frame_index: int, frame_size: np.ndarray) -> None:
        boxes = stack_boxes(self.active)
        distances = (np.maximum(-boxes[:, 2:], boxes[:, :2] - frame_size) / frame_size).max(1)
        active = []
        for track, distance in zip(self.active, distances.tolist(), strict=True):
            track.is_confirmed = track.is_confirmed or (distance > 0 and track.is_counted)
            timed_out = frame_index - track.last_frame > _TIMEOUT_PER_DETECTION * track.detection_count
            if distance <= ACTIVE_MARGIN and (not timed_out or track.is_counted):
                active.append(track)
            elif track.is_counted:
                self.archived.add(track)
        self.active = active


def stack_boxes(tracks: Iterable[StaticTrack]) -> np.ndarray:
    """Return the tracks' (N, 4) boxes."""
    return np.array([track.box for track in tracks]).reshape(-1, 4)


def match_pairs(similarities: np.ndarray, min_similarity: float) -> list[tuple[int, int]]:
    """Return the one-to-one (row, column) pairs with the largest total, none under `min_similarity`."""
    is_allowed = similarities >= min_similarity
    if not is_allowed.any():
        return []
    _, columns, _ = lap.lapjv(1 - np.where(is_allowed, similarities, 0), extend_cost=True)
    return [
        (row, column)
        for row, column in enumerate(columns.tolist())
        if column >= 0 and is_allowed[row, column]
    ]


def _add_steps(
    tracks: Sequence[StaticTrack], motion: Motion, frame_size: np.ndarray, elapsed_frames: int
) -> np.ndarray:
    """Record each track's step under `motion`, and return the (N, 4) moved boxes."""
    boxes = stack_boxes(tracks)
    moved = motion.move_boxes(boxes)
    steps = (np.abs(moved - boxes) / np.tile(frame_size, 2)).max(1)
    for track, step in zip(tracks, steps.tolist(), strict=True):
        track.add_step(step, elapsed_frames)
    return moved


def _find_contained_boxes(boxes: np.ndarray) -> np.ndarray:
    """Return the indices of the (N, 4) boxes that lie inside a larger one."""
    inner, outer = find_overlapping_pairs(boxes, boxes)
    areas, intersections = compute_areas(boxes), compute_aligned_intersection(boxes[inner], boxes[outer])
    return np.unique(
        inner[(areas[inner] < areas[outer]) & (intersections > _FRAGMENT_CONTAINMENT * areas[inner])]
    )


def _is_visible(boxes: np.ndarray, frame_size: np.ndarray) -> np.ndarray:
    return compute_areas(boxes.clip(0, np.tile(frame_size, 2))) > 0.5 * compute_areas(boxes)


def _compute_similarities(boxes: np.ndarray, other_boxes: np.ndarray) -> np.ndarray:
    """Return the (N, M) mean of IoU and containment, since an occluded fruit's box shrinks inside its own."""
    min_areas = np.minimum(compute_areas(boxes)[:, None], compute_areas(other_boxes))
    containment = compute_aligned_intersection(boxes[:, None], other_boxes[None]) / np.maximum(min_areas, 1)
    return (box_iou(boxes, other_boxes) + containment) / 2
