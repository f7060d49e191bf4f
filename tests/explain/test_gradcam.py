import numpy as np
import pytest
import torch
from mmdet.models import DetDataPreprocessor
from torch import nn

from tomatodet.inference.explained_model import ExplainedModel
from tomatodet.inference.gradcam import compute_grad_cam


class ColorDetector(nn.Module):
    """Its classes respond to the first and the last input channel, and its attention to the middle one."""

    def __init__(self, bgr_to_rgb=True):
        super().__init__()
        self.data_preprocessor = DetDataPreprocessor(mean=[0] * 3, std=[255] * 3, bgr_to_rgb=bgr_to_rgb)
        branch = nn.Conv2d(3, 2, 1)
        branch.weight.data = torch.tensor([[10.0, 0, 0], [0, 0, 10]]).reshape(2, 3, 1, 1)
        branch.bias.data.fill_(-7)
        self.bbox_head = nn.ModuleDict({"head_module": nn.ModuleDict({"cls_preds": nn.ModuleList([branch])})})
        self.block = nn.ModuleDict({"spatial_gate": nn.Identity()})

    def extract_feat(self, inputs):
        features = nn.functional.avg_pool2d(inputs, 8)
        self.block["spatial_gate"](features[:, 1:2])
        return [features]


@pytest.mark.parametrize("pooled", [False, True])
def test_grad_cam_equals_its_definition_by_finite_differences(pooled):
    torch.manual_seed(0)
    branch = nn.Sequential(nn.Conv2d(4, 6, 3, padding=1), nn.SiLU(), nn.Conv2d(6, 3, 1, bias=False)).double()
    features = torch.randn(1, 4, 5, 7, dtype=torch.float64) * 3
    with torch.no_grad():
        scores = branch(features)[0, 1].sigmoid()
        mask = scores > 0.55
        assert 0 < mask.sum() < mask.numel()
        steps = 1e-5 * torch.eye(features.numel(), dtype=torch.float64).reshape(-1, 4, 5, 7)
        differences = branch(features + steps) - branch(features - steps)
        gradients = differences[:, 1, mask].sum(1).reshape(4, 5, 7) / 2e-5
        channels = list(zip(gradients, features[0], strict=True))
        if pooled:
            expected = sum(gradient.mean() * values for gradient, values in channels).relu()
        else:
            expected = sum((gradient * values).relu() for gradient, values in channels)
        expected = expected / expected.max() * scores.max()

        torch.testing.assert_close(
            compute_grad_cam([branch], [features], [1], [0, 1, 2], 0.55, (5, 7), pooled), expected
        )


@pytest.mark.parametrize(("portrait", "bgr_to_rgb"), [(False, True), (True, True), (False, False)])
def test_heatmaps_follow_the_image_frame_and_the_data_preprocessor(portrait, bgr_to_rgb):
    image = np.zeros((140, 512, 3), np.uint8)
    image[64:128, 400:464, 2] = image[0:64, 32:96, 0] = image[32:96, 208:272, 1] = 255
    red, blue, green = (96, 432), (32, 64), (64, 240)
    first, last = (red, blue) if bgr_to_rgb else (blue, red)
    centers = {"fully_ripe": first, "all_fruit": first, "leaf": last, "block": green}
    if portrait:
        image = image.transpose(1, 0, 2).copy()
        centers = {name: center[::-1] for name, center in centers.items()}
    model = ExplainedModel(
        "model", ColorDetector(bgr_to_rgb), ("Fully Ripened", "leaf"), ("fruit", "other"), imgsz=256, conf=0.5
    )

    grad_cams, attention = model.compute_heatmaps(image, list(model.get_target_classes()))

    assert (grad_cams | attention).keys() == centers.keys()
    for name, heatmap in (grad_cams | attention).items():
        assert heatmap.shape == (image.shape[0] // 2, image.shape[1] // 2)
        assert 2 * np.argwhere(heatmap > 0.6).mean(0) + 1 == pytest.approx(centers[name], abs=2)


def test_fruit_between_two_stages_is_explained_by_its_total_score():
    model = ExplainedModel("model", ColorDetector(), ("ripe", "green"), ("fruit",) * 2, imgsz=128, conf=0.5)
    image = np.full((128, 128, 3), (155, 0, 165), np.uint8)  # scores of 0.37 for ripe and 0.28 for green
    grad_cams, _ = model.compute_heatmaps(image, ["ripe", "green"])
    assert (grad_cams["ripe"].max(), grad_cams["green"].max()) == pytest.approx((0.655, 0), abs=0.01)


def test_undetected_class_has_a_zero_heatmap():
    model = ExplainedModel("model", ColorDetector(), ("ripe", "green"), ("fruit",) * 2, imgsz=128, conf=0.5)
    grad_cams, _ = model.compute_heatmaps(np.full((128, 128, 3), 60, np.uint8), ["ripe"])
    assert list(grad_cams) == ["ripe"]
    assert not grad_cams["ripe"].any()
