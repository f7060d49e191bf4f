"""Parameter groups, mixed precision on any device, and gradient accumulation."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.device import get_device
from mmengine.optim import AmpOptimWrapper, DefaultOptimWrapperConstructor, OptimWrapper
from mmyolo.registry import OPTIM_WRAPPER_CONSTRUCTORS, OPTIM_WRAPPERS, OPTIMIZERS
from torch import nn

from tomatodet.models.precision import get_amp_dtype
from tomatodet.utils.errors import TomatodetError

PARAMWISE_KEYS = {
    *(f"{kind}_decay_mult" for kind in ("bias", "norm", "dwconv", "flat")),
    *("custom_keys", "bias_lr_mult", "dcn_offset_lr_mult", "bypass_duplicate"),
}


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class GroupedOptimWrapperConstructor(DefaultOptimWrapperConstructor):
    """The default constructor, but parameters with equal settings share a group, which fused steps need.

    `paramwise_cfg` is mmengine's, with `norm_decay_mult` and `bias_decay_mult` defaulting to 0. Unlike
    mmyolo's constructor, this one includes parameters that are not named `weight` or `bias`.
    """

    paramwise_cfg: dict[str, Any]

    def __call__(self, model: nn.Module) -> OptimWrapper:
        model = getattr(model, "module", model)
        names = {parameter: name for name, parameter in model.named_parameters()}
        custom_keys = self.paramwise_cfg.get("custom_keys", {})
        unused_keys = [key for key in self.paramwise_cfg if key not in PARAMWISE_KEYS]
        unused_keys += [key for key in custom_keys if not any(key in name for name in names.values())]
        if unused_keys:
            raise TomatodetError(f"optim_wrapper.paramwise_cfg: {unused_keys[0]!r} matches no parameter")
        self.paramwise_cfg = {"norm_decay_mult": 0, "bias_decay_mult": 0, **self.paramwise_cfg}
        single_groups: list[dict] = []
        self.add_params(single_groups, model)
        groups: dict[str, dict] = {}
        for settings in single_groups:
            [parameter] = settings.pop("params")
            settings["is_bias"] = names[parameter].rpartition(".")[2] == "bias"
            groups.setdefault(repr(settings), {**settings, "params": []})["params"].append(parameter)
        # Stored optimizer states depend on this order: weights, normalization scales, biases.
        ordered = sorted(groups.values(), key=lambda group: (group["is_bias"], "weight_decay" in group))
        optimizer = OPTIMIZERS.build({**self.optimizer_cfg, "params": ordered})
        return OPTIM_WRAPPERS.build(
            {"type": "OptimWrapper", **self.optim_wrapper_cfg, "optimizer": optimizer}
        )


@OPTIM_WRAPPERS.register_module()
class AutocastOptimWrapper(AmpOptimWrapper):
    """`AmpOptimWrapper` that accepts a CPU, never waits for the GPU, and saves accumulated gradients.

    Args:
        amp: Whether to use mixed precision.
        dtype: The autocast type, such as "bfloat16". By default the narrowest that the device supports.
        loss_scale: "dynamic", a constant, or the arguments of `GradScaler`. It applies to float16 only.
        **kwargs: `optimizer`, `accumulative_counts` and `clip_grad`, as for `OptimWrapper`.
    """

    def __init__(
        self,
        amp: bool = True,
        dtype: str | None = None,
        loss_scale: str | float | dict = "dynamic",
        **kwargs: Any,
    ) -> None:
        OptimWrapper.__init__(self, **kwargs)
        self.cast_dtype = getattr(torch, dtype) if dtype else get_amp_dtype()
        if not amp:
            self.cast_dtype = torch.float32
        self._scale_update_param = loss_scale if isinstance(loss_scale, float) else None
        scaler_kwargs = loss_scale if isinstance(loss_scale, dict) else {}
        if self._scale_update_param:
            scaler_kwargs = {"init_scale": loss_scale}
        is_float16 = self.cast_dtype == torch.float16
        self.loss_scaler = torch.amp.GradScaler(get_device(), enabled=is_float16, **scaler_kwargs)
        self.summed_counts: int | None = None  # batches per step, set by `NominalBatchHook`
        self.grad_norm: torch.Tensor | None = None  # of the latest step; it stays on the device
        self._pending_counts = 0

    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        enabled = self.cast_dtype != torch.float32
        # Without `no_sync`, every process holds the same accumulated gradients, so one checkpoint has all.
        with torch.autocast(get_device(), self.cast_dtype if enabled else None, enabled, cache_enabled=False):
            yield

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        super().backward(loss, **kwargs)
        self._pending_counts += 1

    def should_update(self) -> bool:
        if self.summed_counts is None:
            return super().should_update()
        return not 0 < self._pending_counts < self.summed_counts

    def step(self, **kwargs: Any) -> None:
        super().step(**kwargs)
        self._pending_counts = 0

    def _clip_grad(self) -> None:
        self.grad_norm = self.clip_func(self._get_parameters(), **self.clip_grad_kwargs)

    def state_dict(self) -> dict[str, Any]:
        gradients = [parameter.grad for parameter in self._get_parameters()]  # an epoch may end between steps
        return {**super().state_dict(), "pending_counts": self._pending_counts, "gradients": gradients}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state_dict = dict(state_dict)
        self._pending_counts = state_dict.pop("pending_counts", 0)
        for parameter, gradient in zip(self._get_parameters(), state_dict.pop("gradients", ()), strict=False):
            parameter.grad = None if gradient is None else torch.empty_like(parameter).copy_(gradient)
        if not state_dict.get("loss_scaler"):  # the run was saved in another precision
            state_dict.pop("loss_scaler", None)
        super().load_state_dict(state_dict)

    def _get_parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
