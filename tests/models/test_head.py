import numpy as np
import pytest
import torch
from mmengine import ConfigDict, DefaultScope
from mmengine.runner.checkpoint import load_state_dict
from torchvision.ops import box_iou

from tomatodet.models.box_type import is_oriented
from tomatodet.structures.nms import select_detections

BBOXES = [[5, 10, 100, 90], [30, 40, 120, 125]]


def sample_features(size=128, batch_size=2):
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(batch_size, 8 * stride, size // stride, size // stride, generator=generator)
        for stride in (8, 16, 32)
    ]


def compute_class_gradients(head, batch):
    outputs = head(sample_features())
    loss = head.loss_by_outputs(outputs, batch)["loss_cls"]
    return torch.autograd.grad(loss, outputs.class_logits)[0][0], outputs.points


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("name", ["afbf-yolo", "sn-yolo"])
def test_loss_is_finite_without_boxes_and_at_extreme_sizes_under_autocast(
    name, padded, build_detector, create_batch, use_gpu_indexing
):
    if padded:
        use_gpu_indexing()
    model = build_detector(name)
    head = model.bbox_head
    extreme = [[20, 20, 21, 21], [-200, -200, 400, 400], [3.5, 3.5, 4.5, 4.5], [50, 50, 50, 50]]
    for bboxes in ([], extreme):
        with torch.autocast("cpu", torch.bfloat16):
            losses = head.loss(sample_features(64), create_batch(bboxes, oriented=is_oriented(model)))
        sum(losses.values()).backward()
        assert all(loss.dtype == torch.float32 for loss in losses.values())
        assert losses["loss_cls"] > 0 and (losses["loss_bbox"] > 0) == bool(bboxes)
        assert all(parameter.grad.isfinite().all() for parameter in head.parameters())


def test_loss_equals_mmyolo(build_detector, create_batch):
    from mmyolo.models import YOLOv8Head

    head = build_detector("yolo11n").bbox_head
    assigner = dict(
        type="mmyolo.BatchTaskAlignedAssigner", num_classes=2, use_ciou=True, topk=10, alpha=0.5, eps=1e-9
    )
    with DefaultScope.overwrite_default_scope("mmyolo"):
        reference = YOLOv8Head(head.head_module_cfg, train_cfg=ConfigDict(assigner=assigner))
    reference.head_module = head.head_module
    features, batch = sample_features(), create_batch(BBOXES, [0, 1])
    expected = reference.loss_by_feat(*reference(features), [x.gt_instances for x in batch], [{}] * 2)
    for name, loss in head.loss(features, batch).items():
        assert loss.item() == pytest.approx(expected[name].item(), rel=1e-3)


@pytest.mark.parametrize("name", ["afbf-yolo", "sn-yolo"])
def test_padded_loss_has_the_same_gradients(name, build_detector, create_batch, use_gpu_indexing):
    model = build_detector(name, 3, train_cfg=dict(class_unions=[[1, 2]], initial_distance=2))
    bboxes = [*BBOXES, [32, 42, 118, 120], [60, 60, 70, 70], [1, 1, 2, 2]]
    batch = create_batch(bboxes, [0, 3, 1, 2, 0], is_oriented(model), ignored=[[0, 0, 40, 40]])
    outputs = model.bbox_head(sample_features())
    logits = [tensor for tensor in outputs[:3] if tensor is not None]
    expected = torch.autograd.grad(sum(model.bbox_head.loss_by_outputs(outputs, batch).values()), logits)
    use_gpu_indexing()
    actual = torch.autograd.grad(sum(model.bbox_head.loss_by_outputs(outputs, batch).values()), logits)
    torch.testing.assert_close(actual, expected)


def test_head_learns_box_that_spans_80_percent_of_640_px(create_batch, build_detector):
    head_module = dict(in_channels=[32, 32, 32])
    train_cfg = dict(initial_distance=2, assigner=dict(min_side=9, eps=1e-20))
    head = build_detector(
        "afbf-yolo", 1, bbox_head=dict(head_module=head_module), train_cfg=train_cfg
    ).bbox_head
    # The outputs are optimized directly: that tests the assigner and the loss at a fraction of the cost.
    with torch.no_grad():
        outputs = head([torch.zeros(1, 8, 640 // stride, 640 // stride) for stride in (8, 16, 32)])
    logits = [tensor.requires_grad_() for tensor in outputs[:2]]
    optimizer, bbox = torch.optim.Adam(logits, 0.3), [64, 64, 576, 576]
    for _ in range(50):
        optimizer.zero_grad()
        sum(head.loss_by_outputs(outputs, create_batch([bbox])[:1]).values()).backward()
        optimizer.step()
    score, anchor = outputs.class_logits[0].sigmoid().max(0)
    assert score > 0.7 and box_iou(head.decode(outputs, 0, anchor), torch.tensor([bbox])) > 0.9


def test_ignored_regions_get_no_background_loss(build_detector, create_batch):
    batch = create_batch([], ignored=[[0, 0, 64, 128]])
    batch[1] = type(batch[1])(gt_instances=batch[1].gt_instances)  # the field is optional
    gradients, points = compute_class_gradients(build_detector("yolo11n").bbox_head, batch)
    assert (gradients[points[:, 0] < 64] == 0).all() and (gradients[points[:, 0] > 64] > 0).all()


def test_union_label_trains_one_class_and_skips_the_other(build_detector, create_batch):
    head = build_detector("yolo11n", 3, train_cfg=dict(class_unions=[[1, 2]])).bbox_head
    gradients, _ = compute_class_gradients(head, create_batch([[10, 10, 120, 120]], [3]))
    positives = gradients[(gradients < 0).any(1)]
    assert len(positives) and (positives[:, 0] > 0).all() and ((positives[:, 1:] == 0).sum(1) == 1).all()


def test_unlabeled_classes_get_no_loss(build_detector, create_batch):
    head = build_detector("yolo11n", 3, train_cfg=dict(unlabeled_classes=[2])).bbox_head
    gradients, _ = compute_class_gradients(head, create_batch(BBOXES, [0, 1]))
    assert (gradients[:, 2] == 0).all() and (gradients[:, :2] != 0).all()


def test_loss_is_equal_for_every_annotation_format(build_detector, create_batch):
    from mmdet.structures.bbox import HorizontalBoxes
    from mmyolo.datasets import yolov5_collate

    head, features = build_detector("yolo11n").bbox_head, sample_features()
    expected = head.loss(features, create_batch(BBOXES, [0, 1]))
    converters = [torch.Tensor.numpy, lambda x: HorizontalBoxes(x).convert_to("rbox"), HorizontalBoxes]
    for convert in converters:
        batch = create_batch(BBOXES, [0, 1])
        batch[0].gt_instances.bboxes = convert(batch[0].gt_instances.bboxes)
        torch.testing.assert_close(head.loss(features, batch), expected)
    collated = yolov5_collate([dict(inputs=torch.zeros(1), data_samples=sample) for sample in batch])
    torch.testing.assert_close(head.loss(features, collated["data_samples"]), expected)


@pytest.mark.parametrize(
    ("overrides", "batch_options", "message"),
    [
        (dict(train_cfg=dict(class_wieght=1)), {}, "train_cfg` has no key 'class_wieght'"),
        (dict(test_cfg=dict(min_bbox_size=1)), {}, "test_cfg` has no key 'min_bbox_size'"),
        (dict(test_cfg=dict(nms=dict(type="soft_nms"))), {}, "must be 'nms'"),
        (dict(train_cfg=dict(assigner=dict(type="mmyolo.BatchTaskAlignedAssigner"))), {}, "assigner.type"),
        (dict(train_cfg=dict(unlabeled_classes=[2])), {}, "unlabeled_classes"),
        (dict(bbox_head=dict(loss_bbox=dict(reduction="mean"))), {}, "must be 'sum'"),
        ({}, dict(labels=[0, 2]), "labels from 0 to 2"),
        ({}, dict(oriented=True), r"shape \(N, 4\), got \(2, 5\)"),
    ],
)
def test_invalid_settings_are_refused(overrides, batch_options, message, build_detector, create_batch):
    with pytest.raises(ValueError, match=message):
        head = build_detector("yolo11n", initialize=False, **overrides).bbox_head
        head.loss(sample_features(64), create_batch(BBOXES, **batch_options))


@pytest.mark.parametrize("name", ["yolo11n", "yolov8n-obb"])
@torch.no_grad()
def test_predict_equals_the_inference_postprocessor(name, build_detector, create_batch):
    head, features = build_detector(name).bbox_head, sample_features(128, 1)
    outputs = head(features)
    bboxes, scores = head.decode(outputs, 0, torch.arange(336)), outputs.class_logits[0].sigmoid()
    _, labels, expected, _ = select_detections(
        bboxes.numpy(), scores.numpy(), np.arange(2), 0.001, all_classes=True
    )
    actual = head.predict(features, create_batch([])[:1])[0]
    assert 0 < len(expected) < (scores > 0.001).sum()
    assert actual.labels.tolist() == labels.tolist() and actual.scores.tolist() == pytest.approx(expected)


def test_multi_label_false_keeps_one_class_for_each_anchor(build_detector, create_batch):
    head, features = build_detector("yolo11n").bbox_head.eval(), sample_features(64, 1)
    counts = []
    for multi_label in (True, False):
        head.test_cfg = dict(score_thr=0, nms=dict(iou_threshold=1.0), multi_label=multi_label)
        counts.append(len(head.predict(features, create_batch([])[:1])[0]))
    assert counts == [2 * 84, 84]


@pytest.mark.parametrize(("name", "num_classes"), [("yolo11n", 5), ("yolo11n", 80), ("sn-yolo", 3)])
def test_uninitialized_model_follows_class_count_of_checkpoint(name, num_classes, build_detector):
    source, model = build_detector(name, num_classes).eval(), build_detector(name, initialize=False).eval()
    parameter_ids = list(map(id, model.parameters()))
    load_state_dict(model, source.state_dict(), strict=True)
    images = torch.rand(1, 3, 64, 64)
    assert model(images).class_logits.equal(source(images).class_logits)
    assert model.bbox_head.num_classes == num_classes and list(map(id, model.parameters())) == parameter_ids


def test_initialized_model_keeps_class_count_until_it_is_set(build_detector, create_batch):
    model, source = build_detector("yolo11n"), build_detector("yolo11n", 5)
    load_state_dict(model, source.state_dict())
    assert model.bbox_head.num_classes == 2
    model.bbox_head.set_num_classes(5)
    for actual, expected in zip(*(x.bbox_head.head_module.cls_preds for x in (model, source)), strict=True):
        torch.testing.assert_close(actual[-1].bias, expected[-1].bias)
    assert model.bbox_head.loss(sample_features(), create_batch(BBOXES, [0, 4]))["loss_bbox"] > 0


def test_negative_weight_scales_only_images_without_boxes(build_detector, create_batch):
    batch, gradients = [create_batch(BBOXES, [0, 1])[0], create_batch([])[0]], []
    head = build_detector("yolo11n").bbox_head
    outputs = head(sample_features())
    for weight in (1, 6):
        head.train_cfg["negative_weight"] = weight
        loss = head.loss_by_outputs(outputs, batch)["loss_cls"]
        gradients.append(torch.autograd.grad(loss, outputs.class_logits)[0])
    assert (gradients[0][1] > 0).all()
    torch.testing.assert_close(
        gradients[1] / gradients[0], torch.tensor([1.0, 6]).view(2, 1, 1).expand_as(gradients[0])
    )
