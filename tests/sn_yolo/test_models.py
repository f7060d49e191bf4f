import math

import onnxruntime
import pytest
import torch
from mmdet.structures import DetDataSample
from mmengine import Config, ConfigDict, DefaultScope
from mmengine.structures import InstanceData
from mmrotate.structures.bbox import RotatedBoxes
from torch import nn

from sn_yolo.polygon_iou import polygon_iou
from sn_yolo.registry import MMROTATE_MODELS, MODELS
from tomatodet.models.deploy_form import convert_to_deploy
from tomatodet.models.kernels.modules import replace_convolutions
from tomatodet.stack.configs import config_dir

GT_BBOXES = torch.tensor([[34.0, 30, 36, 18, 0.5]])


def build_model(name, **overrides):
    config = Config.fromfile(config_dir() / "sn_yolo" / f"{name}_n_1xb8-300e_tomato.py")
    config.merge_from_dict({f"model.{key}": value for key, value in overrides.items()})
    torch.manual_seed(0)
    with DefaultScope.overwrite_default_scope("mmyolo"):
        return MODELS.build(config.model)


def create_sample(boxes=GT_BBOXES):
    meta = dict(img_shape=(64, 64), pad_shape=(64, 64), ori_shape=(128, 128), scale_factor=(0.5, 0.5))
    ignored_instances = InstanceData(bboxes=RotatedBoxes(GT_BBOXES[:0]), labels=torch.zeros(0).long())
    labels = InstanceData(bboxes=RotatedBoxes(boxes), labels=torch.zeros(len(boxes)).long())
    return DetDataSample(metainfo=meta, gt_instances=labels, ignored_instances=ignored_instances)


def count_parameters(model):
    """Published counts include the 16 bin positions, which are a constant here."""
    return sum(parameter.numel() for parameter in model.parameters()) + 16


def test_parameter_counts():
    baseline, model = build_model("yolov8n-obb"), build_model("sn-yolo")
    assert (count_parameters(baseline), count_parameters(convert_to_deploy(baseline))) == (
        3_082_710,
        3_077_414,
    )
    norm_channels = sum(item.num_features for item in model.modules() if isinstance(item, nn.BatchNorm2d))
    assert (count_parameters(model), count_parameters(model) - norm_channels) == (3_608_580, 3_600_260)
    assert not any(isinstance(item, nn.BatchNorm2d) for item in convert_to_deploy(model).modules())


@pytest.mark.parametrize("name", ["sn-yolo", "yolov8n-obb", "yolov8n-obb-cpsca-neck", "yolo11n-obb"])
def test_initialization(name):
    model = build_model(name)
    model.init_weights()
    for path, layer in model.named_modules():
        if isinstance(layer, nn.Conv2d):
            max_weight = layer.weight.abs().max() * layer.weight[0].numel() ** 0.5
            assert max_weight <= 1.00001 and (max_weight > 0.9 or layer.weight.numel() < 200), path
        if isinstance(layer, nn.BatchNorm2d):
            assert (layer.eps, layer.momentum) == (0.001, 0.03) and (layer.weight == 1).all(), path
    head = model.bbox_head.head_module
    for cls_branch, reg_branch, stride in zip(head.cls_preds, head.reg_preds, (8, 16, 32), strict=True):
        assert cls_branch[-1].bias.item() == pytest.approx(math.log(5 / (640 / stride) ** 2))
        assert (reg_branch[-1].bias == 1).all()


def test_both_priors_read_red_from_a_bgr_image():
    model, planes = build_model("sn-yolo").eval(), []
    for module in (model.backbone, model.neck):
        module.attention.spatial_gate.register_forward_pre_hook(lambda _, inputs: planes.append(inputs[1]))
    image = torch.zeros(3, 64, 96, dtype=torch.uint8)
    image[2, :32], image[0, 32:] = 255, 255  # red above blue
    maps = model.extract_feat(model.data_preprocessor(dict(inputs=[image]))["inputs"])
    assert [tuple(item.shape[1:]) for item in maps] == [(64, 8, 12), (128, 4, 6), (256, 2, 3)]
    assert [plane[0, 0, :, 0].tolist() for plane in planes] == [[1, 0], [1, 1, 0, 0]]


def test_neck_without_attention_equals_yolov8():
    neck, baseline = build_model("sn-yolo").neck, build_model("yolov8n-obb").neck
    neck.attention = nn.Identity()
    neck.load_state_dict(baseline.state_dict())
    maps = [torch.randn(1, 64 * scale, 8 // scale, 12 // scale) for scale in (1, 2, 4)]
    torch.testing.assert_close(neck(maps), baseline(maps))


def test_batch_without_boxes_gives_every_parameter_a_gradient():
    model = build_model("sn-yolo")
    loss = sum(model.loss(torch.rand(2, 3, 64, 64), [create_sample(GT_BBOXES[:0])] * 2).values())
    loss.backward()
    assert loss.isfinite() and all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize(
    "options",
    [{}, dict(rotated_targets=True, assigner_overlap="polygon_iou", loss_bbox=dict(polygon_share=0.5))],
)
def test_head_learns_a_rotated_box(options):
    head = build_model("yolov8n-obb", bbox_head=options, train_cfg=dict(initial_distance=2)).bbox_head
    head.init_weights()
    maps = [torch.randn(1, 64 * scale, 8 // scale, 8 // scale) for scale in (1, 2, 4)]
    optimizer = torch.optim.Adam(head.parameters(), 0.003)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 80)
    for _ in range(80):
        optimizer.zero_grad()
        sum(head.loss(maps, [create_sample()]).values()).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        best = head.predict(maps, [create_sample()], rescale=True)[0].bboxes.tensor[:1]
    assert polygon_iou(best, GT_BBOXES * torch.tensor([2, 2, 2, 2, 1])) > 0.85


def test_modules_train_in_mmrotate_retinanet():
    retinanet = dict(
        type="mmdet.RetinaNet",
        backbone=dict(type="SNBackbone", body=dict(type="StarNet"), attention=dict(type="CPSCA")),
        neck=dict(type="mmdet.FPN", in_channels=[64, 128, 256], out_channels=16, num_outs=3),
        bbox_head=dict(
            type="mmdet.RetinaHead",
            num_classes=1,
            in_channels=16,
            feat_channels=16,
            anchor_generator=dict(
                type="FakeRotatedAnchorGenerator", scales=[4], ratios=[1], strides=[8, 16, 32]
            ),
            bbox_coder=dict(type="DeltaXYWHTRBBoxCoder", angle_version="le90"),
            reg_decoded_bbox=True,
            loss_cls=dict(type="mmdet.FocalLoss"),
            loss_bbox=dict(type="ProbIoULoss", reduction="mean"),
        ),
        train_cfg=dict(
            assigner=dict(
                type="mmdet.MaxIoUAssigner",
                pos_iou_thr=0.5,
                neg_iou_thr=0.4,
                iou_calculator=dict(type="RBboxOverlaps2D"),
            ),
            sampler=dict(type="mmdet.PseudoSampler"),
            allowed_border=-1,
            pos_weight=-1,
        ),
    )
    with DefaultScope.overwrite_default_scope("mmrotate"):
        model = MMROTATE_MODELS.build(ConfigDict(retinanet))
    torch.manual_seed(0)
    model.init_weights()
    sum(model.loss(torch.rand(2, 3, 64, 64), [create_sample(), create_sample()])["loss_bbox"]).backward()
    gradient = model.backbone.attention.spatial_gate.colour.weight.grad
    assert gradient.isfinite() and gradient != 0


def test_act_cfg_and_kernel_size_reach_every_layer():
    relu = dict(act_cfg=dict(type="ReLU"))
    body = dict(relu, stem_act_cfg=dict(type="ReLU"), kernel_size=3)
    model = build_model(
        "sn-yolo", backbone=dict(relu, body=body), neck=relu, bbox_head=dict(head_module=relu)
    )
    assert {type(layer.activate) for layer in model.modules() if hasattr(layer, "activate")} == {nn.ReLU}
    assert model.backbone.body.stages[0][1].depthwise.conv.kernel_size == (3, 3)


def test_every_module_is_in_both_registries():
    names = [
        {name for name, module in item.module_dict.items() if module.__module__.startswith("sn_yolo")}
        for item in (MODELS, MMROTATE_MODELS)
    ]
    assert names[0] == names[1] >= {"StarNet", "CPSCA", "SNNeck", "OrientedHead", "ProbIoULoss"}


def test_cpu_kernels_give_the_gradients_of_torch():
    images, gradients = torch.rand(2, 3, 96, 128, generator=torch.Generator().manual_seed(0)), []
    for model in (build_model("sn-yolo"), replace_convolutions(build_model("sn-yolo"))):
        torch.manual_seed(1)
        sum(model.loss(images, [create_sample(), create_sample()]).values()).backward()
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
    assert (gradients[0] - gradients[1]).norm() < 2e-3 * gradients[0].norm()


@pytest.mark.filterwarnings("ignore")
def test_exported_features_follow_the_input_size(tmp_path):
    model, image = build_model("sn-yolo"), torch.rand(1, 3, 96, 160)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1  # untrained statistics would shrink the maps to nothing
    model.extract_feat(image)
    deployed = convert_to_deploy(model.eval())
    torch.onnx.export(
        nn.Sequential(deployed.backbone, deployed.neck),
        (torch.rand(1, 3, 64, 64),),
        tmp_path / "features.onnx",
        input_names=["image"],
        dynamic_axes={"image": {2: "height", 3: "width"}},
        dynamo=False,
    )
    actual = onnxruntime.InferenceSession(tmp_path / "features.onnx").run(None, {"image": image.numpy()})
    torch.testing.assert_close(
        list(map(torch.from_numpy, actual)), model.extract_feat(image), atol=5e-3, rtol=0
    )
