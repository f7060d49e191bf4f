"""Grad-CAM and CPSCA's spatial attention, as maps over the network's input."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_SPATIAL_GATE_SUFFIX = ".spatial_gate"


def extract_features_and_attention(
    model: nn.Module, inputs: Tensor
) -> tuple[list[Tensor], dict[str, Tensor]]:
    """Run the backbone and the neck on preprocessed (1, 3, H, W) `inputs`.

    Returns:
        The neck's feature maps, and each CPSCA block's (H, W) spatial weights by module name.
    """
    attention: dict[str, Tensor] = {}
    block_names = {
        module: name.removesuffix(_SPATIAL_GATE_SUFFIX)
        for name, module in model.named_modules()
        if name.endswith(_SPATIAL_GATE_SUFFIX)
    }

    def store_attention(gate: nn.Module, _inputs: object, weights: Tensor) -> None:
        attention[block_names[gate]] = _upsample(weights, inputs.shape[2:])

    hooks = [gate.register_forward_hook(store_attention) for gate in block_names]
    try:
        with torch.no_grad():
            return list(model.extract_feat(inputs)), attention  # type: ignore[operator]
    finally:
        for hook in hooks:
            hook.remove()


def compute_grad_cam(
    cls_branches: Sequence[nn.Module],
    features: Sequence[Tensor],
    class_ids: Sequence[int],
    groups: Sequence[int],
    conf: float,
    size: Sequence[int],
    pooled: bool = False,
) -> Tensor:
    """Compute the maximum over pyramid levels of Grad-CAM.

    A level's target is the sum of the logits of its candidates, which are chosen as `predict` chooses them:
    an anchor's best class of a group, if the group's total score exceeds `conf`. The level's map is scaled to
    peak at its highest total, so that an undetected class gives zeros and not amplified noise.

    Args:
        cls_branches: For each level, the module from features to (1, classes, h, w) logits.
        features: For each level, the (1, C, h, w) feature map.
        class_ids: The classes of the target.
        groups: Each class's suppression group; the ripeness stages share one.
        conf: The score threshold.
        size: The (H, W) of the result.
        pooled: Weight each channel by its mean gradient, and not each element by its own.

    Returns:
        (H, W) values in [0, 1].
    """
    target_ids, group_ids = torch.tensor(class_ids), torch.tensor(groups)
    same_group = group_ids[target_ids, None] == group_ids
    heatmap = features[0].new_zeros(tuple(size))
    for branch, feature_map in zip(cls_branches, features, strict=True):
        with torch.enable_grad():
            activations = feature_map.detach().requires_grad_()
            logits = branch(activations)[0].flatten(1).T
            group_scores = logits.detach().sigmoid()[:, None] * same_group  # (anchors, targets, classes)
            totals = group_scores.sum(2)
            is_candidate = (totals > conf) & (group_scores.argmax(2) == target_ids)
            if not is_candidate.any():
                continue
            (gradients,) = torch.autograd.grad(logits[:, target_ids][is_candidate].sum(), activations)
        if pooled:
            cam = (gradients.mean((2, 3), keepdim=True) * feature_map).sum(1, keepdim=True).relu()
        else:
            cam = (gradients * feature_map).relu().sum(1, keepdim=True)
        max_score = totals[is_candidate].max().clamp(max=1)
        heatmap = heatmap.maximum(_upsample(cam / cam.max().clamp(min=torch.finfo().tiny) * max_score, size))
    return heatmap


def _upsample(values: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(values, tuple(size), mode="bilinear")[0, 0]
