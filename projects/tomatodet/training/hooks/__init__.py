"""Training hooks."""

from tomatodet.training.hooks import checkpoint, ema, nominal_batch, runtime_info, setup

__all__ = ["checkpoint", "ema", "nominal_batch", "runtime_info", "setup"]
