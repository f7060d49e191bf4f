import copy
import math

import pytest
import torch
from torch.distributions import Bernoulli, Categorical, kl_divergence

from tomatodet.models.distillation import distillation_loss
from tomatodet.models.head import AnchorOutputs


def sample_outputs(seed, oriented):
    torch.manual_seed(seed)
    angle_logits = torch.randn(2, 30, 1) if oriented else None
    return AnchorOutputs(torch.randn(2, 30, 3) * 3 - 4, torch.randn(2, 30, 64), angle_logits, None, None)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("oriented", [False, True])
def test_loss_above_its_minimum_is_the_divergence_from_the_teacher(oriented, padded, use_gpu_indexing):
    if padded:
        use_gpu_indexing()
    student, teacher = sample_outputs(0, oriented), sample_outputs(1, oriented)
    max_scores = teacher.class_logits.sigmoid().amax(-1)
    weights = max_scores * (max_scores > 0.05)
    class_terms = kl_divergence(*(Bernoulli(logits=x.class_logits) for x in (teacher, student)))
    box_terms = kl_divergence(
        *(Categorical(logits=x.bbox_dist_logits.view(2, 30, 4, 16)) for x in (teacher, student))
    ).mean(-1)
    if oriented:
        angles = [(x.angle_logits[..., 0].sigmoid() - 0.25) * math.pi for x in (teacher, student)]
        box_terms += (angles[0] - angles[1]) ** 2
    expected = (0.5 * class_terms.sum() + 3 * (box_terms * weights).sum()) / weights.sum()
    excess = distillation_loss(student, teacher) - distillation_loss(teacher, teacher)
    assert excess.item() == pytest.approx(expected.item(), rel=1e-4)


def test_student_learns_an_unlabeled_class_and_its_boxes_from_the_teacher(build_detector, create_batch):
    small = dict(
        backbone=dict(widen_factor=0.0625),
        neck=dict(in_channels=[16, 32, 64], out_channels=[16, 32, 64]),
        bbox_head=dict(head_module=dict(in_channels=[16, 32, 64])),
    )
    teacher = build_detector("yolov8n-obb", 1, **small)
    student = build_detector("yolov8n-obb", 2, train_cfg=dict(unlabeled_classes=[1]), **small)
    branches = teacher.bbox_head.head_module
    with torch.no_grad():  # the teacher detects boxes of 6 cells at 0.8 rad everywhere, with a score of 0.73
        for level in range(3):
            branches.cls_preds[level][-1].bias.fill_(1)
            branches.angle_preds[level][-1].bias.fill_(0.02)
            branches.reg_preds[level][-1].bias.view(4, 16)[:, 3] = 9
    student.set_teacher(teacher, {1: 0})
    images, optimizer = torch.rand(2, 3, 64, 64), torch.optim.Adam(student.parameters(), 0.05)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 40)
    for _ in range(40):
        optimizer.zero_grad()
        sum(student.loss(images, create_batch([], oriented=True)).values()).backward()
        optimizer.step()
        schedule.step()
    actual, expected = student(images), teacher.eval()(images)
    scores = actual.class_logits.sigmoid()
    assert scores[..., 0].max() < 0.01 and (scores[..., 1] - 0.73).abs().median() < 0.1
    bboxes = [student.bbox_head.decode(x, 0, torch.arange(84)) for x in (actual, expected)]
    assert student.bbox_head.box_coder.compute_overlaps(*bboxes).median() > 0.9


def test_teacher_is_no_part_of_the_student(build_detector):
    student = build_detector("yolo11n", initialize=False)
    keys, parameter_count = list(student.state_dict()), len(list(student.parameters()))
    student.set_teacher(student)
    assert list(student.state_dict()) == keys and len(list(student.parameters())) == parameter_count
    assert not student.train().teacher.model.training
    assert copy.deepcopy(student).teacher is None and student.teacher is not None


@pytest.mark.parametrize(
    ("name", "options", "class_map", "message"),
    [
        ("yolov8n-obb", {}, None, "box type is rbox"),
        ("yolo11n", dict(num_classes=3), None, "has 3 classes"),
        ("yolo11n", {}, {0: 2}, "class_map"),
        ("yolo11n", dict(data_preprocessor=dict(bgr_to_rgb=False)), None, "channel order is BGR"),
    ],
)
def test_incompatible_teacher_is_refused(name, options, class_map, message, build_detector):
    with pytest.raises(ValueError, match=message):
        teacher = build_detector(name, initialize=False, **options)
        build_detector("yolo11n", initialize=False).set_teacher(teacher, class_map)
