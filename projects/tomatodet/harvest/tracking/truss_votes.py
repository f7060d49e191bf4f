"""Grouping fruit tracks into trusses.

A cluster box flickers, and joins or splits with the viewpoint, so it makes a poor track. Each frame instead
votes on whether two neighboring fruit are on one truss, and the trusses are the groups with most support.
Trusses that touch in the image share a box, and are told apart by the parallax between their fruit.
"""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tomatodet.harvest.tracking.static_tracks import StaticTrack
from tomatodet.harvest.trusses import NO_TRUSS
from tomatodet.structures.iou import find_overlapping_pairs

_NEIGHBOR_MARGIN = (
    0.75  # box sizes by which two fruit's boxes are enlarged to test whether they are neighbors
)
# In fruit sizes. Over a whole pass, this much parallax is a depth difference of about one fruit.
_MAX_OFFSET_DEVIATION = 0.3
_MIN_MEMBERSHIP = 0.1  # the fraction of a truss's fruit detections that must lie in a cluster box


@dataclass(slots=True)
class _PairEvidence:
    """Sums over the frames in which two fruit are neighbors, weighted by frame."""

    weight: float = 1e-9
    shared_box_weight: float = 0
    separate_box_weight: float = 0
    offset_sum: complex = 0  # x + iy between the centers, in fruit sizes
    squared_offset_sum: float = 0

    def compute_vote(self) -> float:
        """Return a positive value if the fruit are on one truss, and a negative one if on two."""
        variance = self.squared_offset_sum / self.weight - abs(self.offset_sum / self.weight) ** 2
        if variance > _MAX_OFFSET_DEVIATION**2:
            return -self.shared_box_weight - self.separate_box_weight
        return self.shared_box_weight - self.separate_box_weight


class TrussVotes:
    """Accumulates the evidence of each frame's cluster boxes."""

    def __init__(self) -> None:
        self._pairs: defaultdict[tuple[StaticTrack, StaticTrack], _PairEvidence] = defaultdict(_PairEvidence)
        self._membership: defaultdict[StaticTrack, float] = defaultdict(float)

    def add_frame(self, tracks: Sequence[StaticTrack], boxes: np.ndarray, truss_indices: np.ndarray) -> None:
        """Add the votes of N fruit, given their tracks, (N, 4) boxes and (N,) `assign_trusses` results."""
        for index in np.flatnonzero(truss_indices != NO_TRUSS).tolist():
            self._membership[tracks[index]] += tracks[index].frame_weight
        sizes = boxes[:, 2:] - boxes[:, :2]
        enlarged = boxes + _NEIGHBOR_MARGIN * np.hstack([-sizes, sizes])
        first, second = find_overlapping_pairs(enlarged, enlarged)
        track_keys = np.array([id(track) for track in tracks])
        is_ordered = track_keys[first] < track_keys[second]
        first, second = first[is_ordered], second[is_ordered]
        centers = (boxes[:, :2] + sizes / 2) @ [1, 1j]
        offsets = (centers[first] - centers[second]) / np.maximum(sizes[first], sizes[second]).max(
            1, initial=1
        )
        trusses = truss_indices.tolist()
        for index, other_index, offset in zip(first.tolist(), second.tolist(), offsets.tolist(), strict=True):
            track, other = tracks[index], tracks[other_index]
            weight, evidence = min(track.frame_weight, other.frame_weight), self._pairs[track, other]
            evidence.weight += weight
            evidence.offset_sum += weight * offset
            evidence.squared_offset_sum += weight * abs(offset) ** 2
            if NO_TRUSS in (trusses[index], trusses[other_index]):
                continue
            if trusses[index] == trusses[other_index]:
                evidence.shared_box_weight += weight
            else:
                evidence.separate_box_weight += weight

    def assign_truss_ids(self, tracks: Sequence[StaticTrack]) -> list[int | None]:
        """Return each counted track's truss, numbered from 1 in order; None for a loose fruit."""
        index_by_track = {track: index for index, track in enumerate(tracks)}
        edges: list[defaultdict[int, float]] = [defaultdict(float) for _ in tracks]
        for pair, evidence in self._pairs.items():
            first, second = (index_by_track.get(track.resolve()) for track in pair)
            if first is not None and second is not None and first != second:
                edges[first][second] += evidence.compute_vote()
                edges[second][first] = edges[first][second]
        membership = np.zeros(len(tracks))
        for track, weight in self._membership.items():
            if (index := index_by_track.get(track.resolve())) is not None:
                membership[index] += weight

        truss_ids: list[int | None] = [None] * len(tracks)
        trusses = [
            group
            for group in _contract_edges(edges)
            if membership[group].sum()
            >= _MIN_MEMBERSHIP * sum(tracks[index].detected_weight for index in group)
        ]
        for truss_id, group in enumerate(trusses, 1):
            for index in group:
                truss_ids[index] = truss_id
        return truss_ids


def _contract_edges(edges: list[defaultdict[int, float]]) -> list[list[int]]:
    """Cluster a graph by greedy additive edge contraction: join the best pair while its total is positive."""
    groups = {node: [node] for node in range(len(edges))}
    queue = [(-vote, node, other) for node in groups for other, vote in edges[node].items() if node < other]
    heapq.heapify(queue)
    while queue and queue[0][0] < 0:
        negative_vote, node, other = heapq.heappop(queue)
        if node not in groups or other not in groups or edges[node][other] != -negative_vote:
            continue  # superseded by an earlier contraction
        groups[node] += groups.pop(other)
        for neighbor, vote in edges[other].items():
            del edges[neighbor][other]
            if neighbor != node:
                edges[node][neighbor] += vote
                edges[neighbor][node] = edges[node][neighbor]
                heapq.heappush(queue, (-edges[node][neighbor], min(node, neighbor), max(node, neighbor)))
    return list(groups.values())
