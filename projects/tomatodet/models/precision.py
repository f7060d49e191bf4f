"""The dtype and memory layout that train fastest on the current device."""

import torch
from mmengine.device import get_device
from torch import nn


def get_amp_dtype() -> torch.dtype:
    """Return the narrowest dtype that the device supports natively; emulated bfloat16 is slow."""
    if get_device() == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    has_bfloat16 = get_device() == "cpu" and (
        torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    )
    return torch.bfloat16 if has_bfloat16 else torch.float32


def _convert_input_layout(_module: nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    return inputs[0].contiguous(memory_format=torch.channels_last)


def optimize_for_training(model: nn.Module) -> None:
    """Convert a detector to channels-last and, on a CPU, to the compiled kernels. Weights are unchanged."""
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    model.get_submodule("backbone").register_forward_pre_hook(_convert_input_layout)
    if get_device() == "cpu":
        from tomatodet.models.kernels.modules import replace_convolutions  # numba is slow to import

        replace_convolutions(model)
