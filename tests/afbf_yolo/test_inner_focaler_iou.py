import pytest
import torch
from mmyolo.models.losses import IoULoss
from shapely import affinity, box

from afbf_yolo import InnerFocalerIoULoss

GT_BBOX = torch.tensor([[10.0, 10, 8, 6]])


def sample_boxes(count, seed):
    corner, size = torch.rand(2, count, 2, generator=torch.Generator().manual_seed(seed))
    return torch.cat([corner * 10, corner * 10 + size * 12 + 0.1], 1)


@pytest.mark.parametrize(
    ("prediction", "inner", "expected", "expected_with_penalty"),
    [
        ((10, 10, 8, 6), 1, 0, 0),
        ((11, 10.5, 8, 6), 0.566955, 0.403205, 0.413347),
        ((12, 9, 6, 10), 0.298969, 0.685296, 0.718363),
        ((10, 10, 4, 3), 0.25, 0.736842, 0.736842),
        ((16, 10, 8, 6), 0, 1, 1.155172),
        ((20, 18, 8, 6), 0, 1, 1.315385),
    ],
)
def test_known_values(prediction, inner, expected, expected_with_penalty):
    prediction = torch.tensor([prediction], dtype=torch.float32)
    loss, iou = InnerFocalerIoULoss(bbox_format="xywh", return_iou=True)(prediction, GT_BBOX)
    with_penalty = InnerFocalerIoULoss(bbox_format="xywh", ciou_penalty=True)(prediction, GT_BBOX)
    assert [iou.item(), loss.item(), with_penalty.item()] == pytest.approx(
        [inner, expected, expected_with_penalty], abs=2e-6
    )


@pytest.mark.parametrize("ratio", [0.5, 1, 1.4])
def test_equals_the_overlap_of_scaled_polygons(ratio):
    pred, target = sample_boxes(100, 0), sample_boxes(100, 1)
    expected = []
    for pair in zip(pred.tolist(), target.tolist(), strict=True):
        a, b = (affinity.scale(box(*corners), ratio, ratio) for corners in pair)
        expected.append(1 - min(max(((a & b).area / (a | b).area - 0.1) / 0.4, 0), 1))
    loss = InnerFocalerIoULoss(ratio, lower=0.1, upper=0.5, reduction="none")(pred, target)
    assert loss.tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("penalty", [False, True])
def test_only_the_penalty_has_a_gradient_for_disjoint_inner_boxes(penalty):
    prediction = torch.tensor([[16.0, 10, 8, 6]], requires_grad=True)
    InnerFocalerIoULoss(bbox_format="xywh", ciou_penalty=penalty)(prediction, GT_BBOX).backward()
    assert (prediction.grad[0, 0] > 0) if penalty else not prediction.grad.any()


@pytest.mark.parametrize("weight_shape", [(20,), (20, 1), (20, 4)])
def test_reduces_to_mmyolo_ciou_loss(weight_shape):
    pred, target, weight = sample_boxes(20, 2), sample_boxes(20, 3), torch.rand(weight_shape)
    loss = InnerFocalerIoULoss(ratio=1, upper=1, ciou_penalty=True, loss_weight=7.5)
    reference = IoULoss(bbox_format="xyxy", loss_weight=7.5, return_iou=False)
    torch.testing.assert_close(
        loss(pred, target, weight, avg_factor=3), reference(pred, target, weight, avg_factor=3)
    )


def test_loss_is_finite_in_half_precision_and_for_empty_input():
    loss = InnerFocalerIoULoss(ciou_penalty=True, reduction="sum")
    pred = torch.tensor(
        [[0, 0, 600, 600], [5, 5, 6, 6], [3, 3, 4, 4]], dtype=torch.float16, requires_grad=True
    )
    total = loss(pred, torch.tensor([[0, 0, 590, 600], [0, 0, 600, 600], [1, 1, 4, 4]], dtype=torch.float16))
    total.backward()
    assert total.isfinite() and pred.grad.isfinite().all()
    assert loss(pred[:0], pred[:0], torch.ones(0)) == 0


@pytest.mark.parametrize("options", [dict(ratio=0), dict(lower=0.95), dict(bbox_format="cxcywh")])
def test_invalid_options_are_refused(options):
    with pytest.raises(ValueError, match="got"):
        InnerFocalerIoULoss(**options)
