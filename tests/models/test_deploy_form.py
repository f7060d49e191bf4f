import pytest
import torch

from tomatodet.models.deploy_form import ImagePreprocessor

IMAGENET = dict(mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375])


@pytest.mark.parametrize("name", ["mmdet.DetDataPreprocessor", "mmyolo.YOLOv5DetDataPreprocessor"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        IMAGENET,
        dict(IMAGENET, bgr_to_rgb=True),
        dict(mean=[0, 0, 0], std=[255, 255, 255], bgr_to_rgb=True),
        dict(mean=[128], std=[64], rgb_to_bgr=True),
    ],
)
def test_preprocessing_equals_the_data_preprocessor(name, options):
    from mmyolo.registry import MODELS

    reference = MODELS.build(dict(type=name, **options))
    images = torch.randint(256, (2, 6, 8, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    expected = reference(dict(inputs=images.permute(0, 3, 1, 2)))["inputs"]
    torch.testing.assert_close(ImagePreprocessor(reference)(images), expected)


def test_unknown_data_preprocessor_is_refused():
    with pytest.raises(ValueError, match="got Identity"):
        ImagePreprocessor(torch.nn.Identity())


def test_async_preprocessor_equals_its_base_class(build_detector, create_batch):
    preprocessor = build_detector("yolo11n", initialize=False, data_preprocessor=IMAGENET).data_preprocessor
    data = dict(inputs=torch.randint(256, (2, 3, 40, 64), dtype=torch.uint8), data_samples=create_batch([]))
    actual, expected = preprocessor(data, training=True), preprocessor(data, training=False)
    assert actual["data_samples"] is data["data_samples"] and actual["inputs"].equal(expected["inputs"])
