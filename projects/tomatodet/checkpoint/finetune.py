"""Initializing a model from a checkpoint whose classes may differ."""

import re
from collections.abc import Mapping, Sequence

import torch

from tomatodet.checkpoint.io import Checkpoint
from tomatodet.models.conv import pad_kernel
from tomatodet.structures.class_names import (
    HALF_RIPENED,
    OTHER,
    get_class_key,
    get_class_roles,
    normalize_class_name,
)
from tomatodet.structures.model_card import ModelCard
from tomatodet.utils.errors import TomatodetError

# The layers with one output row per class: in our heads, YOLOv6's and YOLOv8's, and in RTMDet's.
_CLASS_OUTPUT_KEY = re.compile(r"\.(cls_preds\.\d+(\.\d+)?|rtm_cls\.\d+)\.(weight|bias)$")
_INTERMEDIATE_STAGES = {HALF_RIPENED, "turning", "ripe"}
MIN_TRANSFERRED_FRACTION = 0.25


def find_source_classes(name: str, role: str, source: ModelCard) -> list[int]:
    """The indices of the classes of `source` that initialize a class.

    In order of preference: the class of the same name, its synonyms, the overlapping ripeness stages, and
    all classes of the same role. A class that is neither fruit nor cluster matches by name only.
    """
    same_name = [
        index for index, other in enumerate(source.classes) if get_class_key(other) == get_class_key(name)
    ]
    if same_name or role == OTHER:
        return same_name
    target = normalize_class_name(name)
    candidates = {
        index: normalize_class_name(other)
        for index, (other, other_role) in enumerate(zip(source.classes, source.roles, strict=True))
        if other_role == role
    }
    synonyms = [index for index, other in candidates.items() if other == target]
    overlapping = [index for index, other in candidates.items() if {other, target} <= _INTERMEDIATE_STAGES]
    return synonyms or overlapping or list(candidates)


def transfer_weights(
    model: torch.nn.Module,
    classes: Sequence[str],
    start: Checkpoint,
    class_roles: Mapping[str, str] | None = None,
) -> str:
    """Copy every tensor whose name and shape fit, zero-padding a smaller convolution kernel.

    A class's outputs are the mean of its source classes'.

    Args:
        model: Any mmdet, mmyolo or mmrotate detector, already initialized.
        classes: The model's class names.
        start: The checkpoint to copy from.
        class_roles: Role overrides for `classes`, by name.

    Returns:
        A one-line summary for the log.
    """
    current = model.state_dict()
    roles = get_class_roles(classes, class_roles)
    sources = [find_source_classes(name, role, start.card) for name, role in zip(classes, roles, strict=True)]
    transferred, matched_by_class = {}, False
    for key, tensor in start.state_dict.items():
        if key not in current:
            continue
        is_class_output = _CLASS_OUTPUT_KEY.search(key) and len(current[key]) == len(classes)
        if is_class_output and len(tensor) == len(start.card.classes):
            weight = key.rpartition(".")[0] + ".weight"
            if start.state_dict[weight].shape[1:] != current[weight].shape[1:]:
                continue
            rows = zip(sources, current[key].cpu(), strict=True)
            tensor = torch.stack(
                [tensor[indices].float().mean(0) if indices else row for indices, row in rows]
            )
            matched_by_class = True
        tensor = pad_kernel(tensor, current[key].shape)
        if tensor.shape == current[key].shape:
            transferred[key] = tensor
    transferred_size, total_size = (sum(map(torch.numel, each.values())) for each in (transferred, current))
    if transferred_size < MIN_TRANSFERRED_FRACTION * total_size:
        raise TomatodetError(f"the {start.card.name} weights are of another architecture than this model")
    model.load_state_dict(transferred, strict=False)

    summary = f"Starting from the {start.card.name} weights ({len(transferred)} of {len(current)} tensors)"
    if not matched_by_class or not any(sources):
        return summary
    origins = (" + ".join(start.card.classes[index] for index in indices) or "scratch" for indices in sources)
    return f"{summary}: " + "; ".join(
        f"{name} from {origin}" for name, origin in zip(classes, origins, strict=True)
    )
