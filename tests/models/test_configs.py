import re

import pytest
import torch
import yaml
from mmengine import Config, DefaultScope

from tomatodet.checkpoint.model_builder import check_architecture, to_builtin
from tomatodet.models.box_type import is_oriented
from tomatodet.stack.configs import config_dir

CONFIGS = sorted(path for path in config_dir().glob("*/*.py") if path.parent.name != "_base_")


def create_param(path):
    """The other recipes repeat the models of the papers' configs, or scale them up."""
    is_default = "00e_" in path.name or "-edge_n_recommended" in path.name
    return pytest.param(path, id=path.stem, marks=() if is_default else pytest.mark.slow)


@pytest.mark.parametrize("path", list(map(create_param, CONFIGS)))
def test_every_parameter_gets_a_finite_gradient(path, create_batch):
    from mmyolo.registry import MODELS

    cfg = Config.fromfile(path)
    check_architecture(to_builtin(cfg.model), path)
    with DefaultScope.overwrite_default_scope(cfg.default_scope):
        model = MODELS.build(cfg.model)
    assert is_oriented(model) == is_oriented(cfg) == (path.parent.name == "sn_yolo")
    losses = model.loss(
        torch.rand(2, 3, 64, 64), create_batch([[5, 10, 60, 55]], oriented=is_oriented(model))
    )
    sum(losses.values()).backward()
    for name, parameter in model.named_parameters():
        assert not parameter.requires_grad or parameter.grad.isfinite().all(), name


# Ultralytics 8.4.190's counts for 80 classes. They include 16 fixed DFL weights, which are a constant here.
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("yolo11s", 9_458_752),
        ("yolo11m", 20_114_688),
        ("yolov8s-obb", 11_452_739),
        ("yolov8m-obb", 26_463_235),
    ],
)
def test_scales_have_the_reference_parameter_counts(name, expected, build_detector):
    with torch.device("meta"):
        model = build_detector(name, 80, initialize=False)
    assert sum(parameter.numel() for parameter in model.parameters()) + 16 == expected


@pytest.mark.parametrize("name", ["afbf-yolo-s", "afbf-yolo-m", "sn-yolo-s", "sn-yolo-m"])
def test_scaled_detectors_have_consistent_channels(name, build_detector):
    model = build_detector(name, initialize=False).eval()
    assert model(torch.rand(1, 3, 32, 32)).class_logits.shape == (1, 21, 2)


@pytest.mark.parametrize("family", ["afbf_yolo", "sn_yolo"])
def test_metafile_lists_every_config(family):
    models = yaml.safe_load((config_dir() / family / "metafile.yml").read_text())["Models"]
    expected = {path.stem: f"configs/{family}/{path.name}" for path in CONFIGS if path.parent.name == family}
    assert {model["Name"]: model["Config"] for model in models} == expected


@pytest.mark.parametrize(("family", "name"), [("afbf_yolo", "afbf-yolo"), ("sn_yolo", "sn-yolo")])
def test_readme_states_the_profiled_gflops(family, name, build_detector):
    from tomatodet.inference.profile import count_gflops

    model = build_detector(name, 5 if family == "afbf_yolo" else 1, initialize=False)
    row = re.search(rf"^\| `{name}` \|.*", (config_dir() / family / "README.md").read_text(), re.MULTILINE)
    assert f"| {count_gflops(model, 640):.1f} |" in row[0]
