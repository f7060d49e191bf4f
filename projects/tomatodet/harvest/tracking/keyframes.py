"""Place recognition: finding the earlier views that the current frame overlaps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from tomatodet.harvest.tracking.camera_motion import match_fruit_templates
from tomatodet.harvest.tracking.static_tracks import StaticTrack, stack_boxes
from tomatodet.harvest.tracking.view import Features, View, register_by_features

MAX_KEYFRAMES = 2000  # about 40 kB each; the oldest is overwritten
_TABLE_COUNT, _HASH_BITS = 8, 20
_MIN_VOTES = 3
# The newest keyframes always overlap the frame, so they are ranked apart from the older ones.
_RECENT_COUNT, _RECENT_CANDIDATES, _OLD_CANDIDATES = 4, 1, 2
_MIN_FOUND_FRACTION = 0.5


@dataclass(frozen=True)
class Keyframe:
    """A stored view, with the active tracks and their (N, 4) boxes in frame pixels."""

    jpeg: np.ndarray
    scale: float
    features: Features
    tracks: Sequence[StaticTrack]
    boxes: np.ndarray
    segment_index: int


class KeyframeDatabase:
    """A ring buffer of keyframes under a locality-sensitive hash index, so a query's cost is constant."""

    def __init__(self) -> None:
        self._keyframes: dict[int, Keyframe] = {}  # by slot, from 1
        self._added_count = 0
        # For each table and hash of a descriptor, the slot of the last keyframe that had it, or 0.
        self._index = np.zeros((_TABLE_COUNT, 1 << _HASH_BITS), np.uint16)

    def add_keyframe(self, view: View, tracks: Sequence[StaticTrack], segment_index: int) -> None:
        """Store `view` with the tracks in and near it, so that a return restores them before they enter."""
        jpeg = cv2.imencode(".jpg", view.gray, [cv2.IMWRITE_JPEG_QUALITY, 60])[1]
        slot = self._added_count % MAX_KEYFRAMES + 1
        self._keyframes[slot] = Keyframe(
            jpeg, view.scale, view.features, tuple(tracks), stack_boxes(tracks), segment_index
        )
        self._index[_hash_descriptors(view.features.descriptors)] = slot
        self._added_count += 1

    def find_matches(self, view: View) -> Iterator[tuple[Keyframe, np.ndarray, np.ndarray]]:
        """Find the keyframes that overlap `view`.

        Yields:
            A keyframe, its (N, 4) boxes moved into `view`, and the (N,) mask of those whose image patch was
            found there.
        """
        for keyframe in self._select_candidates(view):
            similarity = register_by_features(keyframe.features, view.features)
            if similarity is None:
                continue
            # A distant background, or a part of the robot, also matches between different places.
            gray = cv2.imdecode(keyframe.jpeg, cv2.IMREAD_GRAYSCALE)
            assert gray is not None
            boxes = keyframe.boxes * (keyframe.scale / view.scale)
            counted = np.flatnonzero([track.resolve().is_counted for track in keyframe.tracks])
            motion, found, searched_count = match_fruit_templates(gray, view, similarity, boxes[counted])
            if len(found) >= _MIN_FOUND_FRACTION * searched_count:
                yield keyframe, motion.move_boxes(boxes), np.isin(np.arange(len(boxes)), counted[found])

    def _select_candidates(self, view: View) -> list[Keyframe]:
        slots, votes = np.unique(
            self._index[_hash_descriptors(view.features.descriptors)], return_counts=True
        )
        order = np.argsort(-votes, kind="stable")
        slots = slots[order][(slots[order] > 0) & (votes[order] >= _MIN_VOTES)].astype(int)
        is_recent = (self._added_count - slots) % MAX_KEYFRAMES < _RECENT_COUNT
        selected = [*slots[is_recent][:_RECENT_CANDIDATES], *slots[~is_recent][:_OLD_CANDIDATES]]
        return [self._keyframes[slot] for slot in selected]


def _hash_descriptors(descriptors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the table and bucket indices of (K, 32) binary descriptors: some bits of each 32-bit word."""
    words = np.ascontiguousarray(descriptors).view(np.uint32)
    return np.arange(_TABLE_COUNT), words & ((1 << _HASH_BITS) - 1)
