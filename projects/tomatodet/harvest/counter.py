"""Counting each fruit and truss once, as a camera travels along a row."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tomatodet.harvest.tracking.camera_motion import Motion, estimate_motion
from tomatodet.harvest.tracking.keyframes import KeyframeDatabase
from tomatodet.harvest.tracking.segments import SegmentLog
from tomatodet.harvest.tracking.static_tracks import StaticTrack, StaticTracker, match_pairs
from tomatodet.harvest.tracking.truss_votes import TrussVotes
from tomatodet.harvest.tracking.view import View
from tomatodet.harvest.trusses import assign_trusses
from tomatodet.structures.class_names import CLUSTER, FRUIT, get_class_roles
from tomatodet.structures.detections import Detections
from tomatodet.structures.iou import box_iou

_KEYFRAME_IOU = 0.67  # a keyframe is added once the last one overlaps the frame less than this
_MAX_QUERY_INTERVAL = 30  # frames between searches of the keyframes


@dataclass(frozen=True)
class CountedFruit:
    """A row of fruit.csv."""

    id: int
    stage: str
    stage_share: float  # the stage's fraction of the vote
    score: float  # the mean over its detections
    truss: int | None
    first_frame: int
    last_frame: int
    sightings: int  # the number of frames in which it was detected


class FruitCounter:
    """Counts the fruit of a video. Call `update` with every frame in order; read `counts()` at any time.

    Args:
        classes: The detector's class names. Their roles are taken from the detections.
    """

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = tuple(classes)
        self.frames = 0
        self._roles = get_class_roles(self.classes)
        self._tracker = StaticTracker()
        self._keyframes = KeyframeDatabase()
        self._segment_log = SegmentLog()
        self._truss_votes = TrussVotes()
        # The last frame that was not blank, its fruit, and the motion that led to it.
        self._view: View | None = None
        self._fruit_boxes = np.empty((0, 4))
        self._motion = Motion()
        self._keyframe_box: np.ndarray = np.zeros((1, 4))  # the last keyframe's extent in the current frame
        self._query_frame = 0

    def update(self, frame: np.ndarray, detections: Detections) -> dict[int, StaticTrack]:
        """Add the next frame.

        Args:
            frame: An (H, W, 3) BGR image.
            detections: Its detections, in the frame's pixels.

        Returns:
            The track of each fruit, by its index in `detections`. Empty for a blank frame.
        """
        frame_index, self._roles = self.frames, detections.roles
        view = View(frame)
        if view.is_blank:
            self.frames += 1
            return {}
        indices = np.flatnonzero(detections.has_role(FRUIT))
        fruit = detections[indices]
        frame_size = np.array([detections.width, detections.height])
        frame_box = np.array([[0, 0, *frame_size]], np.float64)

        motion = self._estimate_motion(view, fruit.boxes)
        if motion is None:
            self._start_segment(frame_index)
        segment = self._segment_log.segments[-1]
        elapsed_frames, segment.last_frame = frame_index - segment.last_frame, frame_index
        self._motion = motion or Motion()
        self._tracker.move_tracks(self._motion, frame_size, elapsed_frames)
        self._keyframe_box = self._motion.move_boxes(self._keyframe_box)

        is_keyframe = box_iou(self._keyframe_box, frame_box).item() < _KEYFRAME_IOU
        if is_keyframe or frame_index - self._query_frame >= _MAX_QUERY_INTERVAL:
            self._query_frame = frame_index
            for keyframe, boxes, is_verified in self._keyframes.find_matches(view):
                self._segment_log.link_segment(keyframe.segment_index)
                self._tracker.restore_tracks(frame_index, keyframe.tracks, boxes, is_verified)
        tracks = self._tracker.update(frame_index, fruit, self._motion, elapsed_frames)
        # A frame that fails to register and shows no fruit is usually blurred, so it is not worth a keyframe.
        if is_keyframe and (motion is not None or tracks):
            self._keyframes.add_keyframe(view, self._tracker.active, self._segment_log.current_index)
            self._keyframe_box = frame_box

        segment.has_counted_fruit = segment.has_counted_fruit or any(track.is_counted for track in tracks)
        self._truss_votes.add_frame(tracks, fruit.boxes, assign_trusses(detections)[indices])
        self._view, self._fruit_boxes = view, fruit.boxes
        self.frames += 1
        return dict(zip(indices.tolist(), tracks, strict=True))

    def _estimate_motion(self, view: View, fruit_boxes: np.ndarray) -> Motion | None:
        if self._view is None:
            return None
        if (motion := estimate_motion(self._view, view, self._fruit_boxes)) is not None:
            return motion
        # In a blurred or textureless frame, the detections can confirm that the camera moves on, or stands.
        for motion in (self._motion, Motion()):
            matches = match_pairs(box_iou(motion.move_boxes(self._fruit_boxes), fruit_boxes), 0.4)
            if 2 * len(matches) > max(len(fruit_boxes), len(self._fruit_boxes)):
                return motion
        return None

    def _start_segment(self, frame_index: int) -> None:
        """Store the last view with its tracks, which a later frame can recognize and restore."""
        log = self._segment_log
        if self._view is not None and log.segments[-1].last_frame > log.segments[-1].first_frame:
            self._keyframes.add_keyframe(self._view, self._tracker.active, log.current_index)
        self._tracker.archive_tracks()
        self._keyframe_box = np.zeros((1, 4))
        log.start_segment(frame_index)

    @property
    def total(self) -> int:
        """The number of fruit so far. Unlike `counts`, its cost does not grow with the row."""
        return len(self._tracker.archived) + sum(track.is_counted for track in self._tracker.active)

    def list_fruit(self) -> list[CountedFruit]:
        """Return the fruit counted so far, in order of appearance."""
        tracks = self._tracker.get_counted_tracks()
        return [
            CountedFruit(
                track.id,
                self.classes[track.label],
                round(float(track.class_votes[track.label] / max(track.class_votes.sum(), 1e-9)), 3),
                round(track.score, 3),
                truss_id,
                track.first_frame,
                track.last_frame,
                track.detection_count,
            )
            for track, truss_id in zip(tracks, self._truss_votes.assign_truss_ids(tracks), strict=True)
        ]

    def counts(self) -> dict[str, Any]:
        """Return the counts so far.

        Returns:
            `fruit`; `stages`, by class name; `trusses`, which is None for a model without a cluster class;
            and `position_lost`, the frame ranges across which fruit may be missed or counted twice.
        """
        fruit = self.list_fruit()
        stage_counts = Counter(record.stage for record in fruit)
        stages = [name for name, role in zip(self.classes, self._roles, strict=True) if role == FRUIT]
        truss_count = len({record.truss for record in fruit} - {None})
        return {
            "fruit": len(fruit),
            "stages": {name: stage_counts[name] for name in stages},
            "trusses": truss_count if CLUSTER in self._roles else None,
            "position_lost": self._segment_log.get_lost_ranges(self.frames),
        }
