import copy
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine import ConfigDict
from mmengine.logging import HistoryBuffer

from tomatodet import Detector
from tomatodet.apis.evaluate_config import evaluate_config
from tomatodet.apis.train import train
from tomatodet.checkpoint.io import load_model, read_checkpoint, save_checkpoint
from tomatodet.checkpoint.model_builder import build_model, to_builtin
from tomatodet.stack.config_files import find_config, read_config
from tomatodet.structures.model_card import ModelCard
from tomatodet.utils.errors import TomatodetError


class FileCreatingPickle:
    def __init__(self, marker_path):
        self.marker_path = marker_path

    def __reduce__(self):
        return open, (str(self.marker_path), "w")


@pytest.fixture(scope="module")
def card():
    architecture = to_builtin(read_config("yolo11n").model)
    return ModelCard(
        "mine", ("成熟", "b"), 128, False, architecture, class_roles={"b": "fruit"}, licenses=["MIT"]
    )


@pytest.fixture(scope="module")
def state_dict(card):
    return build_model(card.architecture, 2).state_dict()


def test_checkpoint_round_trips(state_dict, card, tmp_path):
    save_checkpoint(tmp_path / "a.pth", state_dict, card)
    model, loaded_card = load_model(tmp_path / "a.pth")
    assert loaded_card == card and loaded_card.roles == ("fruit", "fruit") and not model.training
    torch.testing.assert_close(model.state_dict(), state_dict, rtol=0, atol=0)
    assert read_checkpoint(tmp_path / "a.pth").training is None


def test_training_state_is_stored_as_plain_data_in_mmengine_layout(card, tmp_path):
    training = {
        "meta": {"epoch": np.int64(3), "work_dir": Path("runs")},
        "param_schedulers": [ConfigDict(base_values=np.array([0.5, 0.25]))],
        "message_hub": {"log_scalars": {"loss": HistoryBuffer([1.0], [1])}},
    }
    save_checkpoint(tmp_path / "a.pth", {"weight": torch.ones(2)}, card, training)
    content = torch.load(tmp_path / "a.pth", weights_only=True)
    assert content["meta"]["dataset_meta"]["classes"] == card.classes
    assert (content["meta"]["epoch"], content["meta"]["work_dir"]) == (3, "runs")
    assert content["param_schedulers"] == [{"base_values": [0.5, 0.25]}]
    assert content["message_hub"] == {"log_scalars": {}}
    assert content.pop("state_dict").keys() == {"weight"}
    assert read_checkpoint(tmp_path / "a.pth").training == content


@pytest.mark.parametrize("use_zip", [True, False])
def test_no_command_executes_a_pickle(card, tmp_path, use_zip):
    path, marker_path = tmp_path / "run/last.pth", tmp_path / "marker"
    path.parent.mkdir()
    content = {"state_dict": {"weight": torch.ones(1)}, "optimizer": FileCreatingPickle(marker_path)}
    torch.save(content, path, _use_new_zipfile_serialization=use_zip)
    for command in (
        lambda: Detector(path),
        lambda: Detector(path, backend="torch"),
        lambda: train("yolo11n", tmp_path, weights=path, work_dir=tmp_path / "new"),
        lambda: train("yolo11n", tmp_path, work_dir=path.parent, resume=True),
        lambda: train("yolo11n", tmp_path, resume=path),
        lambda: evaluate_config("yolo11n", path, tmp_path),
    ):
        with pytest.raises(TomatodetError, match=r"open, and only tensors and plain data"):
            command()
    assert not marker_path.exists()


@pytest.mark.parametrize(
    "override",
    [
        {"type": "os.system"},
        {"type": "mmyolo.os.system"},
        {"type": "subprocess.Popen"},
        {"type": "mmdet.KnowledgeDistillationSingleStageDetector"},
        {"init_cfg": {"type": "Pretrained", "checkpoint": "other.pth"}},
        {"pretrained": "resnet"},
        {"act_cfg": {"type": "builtins.eval"}},
        {"arch": "__import__('os')"},
        {"_scope_": "this"},
    ],
)
def test_stored_architecture_may_name_only_network_modules(card, override, tmp_path):
    architecture = copy.deepcopy(card.architecture)
    architecture["backbone"].update(override)
    save_checkpoint(tmp_path / "a.pth", {"weight": torch.ones(1)}, replace(card, architecture=architecture))
    with pytest.raises(TomatodetError, match="if you trust it, pass its `config`"):
        load_model(tmp_path / "a.pth")


def test_config_replaces_the_stored_architecture(state_dict, card, tmp_path):
    save_checkpoint(tmp_path / "a.pth", state_dict, replace(card, architecture={"type": "ThirdParty"}))
    assert load_model(tmp_path / "a.pth", find_config("yolo11n"))[0].bbox_head.num_classes == 2
    with pytest.raises(TomatodetError, match="do not fit"):
        load_model(tmp_path / "a.pth", find_config("afbf-yolo"))


def test_class_names_must_match_the_outputs(state_dict, card, tmp_path):
    save_checkpoint(tmp_path / "a.pth", state_dict, replace(card, classes=("a", "b", "c"), class_roles={}))
    with pytest.raises(TomatodetError, match=r"a\.pth"):
        load_model(tmp_path / "a.pth")


def test_damaged_files_are_refused(card, tmp_path):
    save_checkpoint(tmp_path / "a.pth", {"weight": torch.ones(100_000)}, card)
    content = bytearray((tmp_path / "a.pth").read_bytes())
    (tmp_path / "truncated.pth").write_bytes(content[: len(content) // 2])
    content[len(content) // 2 : len(content) // 2 + 512] = bytes(512)
    (tmp_path / "corrupt.pth").write_bytes(content)
    torch.save([1, 2], tmp_path / "list.pth")
    torch.save({"epoch": 1}, tmp_path / "no_weights.pth")
    shutil.copy(__file__, tmp_path / "text.pth")
    for name in ("truncated", "corrupt", "list", "no_weights", "text"):
        with pytest.raises(TomatodetError, match=f"{name}.pth is damaged"):
            load_model(tmp_path / f"{name}.pth")


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("format_version", 3),
        ("classes", "ab"),
        ("classes", []),
        ("imgsz", "640"),
        ("conf", None),
        ("split", [1]),
        ("licenses", "MIT"),
    ],
)
def test_invalid_card_is_refused(card, field, value):
    with pytest.raises(TomatodetError, match=r"a\.pth"):
        ModelCard.from_dict({**card.to_dict(), field: value}, "a.pth")


def test_config_inherits_the_stored_activations(state_dict, card, tmp_path):
    architecture = copy.deepcopy(card.architecture)
    architecture["neck"]["act_cfg"] = {"type": "ReLU"}
    save_checkpoint(tmp_path / "a.pth", state_dict, replace(card, architecture=architecture))
    model, _ = load_model(tmp_path / "a.pth", "yolo11n")
    assert isinstance(model.neck.downsample[0].activate, torch.nn.ReLU)
