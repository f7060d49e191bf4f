"""Task-aligned assignment whose memory follows the number of ground-truth boxes, without host syncs."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from mmyolo.registry import TASK_UTILS
from torch import Tensor

from tomatodet.models.box_coders import HorizontalBoxCoder
from tomatodet.models.ground_truth import GroundTruth
from tomatodet.models.sync_free import select_indices


class Positives(NamedTuple):
    """P assignments. On a GPU, P is `topk` times the box count, and the unused entries are padding."""

    gt_indices: Tensor  # (P,) index into `GroundTruth`
    anchor_indices: Tensor  # (P,) index into the batch's B * A anchors
    target_scores: Tensor  # (P,) in [0, 1]; 0 for padding
    is_valid: Tensor  # (P,) False for padding


def _reduce_by_index(indices: Tensor, values: Tensor, size: int, reduction: str) -> Tensor:
    """Reduce the `values` that share an index into a (size,) tensor. Unused indices give 0."""
    return values.new_zeros(size).scatter_reduce_(0, indices, values, reduction, include_self=False)


@TASK_UTILS.register_module()
class TaskAlignedAssigner:
    """Assigns each ground-truth box the `topk` candidate anchors with the highest score^alpha * overlap^beta.

    A candidate lies inside the box and within `max_distance` cells of all four sides, so that it can predict
    the box. A box without such anchors takes the coarsest level's anchors around its center. For boxes of
    up to `max_distance` cells at the finest level, the targets equal those of `BatchTaskAlignedAssigner`.

    Args:
        box_coder: The box geometry. Set by the head.
        strides: Each level's stride in pixels. Set by the head.
        max_distance: The largest distance, in cells, that the head can predict. Set by the head.
        topk: Maximum number of anchors that a box selects.
        alpha: Exponent of the class score.
        beta: Exponent of the overlap.
        min_side: Shorter sides, in pixels, are extended to this length when candidates are selected. With a
            value above the finest stride, a box that lies between anchors has candidates too.
        eps: Added to the denominator that normalizes the targets.
        max_fine_distance: A further limit on all levels but the coarsest. Without it, a finer level
            that predicts a large box badly keeps the box, because the coarsest level never learns to score.
    """

    def __init__(
        self,
        box_coder: HorizontalBoxCoder,
        strides: Sequence[int] = (8, 16, 32),
        max_distance: int = 15,
        topk: int = 10,
        alpha: float = 0.5,
        beta: float = 6.0,
        min_side: float = 0,
        eps: float = 1e-9,
        max_fine_distance: int | None = None,
    ) -> None:
        if topk < 1:
            raise ValueError(f"the assigner's `topk` must be at least 1, got {topk}")
        if max_fine_distance is not None and max_fine_distance < 1:
            raise ValueError(f"`max_fine_distance` must be at least 1, got {max_fine_distance}")
        self.max_fine_distance = min(max_fine_distance or max_distance, max_distance)
        self.box_coder, self.strides, self.max_distance = box_coder, strides, max_distance
        self.topk, self.alpha, self.beta = topk, alpha, beta
        self.min_side, self.eps = min_side, eps

    @torch.no_grad()
    def assign(
        self,
        scores: Tensor,
        pred_bboxes: Tensor,
        points: Tensor,
        grid_sizes: Sequence[tuple[int, int]],
        ground_truth: GroundTruth,
    ) -> Positives:
        """Assign anchors to a batch's ground truth.

        Args:
            scores: (B, A, labels) predicted scores, in [0, 1].
            pred_bboxes: (B, A, 4 or 5) predicted boxes, in pixels.
            points: (A, 2) anchor centers, in pixels.
            grid_sizes: Each level's (height, width) in cells.
            ground_truth: The batch's instances.
        """
        image_indices, gt_bboxes, gt_labels = ground_truth
        gt_count, anchor_count = len(gt_bboxes), scores.shape[0] * scores.shape[1]
        if gt_count == 0:
            return Positives(gt_labels, gt_labels, scores.new_zeros(0), gt_labels.bool())
        anchors, is_candidate = self._find_candidates(gt_bboxes, points, grid_sizes)
        window_size = anchors.shape[1]
        anchors = (anchors + image_indices[:, None] * len(points)).flatten()

        # A pair is an index into the flattened (boxes, window_size) table. Non-candidates have the value -1.
        pairs = select_indices(is_candidate.flatten())
        pair_gts, pair_anchors = pairs // window_size, anchors.index_select(0, pairs)
        pair_overlaps = self.box_coder.compute_overlaps(
            pred_bboxes.flatten(0, 1).index_select(0, pair_anchors), gt_bboxes.index_select(0, pair_gts)
        ).nan_to_num(0.0)
        pair_scores = scores.flatten()[pair_anchors * scores.shape[2] + gt_labels[pair_gts]]
        pair_alignments = (pair_scores**self.alpha * pair_overlaps**self.beta).nan_to_num(0.0)
        is_excluded = ~is_candidate.flatten().index_select(0, pairs)
        pair_overlaps = pair_overlaps.masked_fill(is_excluded, -1)
        overlaps, alignments = (
            values.new_full(anchors.shape, -1).index_copy_(0, pairs, values)
            for values in (pair_overlaps, pair_alignments.masked_fill(is_excluded, -1))
        )

        top_alignments, columns = alignments.view(gt_count, -1).topk(min(self.topk, window_size))
        first_pairs = torch.arange(gt_count, device=columns.device)[:, None] * window_size
        selected, is_valid = (first_pairs + columns).flatten(), top_alignments.flatten() >= 0
        selected_anchors = anchors[selected]

        # An anchor that several boxes select goes to the candidate pair with the highest overlap, once.
        selection_counts = anchors.new_zeros(anchor_count).index_add_(0, selected_anchors, is_valid.long())
        max_overlaps = _reduce_by_index(pair_anchors, pair_overlaps, anchor_count, "amax")
        contenders = pairs.masked_fill(pair_overlaps < max_overlaps[pair_anchors], len(anchors) - 1)
        best_pairs = _reduce_by_index(pair_anchors, contenders, anchor_count, "amin")
        selected = torch.where(selection_counts[selected_anchors] > 1, best_pairs[selected_anchors], selected)
        order = torch.arange(len(selected), device=selected.device).masked_fill(~is_valid, len(selected))
        is_valid &= order == _reduce_by_index(selected_anchors, order, anchor_count, "amin")[selected_anchors]

        kept = select_indices(is_valid)
        selected, is_valid = selected[kept], is_valid[kept]
        gt_indices = selected // window_size
        overlaps, alignments = (x[selected].masked_fill(~is_valid, 0) for x in (overlaps, alignments))
        gt_overlaps, gt_alignments = (
            _reduce_by_index(gt_indices, x, gt_count, "amax")[gt_indices] for x in (overlaps, alignments)
        )
        target_scores = alignments * gt_overlaps / (gt_alignments + self.eps)
        return Positives(gt_indices, anchors[selected], target_scores.masked_fill(~is_valid, 0), is_valid)

    def _find_candidates(
        self, gt_bboxes: Tensor, points: Tensor, grid_sizes: Sequence[tuple[int, int]]
    ) -> tuple[Tensor, Tensor]:
        """Return the (N, K) anchors in each level's window around each box, and which are candidates.

        The anchors within `max_distance` of all sides fill at most a square of that side, centered on the
        box. So K depends on neither the box nor the image size.
        """
        radius = self.max_distance * self.box_coder.max_extent_ratio / 2
        centers, device = self.box_coder.get_centers(gt_bboxes), gt_bboxes.device
        windows, ranges, level_start = [], [], 0
        for (height, width), stride in zip(grid_sizes, self.strides, strict=True):
            row_count, column_count = (min(int(2 * radius) + 1, size) for size in (height, width))
            corners = (centers / stride - (0.5 + radius)).ceil().long()
            left = corners[:, :1].clamp(0, width - column_count)
            top = corners[:, 1:].clamp(0, height - row_count)
            row_starts = torch.arange(level_start, level_start + row_count * width, width, device=device)
            offsets = (row_starts[:, None] + torch.arange(column_count, device=device)).flatten()
            windows.append(top * width + left + offsets)
            cell_count = self.max_distance if stride == max(self.strides) else self.max_fine_distance
            ranges.append(centers.new_full(offsets.shape, cell_count * stride))
            level_start += height * width
        anchors, max_distances = torch.cat(windows, 1), torch.cat(ranges)
        x, y = (axis.index_select(0, anchors.flatten()).view_as(anchors) for axis in points.T.contiguous())
        is_inside, distances = self.box_coder.locate_points(gt_bboxes, x, y, self.min_side)
        is_in_range = is_inside & (distances <= max_distances)
        is_coarsest = max_distances == self.max_distance * max(self.strides)
        return anchors, torch.where(is_in_range.any(1, keepdim=True), is_in_range, is_inside & is_coarsest)
