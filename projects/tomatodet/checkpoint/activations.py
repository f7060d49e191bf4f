"""Matching a config's activations to stored weights. They have no tensors, so a mismatch would load."""

from collections.abc import Mapping
from typing import Any

from tomatodet.checkpoint.model_builder import check_architecture
from tomatodet.utils.errors import TomatodetError

DEFAULT_ACTIVATIONS = {"act_cfg": "SiLU", "stem_act_cfg": "ReLU6"}


def inherit_activations(
    architecture: dict, stored: Mapping[str, Any], source: object, key: str = "model"
) -> None:
    """Copy each stored activation that `architecture` leaves unset, in place, and refuse one that differs.

    Args:
        architecture: The `model` of a config.
        stored: The architecture in the weights' card.
        source: The weights, to name in error messages.
        key: The dotted key of `architecture`, for error messages.
    """
    for name, default in DEFAULT_ACTIVATIONS.items() if stored else ():
        if name in stored and name not in architecture:
            check_architecture(stored[name], source)
            architecture[name] = stored[name]
        elif name in architecture:
            configured = _get_type_name(architecture[name])
            trained = _get_type_name(stored[name]) if name in stored else default
            if configured != trained:
                raise TomatodetError(f"{key}.{name} is {configured}, but {source} was trained with {trained}")
    for name, module in architecture.items():
        if isinstance(module, dict) and isinstance(stored.get(name), Mapping):
            inherit_activations(module, stored[name], source, f"{key}.{name}")


def _get_type_name(activation: Any) -> str:
    return str(activation.get("type") if isinstance(activation, Mapping) else activation).rpartition(".")[2]
