"""Our configs and checkpoints in OpenMMLab's own tools, each in a fresh process with no import first."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from tomatodet import Detector
from tomatodet.checkpoint.io import read_checkpoint, save_checkpoint
from tomatodet.checkpoint.zoo import resolve_checkpoint

slow = pytest.mark.slow

AFBF_CONFIG = "afbf-yolo_n_recommended_tomato.py"
SN_CONFIG = "sn-yolo_n_recommended_tomato.py"
COCO_CONFIG = "afbf-yolo_n_1xb16-200e_coco-format.py"
DOTA_CONFIG = "sn-yolo_n_1xb16-200e_dota-format.py"
SCENE_CLASSES = ("cluster", "green", "turning", "ripe", "fully_ripe")
DATA_OPTIONS = ("data_root=data/tomato_coco", "imgsz=320")
SHORT_RUN_OPTIONS = ("train_cfg.max_epochs=1", "train_dataloader.batch_size=2")

RUNNER_SCRIPT = """
from mmengine import Config
from mmengine.runner import Runner

runner = Runner.from_cfg(Config.fromfile("config.py"))
runner.train()
print("map50", runner.test()["map50"])
"""
INFERENCE_SCRIPT = """
import json, sys
import cv2
from mmdet.apis import DetInferencer, inference_detector, init_detector
from mmdet.structures.bbox import get_box_tensor

config, checkpoint, image = sys.argv[1:]
model = init_detector(config, checkpoint, device="cpu")
inferencer = DetInferencer(config, checkpoint, device="cpu", show_progress=False)
outputs = [
    (model, inference_detector(model, image)),
    (model, inference_detector(model, cv2.imread(image))),
    (inferencer.model, inferencer(image, out_dir="inferencer", return_datasamples=True)["predictions"][0]),
]
results = [
    dict(
        names=[owner.dataset_meta["classes"][label] for label in sample.pred_instances.labels],
        scores=sample.pred_instances.scores.tolist(),
        boxes=get_box_tensor(sample.pred_instances.bboxes).tolist(),
    )
    for owner, sample in outputs
]
print(json.dumps(results))
"""


def read_scalars(work_dir):
    """Return the last logged value of each scalar."""
    lines = [
        line for path in work_dir.glob("*/vis_data/scalars.json") for line in path.read_text().splitlines()
    ]
    return {key: value for line in lines for key, value in json.loads(line).items()}


def parse_metric(output, name):
    return float(re.findall(rf"\b{name}:? +([\d.]+)", output)[-1])


def assert_trained(checkpoint_path, classes):
    card, state_dict, _ = read_checkpoint(checkpoint_path)
    assert card.classes == classes
    assert all(torch.isfinite(tensor).all() for tensor in state_dict.values())
    assert any(tensor > 0 for key, tensor in state_dict.items() if key.endswith("num_batches_tracked"))


@slow
def test_runner_from_cfg_with_a_tomatodet_base(installation, project):
    (project / "config.py").write_text(
        f'_base_ = "tomatodet::afbf_yolo/{AFBF_CONFIG}"\n'
        'data_root, imgsz, work_dir = "data/tomato_coco", 320, "run"\n'
        "train_cfg = dict(max_epochs=1)\n"
    )
    output = installation.run("-c", RUNNER_SCRIPT, cwd=project)
    # One epoch reaches this only if `load_from` loaded the zoo's weights.
    assert parse_metric(output, "map50") > 0.1
    assert_trained(project / "run" / "best.pth", SCENE_CLASSES)


@pytest.mark.parametrize(
    ("source", "package", "config_name", "classes"),
    [
        pytest.param("checkout", "mmdet", AFBF_CONFIG, SCENE_CLASSES, marks=slow),
        pytest.param("wheel", "mmyolo", AFBF_CONFIG, SCENE_CLASSES, marks=slow),
        ("wheel", "mmrotate", SN_CONFIG, ("tomato",)),
    ],
)
def test_train_and_test_scripts(source, package, config_name, classes, request, project, find_stock_file):
    installation = request.getfixturevalue(source)
    config = installation.find_config(config_name)
    options = ["--work-dir", "run", "--cfg-options", *DATA_OPTIONS]
    installation.run(
        find_stock_file(package, "tools/train.py"), config, *options, *SHORT_RUN_OPTIONS, cwd=project
    )
    assert_trained(project / "run" / "best.pth", classes)
    expected = read_scalars(project / "run")["map50"]
    assert expected > 0.1

    script = find_stock_file(package, "tools/test.py")
    output = installation.run(script, config, "run/best.pth", "--show-dir", "shown", *options, cwd=project)
    assert parse_metric(output, "map50") == pytest.approx(expected, abs=0.02)
    assert len(list(project.glob("run/*/shown/*"))) == 2


@slow
@pytest.mark.parametrize(
    ("package", "config_name", "zoo_name", "metric"),
    [
        ("mmyolo", COCO_CONFIG, "afbf-yolo", "coco/bbox_mAP_50"),
        ("mmrotate", DOTA_CONFIG, "sn-yolo", "dota/AP50"),
    ],
)
def test_configs_on_stock_datasets(
    package, config_name, zoo_name, metric, checkout, project, find_stock_file
):
    script, config = find_stock_file(package, "tools/train.py"), checkout.find_config(config_name)
    checkout.run(script, config, "--work-dir", "run", "--cfg-options", *SHORT_RUN_OPTIONS, cwd=project)
    assert np.isfinite(read_scalars(project / "run")["loss"])
    assert_trained(project / "run" / "epoch_1.pth", SCENE_CLASSES)

    # The zoo's weights show that predictions and annotations reach the metric in the same coordinates.
    arguments = [find_stock_file(package, "tools/test.py"), config, resolve_checkpoint(zoo_name)]
    if config_name == DOTA_CONFIG:
        merge_dota_classes(project)
        dataset_options = ("data_root=merged", "metainfo.classes=[tomato]")
        arguments += ["--cfg-options", *(f"test_dataloader.dataset.{option}" for option in dataset_options)]
    assert parse_metric(checkout.run(*arguments, cwd=project), metric) > 0.1


def merge_dota_classes(project):
    """Write the DOTA val split to `merged`, with all fruit as `tomato` and without clusters."""
    source, target = project / "data" / "tomato_dota" / "val", project / "merged" / "val"
    (target / "labelTxt").mkdir(parents=True)
    (target / "images").symlink_to(source / "images")
    for path in (source / "labelTxt").iterdir():
        rows = [line.split() for line in path.read_text().splitlines()]
        lines = [" ".join([*row[:8], "tomato", "0\n"]) for row in rows if row[8] != "cluster"]
        (target / "labelTxt" / path.name).write_text("".join(lines))


@slow
@pytest.mark.parametrize(
    ("source", "package"), [("wheel", "tomatodet"), ("checkout", "tomatodet"), ("wheel", "mmyolo")]
)
def test_mim_train_and_test(source, package, request, project):
    installation = request.getfixturevalue(source)
    # mim finds a package's own configs by file name.
    config = (
        AFBF_CONFIG if (source, package) == ("wheel", "tomatodet") else installation.find_config(AFBF_CONFIG)
    )
    options = ["--work-dir", "run", "--cfg-options", *DATA_OPTIONS]
    installation.run("-m", "mim", "train", package, config, *options, *SHORT_RUN_OPTIONS, cwd=project)
    assert_trained(project / "run" / "best.pth", SCENE_CLASSES)
    options[1] = "scores"
    installation.run(
        "-m", "mim", "test", package, config, "--checkpoint", "run/best.pth", *options, cwd=project
    )
    (path,) = project.glob("scores/metrics.json" if package == "tomatodet" else "scores/*/2*.json")
    assert json.loads(path.read_text())["map50"] > 0.1


@pytest.fixture
def renamed_checkpoint(tmp_path):
    """The zoo's AFBF-YOLO without its first class, under names that no config has."""
    card, state_dict, _ = read_checkpoint(resolve_checkpoint("afbf-yolo"))
    class_count = len(card.classes)
    state_dict = {
        key: tensor[1:] if "cls_preds" in key and tensor.shape[:1] == (class_count,) else tensor
        for key, tensor in state_dict.items()
    }
    classes = tuple(f"my {name}" for name in card.classes[1:])
    save_checkpoint(tmp_path / "renamed.pth", state_dict, replace(card, classes=classes, class_roles={}))
    return tmp_path / "renamed.pth"


@pytest.mark.parametrize(
    ("source", "config_name", "weights"),
    [
        ("wheel", AFBF_CONFIG, "renamed"),
        pytest.param("checkout", AFBF_CONFIG, "afbf-yolo", marks=slow),
        pytest.param("wheel", SN_CONFIG, "sn-yolo", marks=slow),
    ],
)
def test_inference_apis_agree_with_detector(source, config_name, weights, request, project):
    installation = request.getfixturevalue(source)
    path = (
        request.getfixturevalue("renamed_checkpoint") if weights == "renamed" else resolve_checkpoint(weights)
    )
    image = sorted(project.glob("data/tomato_coco/images/val/*"))[0]
    output = installation.run(
        "-c", INFERENCE_SCRIPT, installation.find_config(config_name), path, image, cwd=project
    )

    expected = Detector(path, backend="torch", imgsz=640, tile=0, all_classes=True, conf=0.01)(image)
    best = expected.scores.argmax()
    for result in json.loads(output.splitlines()[-1]):
        index = np.argmax(result["scores"])
        assert result["names"][index] == expected.names[best]
        assert result["scores"][index] == pytest.approx(expected.scores[best], abs=0.01)
        assert result["boxes"][index][:2] == pytest.approx(expected.native_boxes[best][:2], abs=0.5)
    assert (project / "inferencer" / "vis" / image.name).is_file()


@slow
@pytest.mark.parametrize(
    ("source", "package", "config_name", "output_option"),
    [
        ("wheel", "mmdet", AFBF_CONFIG, "--output-dir"),
        ("checkout", "mmyolo", AFBF_CONFIG, "--out-dir"),
        ("checkout", "mmrotate", SN_CONFIG, "--output-dir"),
    ],
)
def test_browse_dataset(source, package, config_name, output_option, request, project, find_stock_file):
    installation = request.getfixturevalue(source)
    installation.run(
        find_stock_file(package, "tools/analysis_tools/browse_dataset.py"),
        installation.find_config(config_name),
        *("--not-show", output_option, "browsed"),
        *("--cfg-options", "train_dataloader.dataset.data_root=data/tomato_coco"),
        cwd=project,
    )
    expected_names = {path.name for path in project.glob("data/tomato_coco/images/train/*")}
    assert {path.name for path in (project / "browsed").iterdir()} == expected_names
