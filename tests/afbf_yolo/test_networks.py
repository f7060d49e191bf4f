import io
import math
import re
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
from mmcv.cnn import ConvModule
from mmdet.structures import DetDataSample
from mmengine import Config
from mmengine.registry import DefaultScope
from mmengine.structures import InstanceData
from mmyolo.registry import MODELS
from torch import nn

import afbf_yolo

CONFIGS = Path(__file__).parents[2] / "configs" / "afbf_yolo"
DFL_WEIGHTS = 16  # a frozen convolution in the published counts, a constant here


def load_model_cfg(name, **overrides):
    config = Config.fromfile(CONFIGS / f"{name}_n_1xb16-200e_tomato.py")
    config.merge_from_dict({f"model.{key}": value for key, value in overrides.items()})
    return config.model


def build_model(model):
    torch.manual_seed(0)
    with DefaultScope.overwrite_default_scope("mmyolo"):
        return MODELS.build(model)


def count_parameters(model):
    """Return the parameter counts before and after batch norms are folded into their convolutions."""
    unfused = sum(p.numel() for p in model.parameters()) + DFL_WEIGHTS
    return unfused, unfused - sum(m.num_features for m in model.modules() if isinstance(m, nn.BatchNorm2d))


@pytest.mark.parametrize(
    ("name", "overrides", "expected"),
    [
        ("yolo11n", {}, (2_590_815, 2_583_127)),
        ("yolo11n-acmix", {}, (2_887_161, 2_879_473)),
        ("yolo11n-neck", {}, (2_442_283, 2_434_403)),
        ("yolo11n-neck", {"bbox_head.head_module.type": "mmyolo.YOLOv8HeadModule"}, (2_762_923, 2_755_683)),
        ("afbf-yolo", {}, (2_738_629, 2_730_749)),
        ("afbf-yolo-offset", {}, (2_738_629 + 2 * 52_176, 2_730_749 + 2 * 52_176)),
    ],
)
def test_parameter_counts(name, overrides, expected):
    assert count_parameters(build_model(load_model_cfg(name, **overrides))) == expected


@pytest.mark.parametrize(("name", "fused"), [("yolov5n", 2_503_919), ("yolov8n", 3_006_623)])
def test_baselines_have_the_published_counts(name, fused):
    assert count_parameters(build_model(load_model_cfg(name)))[1] == fused


@pytest.mark.parametrize(
    "overrides",
    ["", "-acmix", "-neck", "-loss", "-acmix-neck", "-acmix-loss", "-neck-loss", "-acmix-neck-loss"],
)
def test_ablation_configs_match_their_names(overrides):
    model = load_model_cfg("afbf-yolo" if overrides == "-acmix-neck-loss" else f"yolo11n{overrides}")
    assert model.neck.acmix == ("acmix" in overrides)
    assert ("FreqFusion" in model.neck.type) == ("neck" in overrides)
    assert ("InnerFocaler" in model.bbox_head.loss_bbox.type) == ("loss" in overrides)


@pytest.mark.parametrize("name", ["yolo11n", "afbf-yolo", "yolov8n"])
def test_initial_weights(name):
    model = build_model(load_model_cfg(name))
    model.init_weights()
    for conv_module in (m for m in model.modules() if isinstance(m, ConvModule)):
        assert (
            0.9 < conv_module.conv.weight.abs().max() * conv_module.conv.weight[0].numel() ** 0.5 <= 1 + 1e-6
        )
        assert (conv_module.norm.eps, conv_module.norm.momentum) == (0.001, 0.03)
    head = model.bbox_head.head_module
    for boxes, classes, cells in zip(head.reg_preds, head.cls_preds, (80, 40, 20), strict=True):
        assert boxes[-1].bias.tolist() == [1] * 64
        assert classes[-1].bias.tolist() == pytest.approx([math.log(1 / cells**2)] * 5)
    for fusion in getattr(model.neck, "freqfusion", []):
        assert fusion.low_pass.weight.std().item() == pytest.approx(0.001, rel=0.1)
        assert fusion.compress_fine.weight.max().item() == pytest.approx((6 / 128) ** 0.5, rel=0.02)
        assert not fusion.high_pass.bias.any()


@pytest.mark.parametrize("name", ["yolo11n-acmix", "afbf-yolo-offset"])
@pytest.mark.parametrize(("width", "channels"), [(0.125, (32, 64, 128)), (0.15, (40, 80, 160))])
def test_narrow_models_run_on_narrow_images(name, width, channels):
    module_names = ("backbone", "neck", "bbox_head.head_module")
    model = build_model(
        load_model_cfg(name, **{f"{module_name}.widen_factor": width for module_name in module_names})
    ).eval()
    maps = model.extract_feat(torch.rand(1, 3, 32, 160))
    assert [m.shape[1:] for m in maps] == [
        (c, 32 // s, 160 // s) for c, s in zip(channels, (8, 16, 32), strict=True)
    ]
    assert all(out.isfinite().all() for level in model.bbox_head.head_module(maps) for out in level)


def test_edge_model_has_only_relu_and_shares_tensors_with_the_full_model():
    edge = build_model(Config.fromfile(CONFIGS.parent / "_base_" / "models" / "afbf-yolo-edge.py").model)
    conv_modules = [m for m in edge.modules() if isinstance(m, ConvModule) and m.with_activation]
    assert {type(conv_module.activate) for conv_module in conv_modules} == {nn.ReLU}
    assert [m.shape[1] for m in edge.extract_feat(torch.rand(2, 3, 64, 64))] == [64, 128, 128]
    full = build_model(load_model_cfg("afbf-yolo")).state_dict()
    narrowed = {name for name, tensor in edge.state_dict().items() if full[name].shape != tensor.shape}
    assert all(re.search(r"stage4|(lateral|bottom_up|_preds)\.2", name) for name in narrowed)


def test_modules_get_gradients_under_mmyolo_head():
    config = load_model_cfg(
        "afbf-yolo", **{"backbone.plugins": [dict(cfg=dict(type="mmyolo.ACmix"), stages=[0, 0, 1, 0])]}
    )
    config.bbox_head.type = "mmyolo.YOLOv8Head"
    assigner = dict(
        type="BatchTaskAlignedAssigner", num_classes=5, use_ciou=True, topk=10, alpha=0.5, beta=6.0
    )
    config.train_cfg = dict(assigner=assigner)
    model = build_model(config)
    assert isinstance(model.backbone.stage3[-1], afbf_yolo.ACmix)
    boxes = torch.tensor([[4.0, 4, 120, 124], [-60, -50, 170, 180], [-180, -190, 300, 290]])
    sample = DetDataSample(gt_instances=InstanceData(bboxes=boxes, labels=torch.tensor([0, 2, 4])))
    losses = model(torch.rand(2, 3, 128, 128), [sample, sample], mode="loss")
    losses["loss_bbox"].backward()
    assert all(p.grad.any() for p in model.neck.parameters() if p.requires_grad)


class FeatureExtractor(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, image):
        return self.model.extract_feat(image)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "max_batch_size"), [("afbf-yolo", 1), ("afbf-yolo-offset", 2)])
def test_export_has_standard_operators_and_dynamic_size(name, max_batch_size):
    """A trace of one image, as `export` makes, has a fixed batch size. A trace of more has a dynamic one."""
    network = FeatureExtractor(build_model(load_model_cfg(name))).requires_grad_(False)
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1  # with the default statistics the features would vanish
        if isinstance(module, afbf_yolo.FreqFusion):
            module.low_pass.weight *= 50
            module.high_pass.weight *= 50
    network(torch.rand(2, 3, 128, 128))
    network.eval()
    images = [torch.rand(shape) for shape in [(1, 3, 32, 224), (max_batch_size, 3, 96, 64), (1, 3, 160, 192)]]
    expected = [network(image) for image in images]
    # This random network amplifies rounding errors, by a factor that depends on the image.
    perturbed = [network(image * (1 + 1e-7 * torch.randn_like(image))) for image in images]
    for block in network.model.neck.acmix:
        block.switch_to_deploy()
    file = io.BytesIO()
    axes = {"image": {0: "batch", 2: "height", 3: "width"}}
    example = torch.rand(max_batch_size, 3, 128, 160)
    torch.onnx.export(
        network, example, file, input_names=["image"], dynamic_axes=axes, opset_version=17, dynamo=False
    )
    assert {node.domain for node in onnx.load_from_string(file.getvalue()).graph.node} == {""}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(file.getvalue(), options)
    for image, maps, perturbed_maps in zip(images, expected, perturbed, strict=True):
        outputs = session.run(None, {"image": image.numpy()})
        for actual, level, perturbed_level in zip(outputs, maps, perturbed_maps, strict=True):
            tolerance = 1e-3 * level.norm() + 5 * (perturbed_level - level).norm()
            assert (torch.from_numpy(actual) - level).norm() < tolerance
