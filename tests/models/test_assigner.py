import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from sn_yolo.oriented_box_coder import OrientedBoxCoder
from tomatodet.models.anchors import decode_distances, distribution_focal_loss, generate_anchors
from tomatodet.models.assigner import TaskAlignedAssigner
from tomatodet.models.box_coders import HorizontalBoxCoder
from tomatodet.models.ground_truth import GroundTruth
from tomatodet.stack.config_files import read_config

STRIDES = (8, 16, 32)
HORIZONTAL = HorizontalBoxCoder()


def create_grid(height, width):
    sizes = [(height // stride, width // stride) for stride in STRIDES]
    return *generate_anchors([torch.zeros(1, 1, *size) for size in sizes], STRIDES), sizes


def sample_boxes(count, extent, min_side, max_side):
    centers, sizes = torch.rand(count, 2) * extent, min_side + torch.rand(count, 2) * (max_side - min_side)
    return torch.cat([centers - sizes / 2, centers + sizes / 2], 1)


def sample_predictions(batch_size, points, num_classes=3):
    bboxes = HORIZONTAL.decode(points, 15 + 20 * torch.rand(batch_size, len(points), 4))
    return torch.rand(batch_size, len(points), num_classes), bboxes


def assign_one_box(bbox, image_size, **options):
    points, strides, sizes = create_grid(image_size, image_size)
    ground_truth = GroundTruth(torch.tensor([0]), torch.tensor([bbox]).float(), torch.tensor([0]))
    assigner = TaskAlignedAssigner(HORIZONTAL, **options)
    indices = assigner.assign(*sample_predictions(1, points), points, sizes, ground_truth).anchor_indices
    return points[indices], strides[indices]


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_targets_equal_mmyolo(seed, padded, use_gpu_indexing):
    from mmyolo.models.task_modules.assigners import BatchTaskAlignedAssigner
    from mmyolo.models.task_modules.assigners.utils import select_candidates_in_gts

    if padded:
        use_gpu_indexing()
    torch.manual_seed(seed)
    (points, _, sizes), count = create_grid(192, 256), 12
    scores, bboxes = sample_predictions(2, points)
    gt_bboxes, labels = sample_boxes(2 * count, 110, 40, 115) + 40, torch.randint(3, (2 * count,))
    ground_truth = GroundTruth(torch.arange(2).repeat_interleave(count), gt_bboxes, labels)

    positives = TaskAlignedAssigner(HORIZONTAL).assign(scores, bboxes, points, sizes, ground_truth)
    actual = torch.zeros_like(scores)
    indices = positives.anchor_indices, labels[positives.gt_indices]
    actual.flatten(0, 1).index_put_(indices, positives.target_scores, accumulate=True)

    class ReferenceAssigner(BatchTaskAlignedAssigner):
        def get_pos_mask(self, *args):
            # mmyolo can give an anchor that several boxes select to a third box that does not contain it.
            mask, alignments, overlaps = super().get_pos_mask(*args)
            return mask, alignments, overlaps * select_candidates_in_gts(points, gt_bboxes.view(2, count, 4))

    reference = ReferenceAssigner(3, topk=10, alpha=0.5, beta=6, eps=1e-9, use_ciou=True)
    batched = labels.view(2, count, 1).float(), gt_bboxes.view(2, count, 4), torch.ones(2, count, 1)
    expected = reference(bboxes, scores, points, *batched)["assigned_scores"]
    assert 100 < expected.count_nonzero() < 2 * count * 10  # some anchors are selected by several boxes
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("coder", [HORIZONTAL, OrientedBoxCoder()], ids=["horizontal", "oriented"])
def test_windows_contain_every_anchor_in_range(coder):
    torch.manual_seed(0)
    points, strides, sizes = create_grid(480, 640)
    bboxes = sample_boxes(300, 640, 4, 260) - 40
    if coder.box_size == 5:
        bboxes = torch.cat(
            [HORIZONTAL.get_centers(bboxes), bboxes[:, 2:] - bboxes[:, :2], torch.rand(300, 1) * 3], 1
        )
    is_inside, distances = coder.locate_points(bboxes, *points.T)
    anchors, is_candidate = TaskAlignedAssigner(coder)._find_candidates(bboxes, points, sizes)
    actual = torch.zeros_like(is_inside).scatter_(1, anchors, is_candidate)
    assert actual.equal(is_inside & (distances <= 15 * strides.T))


@pytest.mark.parametrize("side", [192, 352, 512, 640])
def test_positives_of_large_box_can_predict_all_four_sides(side):
    torch.manual_seed(0)
    bbox = [320 - side / 2] * 2 + [320 + side / 2] * 2
    points, strides = assign_one_box(bbox, 640)
    distances = HORIZONTAL.encode(points, torch.tensor([bbox]), None) / strides
    assert len(points) == 10 and distances.max() <= 15


@pytest.mark.parametrize(("side", "expected_strides"), [(100, {8, 16, 32}), (200, {16, 32}), (240, {32})])
@pytest.mark.parametrize("model", ["afbf-yolo", "sn-yolo"])
def test_default_recipe_leaves_large_boxes_to_the_coarsest_level(model, side, expected_strides):
    points, strides, sizes = create_grid(640, 640)
    bboxes = torch.tensor([[320 - side / 2] * 2 + [320 + side / 2] * 2])
    assigner = TaskAlignedAssigner(HORIZONTAL, **read_config(model).head_train_cfg.assigner)
    anchors, is_candidate = assigner._find_candidates(bboxes, points, sizes)
    assert set(strides[anchors[is_candidate]].flatten().tolist()) == expected_strides


def test_max_fine_distance_never_exceeds_the_range_of_the_head():
    points, strides, sizes = create_grid(128, 128)
    bboxes = torch.tensor([[20.0, 20, 100, 100]])
    assigner = TaskAlignedAssigner(HORIZONTAL, max_distance=3, max_fine_distance=7)
    anchors, is_candidate = assigner._find_candidates(bboxes, points, sizes)
    distances = (HORIZONTAL.encode(points, bboxes, None) / strides)[anchors[is_candidate]]
    assert len(distances) and distances.max() <= 3


def test_box_beyond_every_range_falls_back_to_coarsest_level():
    points, strides = assign_one_box([20, 20, 1260, 1260], 1280)
    assert strides.flatten().tolist() == [32] * 10 and (points - 640).abs().max() <= 8 * 32


def test_min_side_gives_positives_to_box_between_anchors():
    assert len(assign_one_box([29, 29, 35, 35], 128)[0]) == 0
    assert len(assign_one_box([29, 29, 35, 35], 128, min_side=9)[0]) == 4


@pytest.mark.parametrize("padded", [False, True])
def test_memory_follows_box_count(padded, use_gpu_indexing):
    if padded:
        use_gpu_indexing()
    torch.manual_seed(0)
    points, _, sizes = create_grid(640, 640)
    scores, bboxes = sample_predictions(16, points)
    images = torch.cat([torch.zeros(1000, dtype=torch.long), torch.arange(1, 16)])
    ground_truth = GroundTruth(images, sample_boxes(len(images), 640, 10, 30), torch.zeros_like(images))
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        positives = TaskAlignedAssigner(HORIZONTAL).assign(scores, bboxes, points, sizes, ground_truth)
    padded_bytes = 16 * 1000 * len(points) * 4
    assert 0 < max(event.self_cpu_memory_usage for event in profiler.events()) < padded_bytes / 20
    assert len(positives.gt_indices[positives.is_valid].unique()) > 900


def test_distribution_focal_loss_equals_mmdet():
    from mmdet.models.losses import DistributionFocalLoss

    torch.manual_seed(0)
    logits, distances = torch.randn(20, 64), torch.rand(20, 4) * 18 - 1
    expected = DistributionFocalLoss("none")(logits.view(-1, 16), distances.clamp(0, 14.99).flatten())
    torch.testing.assert_close(distribution_focal_loss(logits, distances), expected.view(20, 4).mean(1))


def test_decoded_distances_are_expected_values():
    logits = torch.full((4, 16), -100.0)
    logits[0, 3] = logits[1, 0] = logits[2, 15] = logits[3, 4] = logits[3, 5] = 0
    assert decode_distances(logits.flatten()).tolist() == pytest.approx([3, 0, 15, 4.5])
