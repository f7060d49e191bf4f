import numpy as np
import pytest
from mmengine import Config

from tomatodet.apis.explain import PANEL_SIZE, explain_photos
from tomatodet.checkpoint.io import save_checkpoint
from tomatodet.checkpoint.model_builder import build_model, to_builtin
from tomatodet.cli.main import main
from tomatodet.data.image_io import read_image_size, write_image
from tomatodet.stack.configs import config_dir
from tomatodet.structures.model_card import ModelCard
from tomatodet.utils.errors import TomatodetError


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    directory = tmp_path_factory.mktemp("weights")
    classes_by_model = {
        "afbf-yolo": ("green", "../leaf"),
        "yolo11n": ("Unripe", "cluster"),
        "sn-yolo": ("pomodoro",),
    }
    for name, classes in classes_by_model.items():
        architecture = to_builtin(Config.fromfile(config_dir() / "_base_" / "models" / f"{name}.py").model)
        card = ModelCard(name, classes, 128, name == "sn-yolo", architecture)
        save_checkpoint(directory / f"{name}.pth", build_model(architecture, len(classes)).state_dict(), card)
    return {name: directory / f"{name}.pth" for name in classes_by_model}


@pytest.fixture
def image_path(tmp_path):
    path = tmp_path / "images" / "番茄.png"
    write_image(path, np.random.default_rng(0).integers(0, 256, (90, 160, 3), np.uint8))
    return path


def count_panels(directory):
    return {
        path.relative_to(directory).as_posix(): read_image_size(path)[0] // PANEL_SIZE
        for path in directory.rglob("*.jpg")
    }


def test_models_share_a_visualization_for_each_common_class(weights, image_path, tmp_path):
    options = [*(f"--weights={path}" for path in weights.values()), "--class-role=pomodoro=fruit", "--conf=0"]
    with pytest.raises(SystemExit, match="0"):
        main(["explain", str(image_path), *options, f"--out={tmp_path / 'out'}"])
    assert count_panels(tmp_path / "out" / image_path.stem) == {
        "gradcam-all_fruit.jpg": 4,
        "gradcam-green.jpg": 3,
        "gradcam-___leaf.jpg": 2,
        "gradcam-cluster.jpg": 2,
        "gradcam-pomodoro.jpg": 2,
        "attention.jpg": 3,
    }


def test_images_with_one_stem_are_all_drawn_despite_an_unreadable_one(weights, image_path, tmp_path, capsys):
    write_image(image_path.with_suffix(".jpg"), np.zeros((50, 60, 3), np.uint8))
    image_path.with_name("corrupt.jpg").write_text("not an image")
    with pytest.raises(TomatodetError, match="1 of 3 images"):
        explain_photos(image_path.parent, weights["yolo11n"], classes=["GREEN"], out=tmp_path / "out")
    assert "corrupt.jpg" in capsys.readouterr().err
    assert count_panels(tmp_path / "out") == {"番茄/gradcam-green.jpg": 2, "番茄-2/gradcam-green.jpg": 2}


def test_rerun_replaces_its_outputs_and_does_not_read_them(weights, image_path):
    out = image_path.parent / "out"
    for name in ("green", "cluster"):
        explain_photos(image_path.parent, weights["yolo11n"], classes=[name], out=out)
    assert count_panels(out) == {"番茄/gradcam-cluster.jpg": 2}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": ["purple"]}, "choose from: all_fruit, green, cluster"),
        ({"class_roles": {"purple": "fruit"}}, "purple"),
        ({"conf": 2}, "from 0 to 1"),
        ({"imgsz": 0}, "imgsz"),
        ({"config": ["a.py", "b.py"]}, "2 entries for 1"),
        ({"sources": "missing.jpg"}, "does not exist"),
        ({"sources": config_dir()}, "no images"),
        ({"weights": __file__}, "not a checkpoint"),
    ],
)
def test_invalid_arguments_are_refused_without_output(weights, image_path, tmp_path, options, message):
    with pytest.raises(TomatodetError, match=message):
        explain_photos(
            **{"sources": image_path, "weights": weights["yolo11n"], **options}, out=tmp_path / "out"
        )
    assert not (tmp_path / "out").exists()
