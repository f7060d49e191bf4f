"""Whether a detector predicts horizontal or oriented boxes."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

# Names of the heads, coders and losses that only detectors of oriented boxes use, in this project,
# mmrotate and mmyolo.
_ORIENTED_TYPE = re.compile(r"Oriented|Rotated|Angle|ProbIoU|DeltaXYWH[AT]|Midpoint|GVF|GVB|S2A|R3|H2RBox")
_FEATURE_KEYS = ("backbone", "neck", "data_preprocessor")


def is_oriented(model: nn.Module | Any) -> bool:
    """Return whether a detector predicts oriented boxes.

    Args:
        model: A built detector, its config (such as `ModelCard.architecture`), or a whole config.
    """
    if isinstance(model, nn.Module):
        names = _iter_class_names(model)
    else:
        model_cfg = model.get("model", model)
        names = _iter_type_names({key: model_cfg[key] for key in model_cfg if key not in _FEATURE_KEYS})
    return any(map(_ORIENTED_TYPE.search, names))


def _iter_class_names(model: nn.Module) -> Iterator[str]:
    for path, module in model.named_modules():
        if path.partition(".")[0] not in _FEATURE_KEYS:
            for component in (module, getattr(module, "bbox_coder", None)):
                yield from (base.__name__ for base in type(component).__mro__)


def _iter_type_names(cfg: Any) -> Iterator[str]:
    if isinstance(cfg, Mapping):
        module_type = cfg.get("type", "")
        yield getattr(module_type, "__name__", str(module_type))
        cfg = list(cfg.values())
    if isinstance(cfg, list | tuple):
        for value in cfg:
            yield from _iter_type_names(value)
