import numpy as np
import pytest
import torch
from mmengine import Config
from mmengine.logging import MessageHub

from tomatodet import Detector, export
from tomatodet.checkpoint.io import load_model, read_checkpoint
from tomatodet.checkpoint.mmengine_import import derive_card, parse_config_text
from tomatodet.checkpoint.model_builder import build_model, to_builtin
from tomatodet.stack.config_files import find_config, read_config
from tomatodet.structures.iou import box_iou
from tomatodet.utils.errors import TomatodetError

CLASSES = ("green", "fully_ripe")


def save_as_mmengine_does(path, model, cfg, **options):
    message_hub = MessageHub(f"test-{path}")
    message_hub.update_scalar("train/loss", 0.5)
    message_hub.update_info("best_score", np.float64(0.75))
    content = {
        "meta": {
            "epoch": 1,
            "cfg": cfg.pretty_text,
            "dataset_meta": {"classes": CLASSES, "palette": np.eye(2)},
        },
        "state_dict": model.state_dict(),
        "message_hub": message_hub.state_dict(),
        "param_schedulers": [Config({"last_step": 3})._cfg_dict],
    }
    torch.save(content, path, **options)
    return path


@pytest.fixture(scope="module")
def cfg():
    return Config({"model": read_config("yolo11n").model, "imgsz": 160})


@pytest.fixture(scope="module")
def model(cfg):
    return build_model(to_builtin(cfg.model), len(CLASSES))


@pytest.mark.parametrize("use_zip", [True, False])
def test_mmengine_checkpoint_opens_without_its_config(model, cfg, tmp_path, use_zip):
    path = save_as_mmengine_does(tmp_path / "epoch_1.pth", model, cfg, _use_new_zipfile_serialization=use_zip)
    loaded, card = load_model(path)
    assert (card.name, card.classes, card.imgsz, card.oriented) == ("epoch_1", CLASSES, 160, False)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    training = read_checkpoint(path).training
    assert training["message_hub"]["runtime_info"] == {"best_score": 0.75}
    assert training["meta"]["dataset_meta"]["palette"] == [[1, 0], [0, 1]]
    assert training["param_schedulers"] == [{"last_step": 3}]


def test_bare_state_dict_needs_a_config_with_class_names(model, tmp_path):
    torch.save(
        {f"module.{key}": tensor for key, tensor in model.state_dict().items()}, path := tmp_path / "a.pth"
    )
    assert read_checkpoint(path).state_dict.keys() == model.state_dict().keys()
    with pytest.raises(TomatodetError, match="pass its `config`"):
        load_model(path)
    with pytest.raises(TomatodetError, match="no class names"):
        load_model(path, "yolo11n")
    dataset = f"dict(dataset=dict(metainfo=dict(classes={CLASSES})))"
    (config := tmp_path / "config.py").write_text(
        f"_base_ = {str(find_config('yolo11n'))!r}\ntest_dataloader = {dataset}"
    )
    assert load_model(path, config)[1].classes == CLASSES


def test_config_text_is_parsed_without_being_executed(tmp_path):
    marker_path = tmp_path / "marker"
    call = f"open({str(marker_path)!r}, 'w')"
    text = f"a = dict(b=[(1, -2.5)], c=dict({{'d.e': None}}))\n{call}\nf = {call}"
    assert parse_config_text(text) == {"a": {"b": [(1, -2.5)], "c": {"d.e": None}}}
    assert not marker_path.exists()
    assert parse_config_text("a = (") == {}


@pytest.mark.parametrize(("scale", "expected"), [((1333, 800), 1056), ((1024, 1024), 1024), (416, 416)])
def test_input_size_follows_the_test_pipeline(scale, expected):
    config = {
        "test_dataloader": {"dataset": {"pipeline": [{"type": "Load"}, {"type": "Resize", "scale": scale}]}}
    }
    assert derive_card("a", {}, config).imgsz == expected


@pytest.mark.parametrize(
    ("base", "overrides"),
    [
        ("mmdet::rtmdet/rtmdet_tiny_8xb32-300e_coco.py", {}),
        ("mmrotate::rotated_rtmdet/rotated_rtmdet_tiny-3x-dota.py", {}),
        pytest.param(
            "mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py",
            {"model.test_cfg.rpn.max_per_img": 20},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_third_party_detector_predicts_as_mmdet_does(base, overrides, tmp_path):
    from mmdet.apis import inference_detector
    from mmdet.datasets.transforms import PackDetInputs

    (config := tmp_path / "config.py").write_text(f"_base_ = {base!r}\n")
    cfg = Config.fromfile(config)
    test_cfg_key = "model.test_cfg.rcnn" if overrides else "model.test_cfg"
    cfg.merge_from_dict({**overrides, f"{test_cfg_key}.score_thr": 0.001, f"{test_cfg_key}.max_per_img": 10})
    cfg.dump(config)
    torch.manual_seed(0)
    model = build_model(to_builtin(cfg.model), len(CLASSES), cfg.default_scope)
    with torch.no_grad():  # calibrate the batch norms, so that the outputs depend on the image
        for norm in (module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)):
            norm.momentum = 1
        model.extract_feat(torch.randn(2, 3, 128, 160))
        for conv in getattr(getattr(model, "bbox_head", None), "rtm_reg", ()):
            conv.bias.fill_(1)
    path = save_as_mmengine_does(tmp_path / "a.pth", model, cfg)
    with pytest.raises(TomatodetError, match="pass its `config`"):
        load_model(path)
    with pytest.raises(TomatodetError, match="cannot be exported"):
        export(path, tmp_path / "a.onnx", config=config)

    image = np.random.default_rng(0).integers(0, 256, (128, 160, 3), np.uint8)
    detector = Detector(path, 0.001, 160, config=config, all_classes=True)
    detections = detector(image)
    assert detector.backend.name == "torch" and detections.oriented == ("rotated" in base) and len(detections)

    def create_inputs(results):
        return PackDetInputs()(
            {**results, "img_shape": (128, 160), "ori_shape": (128, 160), "scale_factor": (1, 1)}
        )

    model.cfg = cfg
    expected = inference_detector(model.eval(), image, create_inputs).pred_instances
    boxes, scores = detector.backend(image, 0)
    np.testing.assert_allclose(boxes, getattr(expected.bboxes, "tensor", expected.bboxes), atol=1e-3)
    np.testing.assert_allclose(scores[np.arange(len(boxes)), expected.labels], expected.scores, atol=1e-5)
    assert detections.oriented or box_iou(detections.boxes, boxes.clip(0, (160, 128) * 2)).max(1).min() > 0.99
