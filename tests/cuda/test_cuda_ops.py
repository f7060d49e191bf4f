"""mmcv's CUDA ops, and their fallbacks on a GPU without a toolkit, against the CPU implementations."""

import pytest
import torch

from sn_yolo import mmcv_ops
from sn_yolo.losses import ProbIoULoss
from sn_yolo.oriented_box_coder import OrientedBoxCoder
from tomatodet.models.graphed_network import compute_relative_error


@pytest.fixture(autouse=True, params=["cuda_ops", "fallback"])
def select_implementation(request, monkeypatch, require_gpu):
    if request.param == "fallback":
        monkeypatch.setattr(mmcv_ops, "get_compiling_cuda_version", lambda: "not available")
    elif not mmcv_ops.has_cuda_ops(torch.zeros(1, device="cuda")):
        pytest.skip("mmcv has only its CPU ops")


def sample_boxes(extent):
    scale, offset = torch.tensor([extent, extent, 30, 30, 3]), torch.tensor([500, 500, 20, 20, -1.5])
    return torch.rand(300, 5) * scale + offset


def test_rotated_nms_equals_the_cpu():
    torch.manual_seed(0)
    inputs, coder = (sample_boxes(200), torch.rand(300), torch.randint(2, (300,))), OrientedBoxCoder()
    expected = coder.apply_nms(*inputs, 0.5).tolist()
    assert len(expected) < 300 and coder.apply_nms(*(x.cuda() for x in inputs), 0.5).tolist() == expected


def test_polygon_loss_and_gradient_equal_the_cpu():
    torch.manual_seed(0)
    pred, target = sample_boxes(40).requires_grad_(), sample_boxes(40)
    loss = ProbIoULoss(polygon_share=1, reduction="none")
    expected, actual = loss(pred, target), loss(pred.cuda(), target.cuda()).cpu()
    assert (actual - expected).abs().quantile(0.99) < 1e-3
    gradients = [torch.autograd.grad(losses.sum(), pred) for losses in (actual, expected)]
    assert compute_relative_error(*gradients) < 0.05


def test_assigner_overlap_equals_the_cpu():
    torch.manual_seed(0)
    pred, target = sample_boxes(40), sample_boxes(40)
    actual = OrientedBoxCoder("rotated_iou").compute_overlaps(pred.cuda(), target.cuda()).cpu()
    expected = OrientedBoxCoder("polygon_iou").compute_overlaps(pred, target)
    assert (actual - expected).abs().quantile(0.99) < 1e-3
