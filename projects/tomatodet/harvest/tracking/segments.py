"""Runs of frames with continuous camera tracking, and the gaps between them that stay unresolved."""

from dataclasses import dataclass


@dataclass
class Segment:
    """Frames `first_frame` to `last_frame`, between two tracking failures."""

    first_frame: int
    last_frame: int
    parent_index: int  # an earlier segment that is known to overlap this one, or else its own index
    has_counted_fruit: bool = False


class SegmentLog:
    """The segments of a video in order, and which of them show a common stretch of the row."""

    def __init__(self) -> None:
        self.segments: list[Segment] = []

    @property
    def current_index(self) -> int:
        return len(self.segments) - 1

    def start_segment(self, frame_index: int) -> None:
        self.segments.append(Segment(frame_index, frame_index, len(self.segments)))

    def link_segment(self, index: int) -> None:
        """Record that the current segment overlaps the segment at `index`."""
        earlier, later = sorted((self._find_root(index), self._find_root(self.current_index)))
        self.segments[later].parent_index = earlier

    def get_lost_ranges(self, frame_count: int) -> list[dict[str, int]]:
        """Return the `first_frame` and `last_frame` of each range across which the position is unknown.

        A failure is resolved if the segments on both sides are linked, with no counted fruit between them.
        """
        if not self.segments:
            return [{"first_frame": 0, "last_frame": frame_count - 1}] if frame_count else []
        gap_indices: list[int] = []  # of the segment after each gap
        last_index_by_root: dict[int, int] = {}
        last_counted_index = 0
        for index, segment in enumerate(self.segments):
            root = self._find_root(index)
            linked_index = last_index_by_root.get(root, -1)
            if linked_index >= last_counted_index:
                while gap_indices and gap_indices[-1] > linked_index:
                    gap_indices.pop()
            elif index:
                gap_indices.append(index)
            last_index_by_root[root] = index
            if segment.has_counted_fruit:
                last_counted_index = index

        gaps = [
            (self.segments[index - 1].last_frame + 1, self.segments[index].first_frame)
            for index in gap_indices
        ]
        if self.segments[-1].last_frame < frame_count - 1:
            gaps.append((self.segments[-1].last_frame + 1, frame_count - 1))
        ranges: list[dict[str, int]] = []
        for first_frame, last_frame in gaps:
            if ranges and first_frame <= ranges[-1]["last_frame"] + 1:
                ranges[-1]["last_frame"] = last_frame
            else:
                ranges.append({"first_frame": first_frame, "last_frame": last_frame})
        return ranges

    def _find_root(self, index: int) -> int:
        while (parent_index := self.segments[index].parent_index) != index:
            index = parent_index
        return index
