"""Muon (Jordan et al., 2024) for convolutions, with AdamW for the remaining parameters."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from mmengine.device import get_device
from mmyolo.registry import OPTIMIZERS
from torch import Tensor

from tomatodet.models.cuda_graph import capture_cuda_graph
from tomatodet.models.precision import get_amp_dtype

NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)


def orthogonalize_matrices(matrices: Tensor, steps: int = 5) -> Tensor:
    """Move every singular value of (B, M, N) `matrices` towards 1 with `steps` Newton-Schulz iterations."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
    x = x.to(torch.bfloat16 if get_amp_dtype() == torch.bfloat16 else torch.float32)
    gram = x @ x.mT
    # Wide matrices are cheaper to iterate through their Gram matrix, for which bfloat16 is too coarse.
    if x.dtype == torch.float32 and x.shape[2] > 1.5 * x.shape[1]:
        product = factor = _compute_step_factor(gram)
        for _ in range(steps - 1):
            gram = factor @ gram @ factor
            factor = _compute_step_factor(gram)
            product = factor @ product
        x = product @ x
    else:
        for step in range(steps):
            x = _compute_step_factor(x @ x.mT if step else gram) @ x
    return (x.mT if is_tall else x).to(matrices.dtype)


def _compute_step_factor(gram: Tensor) -> Tensor:
    """Return the matrix by which one Newton-Schulz iteration multiplies."""
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    factor = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
    factor.diagonal(dim1=1, dim2=2).add_(linear)
    return factor


def _is_muon_parameter(parameter: Tensor) -> bool:
    """False for depthwise filters, the RGB stem, narrow output layers, biases and scales."""
    return parameter.ndim > 1 and min(parameter.shape[:2]) >= 8


def _compute_muon_updates(*directions: Tensor) -> list[Tensor]:
    """Orthogonalize each direction, and scale it to the typical RMS of an AdamW update."""
    indices_by_shape = defaultdict(list)
    for index, direction in enumerate(directions):
        indices_by_shape[direction.shape].append(index)
    updates = list(directions)
    for indices in indices_by_shape.values():
        stacked = torch.stack([directions[index].movedim(1, -1) for index in indices])
        matrices = orthogonalize_matrices(stacked.flatten(2))
        scaled = (matrices * (0.2 * max(matrices.shape[1:]) ** 0.5)).contiguous().view(stacked.shape)
        for index, update in zip(indices, scaled.movedim(-1, 2), strict=True):
            updates[index] = update
    return updates


@OPTIMIZERS.register_module()
class MuonAdamW(torch.optim.AdamW):
    """Muon's updates are scaled to the size of AdamW's, so one `lr` and one `weight_decay` serve both.

    Args:
        params: Parameters or parameter groups.
        muon_momentum: The Nesterov momentum of the parameters that Muon updates.
        **adamw_kwargs: The arguments of `torch.optim.AdamW`.
    """

    def __init__(self, params: Iterable[Any], muon_momentum: float = 0.9, **adamw_kwargs: Any) -> None:
        # On a GPU, fused AdamW would skip float16's overflowed steps itself, while Muon would apply them.
        super().__init__(params, **{"fused" if get_device() == "cpu" else "foreach": True, **adamw_kwargs})
        self.muon_momentum = muon_momentum
        self._cuda_graphs: dict[tuple[int, ...], Callable[..., Sequence[Tensor]]] = {}

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            parameters = [p for p in group["params"] if p.grad is not None and _is_muon_parameter(p)]
            if parameters:
                updates = self._compute_updates(parameters)
                torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
                torch._foreach_sub_(parameters, updates, alpha=group["lr"])
        super().step()

    def _compute_updates(self, parameters: list[Tensor]) -> list[Tensor]:
        directions: list[Any] = [parameter.grad for parameter in parameters]
        for parameter in parameters:
            parameter.grad = None  # AdamW skips parameters without a gradient
            if "velocity" not in self.state[parameter]:
                self.state[parameter].update(velocity=torch.zeros_like(parameter), step=torch.tensor(0.0))
        velocities = [self.state[parameter]["velocity"] for parameter in parameters]
        torch._foreach_lerp_(velocities, directions, 1 - self.muon_momentum)
        torch._foreach_lerp_(directions, velocities, self.muon_momentum)
        if not parameters[0].is_cuda:
            return _compute_muon_updates(*directions)
        if (key := tuple(map(id, parameters))) not in self._cuda_graphs:
            self._cuda_graphs[key] = capture_cuda_graph(_compute_muon_updates, *directions)
        return list(self._cuda_graphs[key](*directions))
