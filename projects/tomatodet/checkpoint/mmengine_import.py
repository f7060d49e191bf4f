"""The model card of a checkpoint that stock mmengine wrote, derived from its `meta` and its config."""

import ast
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch

from tomatodet.checkpoint.model_builder import to_builtin
from tomatodet.models.box_type import is_oriented
from tomatodet.structures.letterbox import STRIDE
from tomatodet.structures.model_card import ModelCard

DEFAULT_IMGSZ = 640
# Buffers that earlier OpenMMLab versions saved, and that no current model has.
_OBSOLETE_PREFIXES = ("data_preprocessor.", "ema_")


def parse_config_text(text: str) -> dict[str, Any]:
    """Parse mmengine's dump of a config without executing it. Non-literal assignments are skipped."""
    config = {}
    with suppress(SyntaxError, ValueError):
        for statement in ast.parse(text).body:
            match statement:
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    with suppress(ValueError, TypeError):
                        config[name] = ast.literal_eval(_DictCallRewriter().visit(value))
    return config


class _DictCallRewriter(ast.NodeTransformer):
    """Rewrites `dict(a=1)` and `dict({"a": 1})` as `{"a": 1}`, which `literal_eval` accepts."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        match node:
            case ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords):
                return ast.Dict(
                    [ast.Constant(item.arg) for item in keywords], [item.value for item in keywords]
                )
            case ast.Call(func=ast.Name(id="dict"), args=[ast.Dict() as literal], keywords=[]):
                return literal
        return node


def derive_card(name: str, meta: Mapping[str, Any], config: Mapping[str, Any] | None = None) -> ModelCard:
    """Build a card for a checkpoint that has none.

    Args:
        name: The card's name.
        meta: The checkpoint's `meta`, which may hold the classes and the config's text.
        config: The model's config; by default the one in `meta`.

    Returns:
        A card whose `classes` and `architecture` are empty if neither source has them.
    """
    config = config or parse_config_text(str(meta.get("cfg", "")))
    dataset_meta = {key.lower(): value for key, value in (meta.get("dataset_meta") or {}).items()}
    dataloader = config.get("test_dataloader") or config.get("val_dataloader")
    classes = (
        dataset_meta.get("classes") or meta.get("CLASSES") or next(_find_values(dataloader, "classes"), ())
    )
    architecture = to_builtin(config.get("model", {}))
    return ModelCard(
        name,
        (classes,) if isinstance(classes, str) else tuple(map(str, classes)),
        config.get("imgsz") or _get_input_size(dataloader),
        is_oriented(architecture),
        architecture,
    )


def clean_state_dict(state_dict: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Remove the `module.` prefix of distributed training, and obsolete buffers."""
    tensors = {key.removeprefix("module."): tensor for key, tensor in state_dict.items()}
    return {key: tensor for key, tensor in tensors.items() if not key.startswith(_OBSOLETE_PREFIXES)}


def _get_input_size(dataloader: Any) -> int:
    """The long side that the test pipeline's first resize gives a 4:3 image."""
    match next(_find_values(dataloader, "scale"), None):
        case int(size):
            return size
        case [int(), int()] as scale:
            return round(min(max(scale), min(scale) * 4 / 3) / STRIDE) * STRIDE
    return DEFAULT_IMGSZ


def _find_values(value: Any, key: str) -> Iterator[Any]:
    """Every value under `key` in nested dicts and lists, depth first."""
    if isinstance(value, Mapping):
        if value.get(key) is not None:
            yield value[key]
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _find_values(item, key)
