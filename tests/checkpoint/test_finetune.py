import pytest
import torch

from tomatodet.checkpoint.finetune import find_source_classes, transfer_weights
from tomatodet.checkpoint.io import Checkpoint
from tomatodet.checkpoint.model_builder import build_model, to_builtin
from tomatodet.stack.config_files import read_config
from tomatodet.structures.class_names import CLUSTER, FRUIT, OTHER
from tomatodet.structures.model_card import ModelCard
from tomatodet.utils.errors import TomatodetError

STAGES = ("cluster", "green", "turning", "ripe", "fully_ripe")


@pytest.mark.parametrize(
    ("name", "role", "source_classes", "expected"),
    [
        ("Unripe", FRUIT, STAGES, [1]),
        ("semi-ripe", FRUIT, STAGES, [2, 3]),
        ("tomato", FRUIT, STAGES, [1, 2, 3, 4]),
        ("bunch", CLUSTER, STAGES, [0]),
        ("leaf", OTHER, STAGES, []),
        ("l_green", FRUIT, ("b_green", "l_green"), [1]),
        ("turning", FRUIT, ("person", "apple", "orange"), []),
        ("Person", OTHER, ("person", "apple", "orange"), [0]),
    ],
)
def test_source_classes_follow_names_and_roles(name, role, source_classes, expected):
    assert find_source_classes(name, role, ModelCard("a", source_classes, 64, False, {})) == expected


def test_class_outputs_are_matched_by_name():
    architecture = to_builtin(read_config("yolo11n").model)
    source = build_model(architecture, len(STAGES)).state_dict()
    start = Checkpoint(ModelCard("source", STAGES, 64, False, architecture), source, None)
    model = build_model(architecture, 3)
    key = "bbox_head.head_module.cls_preds.1.4.weight"
    initial = model.state_dict()[key].clone()
    summary = transfer_weights(model, ["Fully Ripened", "semi-ripe", "leaf"], start)
    assert summary.endswith("Fully Ripened from fully_ripe; semi-ripe from turning + ripe; leaf from scratch")
    expected = torch.stack([source[key][4], (source[key][2] + source[key][3]) / 2, initial[2]])
    torch.testing.assert_close(model.state_dict()[key], expected)
    with pytest.raises(TomatodetError, match="another architecture"):
        transfer_weights(build_model(to_builtin(read_config("sn-yolo").model), 1), ["tomato"], start)


def test_smaller_kernel_is_padded_to_an_equivalent_one():
    source, model = (torch.nn.Conv2d(4, 4, size, padding=size // 2, groups=4) for size in (3, 7))
    transfer_weights(
        model, ["a"], Checkpoint(ModelCard("a", ("a",), 64, False, {}), source.state_dict(), None)
    )
    x = torch.randn(1, 4, 9, 9)
    torch.testing.assert_close(model(x), source(x))
