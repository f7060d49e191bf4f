"""The optimizer, its wrapper and constructor, and the parameter scheduler."""

from tomatodet.training.optimizers import muon, optim_wrapper, scheduler

__all__ = ["muon", "optim_wrapper", "scheduler"]
