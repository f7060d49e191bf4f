"""A training step on the meta device, where any operation that needs a tensor's values raises."""

from contextlib import nullcontext

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tomatodet.models.box_type import is_oriented


class RefuseBlockingCopies(TorchDispatchMode):
    """Refuses the transfers of host tensors that would make a GPU's stream synchronize."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        tensors = [x for x in tree_leaves((args, result)) if isinstance(x, torch.Tensor)]
        is_copy = func.overloadpacket.__name__ in ("_to_copy", "copy_", "index_put_")
        has_host_data = any(x.is_cpu and (x.ndim or is_copy) for x in tensors)
        if has_host_data and any(x.is_meta for x in tensors) and not kwargs.get("non_blocking"):
            raise RuntimeError(f"{func} copies from the host")
        return result


class RefuseHostConstants(TorchFunctionMode):
    """Refuses device tensors that are created from Python values, which the dispatcher does not see."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        has_list_index = name == "__getitem__" and any(
            isinstance(index, list) for index in (args[1] if isinstance(args[1], tuple) else args[1:])
        )
        if (name in ("tensor", "new_tensor") or has_list_index) and result.is_meta:
            raise RuntimeError(f"{name} copies from the host")
        return result


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: bool(x.any()),
        lambda x: x.new_tensor([1, 2]),
        lambda x: x[[0, 1]],
        lambda x: torch.ones(2).to(x.device),
    ],
)
def test_detectors_of_synchronization_raise(operation):
    with RefuseHostConstants(), RefuseBlockingCopies(), pytest.raises((RuntimeError, NotImplementedError)):
        operation(torch.zeros(2, device="meta"))


@pytest.mark.parametrize(
    ("name", "bbox_head"),
    [
        ("yolo11n", {}),
        ("afbf-yolo", {}),
        (
            "sn-yolo",
            dict(rotated_targets=True, assigner_overlap="rotated_iou", loss_bbox=dict(polygon_share=0.5)),
        ),
    ],
)
def test_training_step_has_no_host_sync(name, bbox_head, build_detector, create_batch, monkeypatch):
    train_cfg = dict(class_unions=[[0, 1]], unlabeled_classes=[2])
    model = build_detector(name, 3, initialize=False, bbox_head=bbox_head, train_cfg=train_cfg)
    model.set_teacher(model, {2: 2})
    for network in (model, model.teacher.model):
        network.to("meta")
    batch = create_batch([[5, 10, 50, 40], [9, 9, 30, 30]], [0, 3], is_oriented(model), [[0, 0, 9, 9]])
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # it has no meta implementation
    with RefuseHostConstants(), RefuseBlockingCopies():
        data = dict(inputs=torch.zeros(2, 3, 60, 64, dtype=torch.uint8), data_samples=batch)
        losses = model(**model.data_preprocessor(data, training=True), mode="loss")
        sum(losses.values()).backward()
    assert list(losses) == ["loss_cls", "loss_bbox", "loss_dfl", "loss_distill"]
    assert all(parameter.grad is not None for parameter in model.parameters() if parameter.requires_grad)
