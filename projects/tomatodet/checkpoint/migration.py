"""Reading files of earlier weights formats. Importing this module does not import torch.

Format 1 checkpoints are `{"card", "state_dict", "training"}`, and their cards have no `licenses`. Format 1
ONNX graphs compare `min_score` with an anchor's best class score, where format 2 compares the sum.
"""

from typing import Any

from tomatodet.structures.model_card import FORMAT_VERSION, ModelCard

CARD_KEY = "tomatodet"  # in a checkpoint's `meta`, and in an ONNX file's metadata

FORMAT_1_ZOO_LICENSE = "CC BY-NC-SA 4.0"
# A sample of the 547 hashes in `trained_on` of every format 1 zoo model. Descendants inherit all of them.
FORMAT_1_ZOO_HASHES = (
    "81c77f79c9c734bcd262a5c7f00902e3657815a1f392a43e07fd0dc3edcbf90d",
    "971f978f9dc436087b449bdf7827d8042780590aa6af4d0f134f241e7d1db05c",
    "abfcd917d600f11fd92916cbf1e80495dd4df0f2c1465794647b65fe9f198327",
    "bcf50b9c31e1965cccedd2479f0e66d818e1726a84666d1813569e1291bc64a2",
    "d36b3cd62cbfc2650cd6dd69f78d819eca6d6e912142b2d99e9745edf3c9b327",
    "ee2c7e9b289cfd0e79955d0cbf11cb048dae72cbe565dd2e66d08c6c3a82626a",
)


def read_card(fields: Any, source: object) -> ModelCard:
    """Validate a stored card of any format.

    Args:
        fields: The stored card.
        source: The file to name in error messages.
    """
    if not isinstance(fields, dict) or fields.get("format_version") != 1:
        return ModelCard.from_dict(fields, source)
    card = ModelCard.from_dict({**fields, "format_version": FORMAT_VERSION}, source)
    if set(card.trained_on).issuperset(FORMAT_1_ZOO_HASHES):
        card.licenses.append(FORMAT_1_ZOO_LICENSE)
    return card


def is_format_1_checkpoint(content: dict[str, Any]) -> bool:
    """Whether a loaded checkpoint has the top-level keys of format 1."""
    return "card" in content and "meta" not in content


def get_min_score_factor(fields: dict[str, Any]) -> float:
    """The factor on `min_score` with which an ONNX graph returns every anchor whose score sum exceeds it.

    Args:
        fields: The graph's stored card, already validated.
    """
    return 1 / len(fields["classes"]) if fields["format_version"] == 1 else 1.0


RUN_STATE_KEY = "tomatodet_run"  # the top-level key of a run's history and settings
# Dotted config keys in a format 1 run's `choices`, and their present names.
_FORMAT_1_CONFIG_KEYS = {
    "default_hooks.param_scheduler.min_warmup_batches": "param_scheduler.min_warmup_iters",
    "default_hooks.param_scheduler.level_share": "param_scheduler.hold_fraction",
    "default_hooks.param_scheduler.final_lr_share": "param_scheduler.final_lr_factor",
    "default_hooks.param_scheduler.nominal_batch": "default_hooks.nominal_batch.batch_size",
    "default_hooks.checkpoint.patience": "default_hooks.best_and_last.early_stop_epochs",
}


def migrate_training_state(training: dict[str, Any], state_dict: dict[str, Any]) -> dict[str, Any]:
    """Convert a format 1 training state to mmengine's layout. Any other is returned as it is.

    Args:
        training: `Checkpoint.training`.
        state_dict: The checkpoint's averaged weights.
    """
    if "meta" in training:
        return training
    import torch

    optimizer, history, choices = training["optimizer"], training["history"], training["choices"]
    pending_batches, step_count = optimizer["counts"]
    overrides = {
        _FORMAT_1_CONFIG_KEYS.get(key, key).replace(
            "default_hooks.param_scheduler.", "param_scheduler."
        ): value
        for key, value in choices.items()
    }
    scores = [(0.1 * row["map50"] + 0.9 * row["map50_95"], row["epoch"]) for row in history if "map50" in row]
    # As `EMAHook` stores it: `state_dict` holds the average, and this the weights that are trained.
    ema_state_dict = {f"module.{key}": training["weights"][key] for key in state_dict}
    return {
        "meta": {"epoch": len(history), "seed": choices["randomness.seed"]},
        "ema_state_dict": {**ema_state_dict, "steps": torch.tensor(step_count)},
        "optimizer": {
            **optimizer["optimizer"],
            "loss_scaler": optimizer["scaler"],
            "pending_counts": pending_batches,
            "gradients": optimizer["gradients"],
        },
        RUN_STATE_KEY: {
            "history": history,
            "best": dict(zip(("fitness", "epoch"), max(scores), strict=True)) if scores else None,
            "overrides": overrides,
            "settings": {
                key: choices[key] for key in ("imgsz", "train_dataloader.batch_size", "randomness.seed")
            },
            "start": None if choices["load_from"].lower() == "none" else choices["load_from"],
        },
    }
