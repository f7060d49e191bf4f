import pytest
import torch
from mmengine import Config, DefaultScope

from tomatodet.stack.configs import config_dir


@pytest.fixture(scope="session")
def build_detector():
    """Build and initialize a model of configs/_base_/models, with overrides such as `train_cfg=...`."""

    def build(name, num_classes=2, initialize=True, **overrides):
        from mmyolo.registry import MODELS

        cfg = Config.fromfile(config_dir() / "_base_" / "models" / f"{name}.py")
        cfg.merge_from_dict({"model": overrides})
        cfg.model.bbox_head.head_module.num_classes = num_classes
        torch.manual_seed(0)
        with DefaultScope.overwrite_default_scope("mmyolo"):
            model = MODELS.build(cfg.model)
        if initialize:
            model.init_weights()
        return model

    return build


@pytest.fixture(scope="session")
def create_batch():
    """Create two data samples with the same (x1, y1, x2, y2) boxes, rotated by 0.3 rad if `oriented`."""

    def create(bboxes, labels=None, oriented=False, ignored=()):
        from mmdet.structures import DetDataSample
        from mmengine.structures import InstanceData

        def create_instances(rows, class_ids=None):
            rows = torch.tensor(rows, dtype=torch.float32).reshape(-1, 4)
            if oriented:
                centers, sizes = (rows[:, :2] + rows[:, 2:]) / 2, rows[:, 2:] - rows[:, :2]
                rows = torch.cat([centers, sizes, torch.full((len(rows), 1), 0.3)], 1)
            return InstanceData(bboxes=rows, labels=torch.tensor(class_ids or [0] * len(rows)).long())

        instances = dict(
            gt_instances=create_instances(bboxes, labels), ignored_instances=create_instances(ignored)
        )
        return [DetDataSample(**instances)] * 2

    return create


@pytest.fixture
def use_gpu_indexing(monkeypatch):
    """Return a function that makes the loss compute on padded tensors, as it does on a GPU."""

    def enable():
        for module in ("assigner", "distillation"):
            monkeypatch.setattr(
                f"tomatodet.models.{module}.select_indices", lambda mask: torch.arange(len(mask))
            )

    return enable
