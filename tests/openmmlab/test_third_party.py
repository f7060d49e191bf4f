"""mmdet's, mmyolo's and mmrotate's configs in our tools."""

import csv
import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine import Config
from mmengine.model import BaseModule
from mmengine.registry import DATASETS, MODELS, DefaultScope

from tomatodet import Detector, TomatodetError, load_dataset, train
from tomatodet.checkpoint.io import read_checkpoint
from tomatodet.training.third_party import adapt_config, is_third_party

ROOT = Path(__file__).resolve().parents[2]
RIVALS = {
    "faster-rcnn": ("mmdet", "faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py"),
    "rtmdet": ("mmdet", "rtmdet/rtmdet_tiny_8xb32-300e_coco.py"),
    "yolov6": ("mmyolo", "yolov6/yolov6_n_syncbn_fast_8xb32-300e_coco.py"),
    "yolov7": ("mmyolo", "yolov7/yolov7_tiny_syncbn_fast_8x16b-300e_coco.py"),
    "rotated-rtmdet": ("mmrotate", "rotated_rtmdet/rotated_rtmdet_tiny-3x-dota.py"),
}
# These have a dataset wrapper, a concatenation, a repeated dataset, masks, and mmyolo's rotated pipeline.
OTHER_LAYOUTS = {
    "yolox": ("mmdet", "yolox/yolox_tiny_8xb8-300e_coco.py"),
    "voc": ("mmdet", "pascal_voc/retinanet_r50_fpn_1x_voc0712.py"),
    "ssd": ("mmdet", "ssd/ssd300_coco.py"),
    "mask-rcnn": ("mmdet", "mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py"),
    "rtmdet-r": ("mmyolo", "rtmdet/rotated/rtmdet-r_tiny_fast_1xb8-36e_dota.py"),
}
SCENE_CLASSES = ("cluster", "green", "turning", "ripe", "fully_ripe")
NO_WORKERS = {f"{name}_dataloader.num_workers": 0 for name in ("train", "val", "test")}

SMALL_FASTER_RCNN = (
    "train_dataloader.dataset.pipeline.2.scale=(320,256)",
    "val_dataloader.dataset.pipeline.1.scale=(320,256)",
    "test_dataloader.dataset.pipeline.1.scale=(320,256)",
    "model.test_cfg.rpn.max_per_img=100",
)


@pytest.fixture
def data_root(data_directory):
    return str(data_directory / "tomato_coco")


@pytest.fixture
def get_config_path(find_stock_file):
    def get_path(name):
        package, path = (RIVALS | OTHER_LAYOUTS)[name]
        return find_stock_file(package, f"configs/{path}")

    return get_path


@pytest.fixture
def adapt(get_config_path, data_root):
    """A function that returns a named config, with dotted keys merged and then adapted, as `train` does."""

    def read_and_adapt(name, training=True, **cfg_options):
        cfg = Config.fromfile(get_config_path(name))
        original_max_epochs = cfg.train_cfg.max_epochs
        cfg.merge_from_dict(cfg_options)
        adapt_config(cfg, [data_root], original_max_epochs, cfg_options=cfg_options, training=training)
        return cfg

    return read_and_adapt


def build(registry, cfg, entry):
    with DefaultScope.overwrite_default_scope(cfg.default_scope):
        return registry.build(entry)


def test_only_our_runtime_is_not_third_party(get_config_path):
    assert is_third_party(Config.fromfile(get_config_path("rtmdet")))
    assert not is_third_party(Config.fromfile(ROOT / "configs/afbf_yolo/afbf-yolo_n_recommended_tomato.py"))


@pytest.mark.parametrize("name", [*RIVALS, *OTHER_LAYOUTS])
def test_stock_pipelines_receive_our_annotations(name, adapt, data_root):
    cfg = adapt(name, load_from="none")
    item = build(DATASETS, cfg, cfg.train_dataloader.dataset)[0]
    assert item["inputs"].shape[0] == 3

    sample = load_dataset(data_root).splits["val"][0]
    data_sample = build(DATASETS, cfg, cfg.val_dataloader.dataset)[0]["data_samples"]
    assert Path(data_sample.img_path) == sample.path
    boxes = data_sample.gt_instances.bboxes
    if boxes.shape[1] == 5:
        fruit = sample.labels != SCENE_CLASSES.index("cluster")
        np.testing.assert_allclose(boxes.centers, sample.get_rboxes()[fruit, :2], atol=0.01)
    else:
        np.testing.assert_allclose(boxes.tensor, sample.boxes, atol=0.01)
        assert data_sample.gt_instances.labels.tolist() == sample.labels.tolist()


def test_epochs_scale_schedulers_and_hooks(adapt):
    cfg = adapt("rtmdet", load_from="none", **{"train_cfg.max_epochs": 30})
    cosine = cfg.param_scheduler[1]
    assert (cosine.begin, cosine.end, cosine.T_max) == (15, 30, 15)
    assert cfg.custom_hooks[1].switch_epoch == 28
    assert (cfg.train_cfg.val_interval, cfg.train_cfg.dynamic_intervals) == (1, [(28, 1)])
    assert adapt("faster-rcnn", load_from="none", **{"train_cfg.max_epochs": 24}).param_scheduler[
        1
    ].milestones == [16, 22]
    assert adapt("yolov7", **{"train_cfg.max_epochs": 30}).default_hooks.param_scheduler.max_epochs == 30


def test_warmup_is_at_most_a_tenth_of_the_run(adapt):
    # Four images in batches of two, for 100 epochs, are 200 iterations.
    options = {"train_cfg.max_epochs": 100, "train_dataloader.batch_size": 2}
    assert adapt("rtmdet", load_from="none", **options).param_scheduler[0].end == 20
    assert adapt("yolov6", **options).default_hooks.param_scheduler.warmup_mim_iter == 20
    options["train_cfg.max_epochs"] = 10_000
    assert adapt("rtmdet", load_from="none", **options).param_scheduler[0].end == 1000


def test_user_options_override_the_rewrite(adapt):
    options = {"train_cfg.max_epochs": 30, "train_cfg.val_interval": 7, "train_dataloader.dataset.indices": 2}
    cfg = adapt("yolov6", **options)
    assert cfg.train_cfg.val_interval == 7
    assert len(build(DATASETS, cfg, cfg.train_dataloader.dataset)) == 2


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("faster-rcnn", {}, r"model\.backbone\.init_cfg\.checkpoint.* https://\S+/resnet50-\w+\.pth"),
        ("rtmdet", {}, r"model\.backbone\.init_cfg\.checkpoint.* https://\S+/cspnext-tiny"),
        (
            "rtmdet",
            {"model.backbone.init_cfg.checkpoint": "missing.pth"},
            r"missing\.pth, which is not a file",
        ),
    ],
)
def test_unavailable_pretrained_weights_are_refused(name, options, expected, adapt):
    with pytest.raises(TomatodetError, match=expected):
        adapt(name, **options)
    assert adapt(name, training=False).model.backbone.init_cfg is None


def test_training_from_scratch_unfreezes_the_backbone(adapt):
    cfg = adapt("faster-rcnn", load_from="none", **{"model.backbone.depth": 18})
    backbone = build(MODELS, cfg, cfg.model.backbone)
    backbone.train()
    assert all(parameter.requires_grad for parameter in backbone.parameters())
    assert all(module.training for module in backbone.modules())
    assert adapt("faster-rcnn", load_from="weights.pth").model.backbone.frozen_stages == 1


class CreatesDirectory:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_local_pretrained_weights_load_and_are_not_executed(adapt, tmp_path):
    key, path = "stem.0.conv.weight", tmp_path / "pretrained.pth"
    expected = torch.full((12, 3, 3, 3), 0.25)
    torch.save(
        {"state_dict": {f"backbone.{key}": expected}, "extra": CreatesDirectory(tmp_path / "executed")}, path
    )
    cfg = adapt("rtmdet", **{"model.backbone.init_cfg.checkpoint": str(path)})
    backbone = build(MODELS, cfg, cfg.model.backbone)
    with pytest.raises(TomatodetError):
        backbone.init_weights()
    assert not (tmp_path / "executed").exists()

    torch.save({"state_dict": {f"backbone.{key}": expected}}, path)
    backbone.init_weights()
    assert torch.equal(backbone.state_dict()[key], expected)


@pytest.mark.parametrize(
    ("mode", "expected"), [("linear", 1 - 1 / 3), ("square", 1 - 1 / 9), ("log", np.log(3))]
)
def test_rotated_iou_loss_runs_on_a_cpu(mode, expected, adapt, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    cfg = adapt("rotated-rtmdet", load_from="none", **{"model.bbox_head.loss_bbox.mode": mode})
    loss = build(MODELS, cfg, cfg.model.bbox_head.loss_bbox)
    # Two 4x2 boxes that cross at a right angle have an IoU of 1/3. The config's loss_weight is 2.
    first, second = torch.tensor([[[5, 5, 4, 2, 0.3]] * 3, [[5, 5, 4, 2, 0.3 + np.pi / 2]] * 3])
    assert loss(first, second).item() == pytest.approx(2 * expected, abs=1e-4)
    first[0, 2], first[1, 2:4] = -4, 0  # as the untrained head predicts
    assert torch.autograd.grad(loss(first.requires_grad_(), second), first)[0].isfinite().all()


def test_missing_albumentations_says_what_to_install(find_stock_file, data_root):
    from mmdet.datasets.transforms import transforms

    if transforms.albumentations is not None:
        pytest.skip("albumentations is installed")
    cfg = Config.fromfile(find_stock_file("mmyolo", "configs/yolov8/yolov8_n_syncbn_fast_8xb16-500e_coco.py"))
    with pytest.raises(TomatodetError, match=r"pip install .*albu"):
        adapt_config(cfg, [data_root])


def assert_run_is_complete(work_dir, classes, epochs):
    assert read_checkpoint(work_dir / "best.pth").card.classes == classes
    with (work_dir / "history.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == epochs
    losses = [float(value) for row in rows for key, value in row.items() if "loss" in key]
    assert losses and np.isfinite(losses).all()
    assert 0 <= json.loads((work_dir / "metrics.json").read_text())["map50"] <= 1
    assert (work_dir / "report.html").is_file()


def test_package_base_trains_resumes_and_predicts(data_root, tmp_path):
    config = tmp_path / "rival.py"
    config.write_text(
        f'_base_ = "{"::".join(RIVALS["yolov6"])}"\n'
        "_base_.train_dataloader.dataset.pipeline[2].img_scale = (96, 96)\n"
        "_base_.train_dataloader.dataset.pipeline[3].border = (-48, -48)\n"
        "for pipeline in (_base_.val_dataloader.dataset.pipeline, _base_.custom_hooks[1].switch_pipeline):\n"
        "    for step in pipeline:\n"
        "        step.update(dict(scale=(96, 96)) if 'scale' in step else {})\n"
    )
    work_dir = train(config, data_root, epochs=1, batch=2, work_dir=tmp_path / "run", cfg_options=NO_WORKERS)
    train(config, epochs=2, work_dir=work_dir, resume=True)
    assert_run_is_complete(work_dir, SCENE_CLASSES, epochs=2)
    BaseModule().init_weights()  # it would fail on a log file that the run had closed
    assert (
        Detector(work_dir / "best.pth", config=config)(np.zeros((64, 64, 3), np.uint8)).classes
        == SCENE_CLASSES
    )


def train_and_test(installation, config, project, classes, cfg_options=()):
    options = [
        "--data",
        "data/tomato_coco",
        "--cfg-options",
        *(f"{key}=0" for key in NO_WORKERS),
        *cfg_options,
    ]
    short_run = ["train_cfg.max_epochs=1", "train_dataloader.batch_size=2", "load_from=none"]
    tools = installation.resource_directory / "tools"
    installation.run(tools / "train.py", config, "--work-dir", "run", *options, *short_run, cwd=project)
    assert_run_is_complete(project / "run", classes, epochs=1)
    installation.run(tools / "test.py", config, "run/best.pth", "--work-dir", "scores", *options, cwd=project)
    expected, actual = (
        json.loads((project / name / "metrics.json").read_text()) for name in ("run", "scores")
    )
    assert actual["map50"] == pytest.approx(expected["map50"], abs=1e-6)
    assert actual["per_class"].keys() == expected["per_class"].keys() <= set(classes)


@pytest.mark.slow
@pytest.mark.parametrize("name", RIVALS)
def test_rivals_train_and_test_in_our_tools(name, checkout, get_config_path, project):
    classes = ("tomato",) if name.startswith("rotated") else SCENE_CLASSES
    cfg_options = SMALL_FASTER_RCNN if name == "faster-rcnn" else ()
    train_and_test(checkout, get_config_path(name), project, classes, cfg_options)


@pytest.mark.slow
@pytest.mark.parametrize(("page", "classes"), [("afbf-yolo", SCENE_CLASSES), ("sn-yolo", ("tomato",))])
def test_documented_configs_train_and_test(page, classes, wheel, project):
    text = (ROOT / "docs" / f"{page}.md").read_text().partition("## In another config")[2]
    (project / "config.py").write_text(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1])
    train_and_test(wheel, "config.py", project, classes)
