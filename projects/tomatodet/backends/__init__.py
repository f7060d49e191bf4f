"""The `Backend` protocol, and the choice among the ONNX runtimes. Importing it does not import torch."""

import ctypes
import platform
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Protocol

import numpy as np

from tomatodet.backends.onnx_backend import Anchors
from tomatodet.backends.onnx_model import OnnxModel
from tomatodet.structures.model_card import ModelCard
from tomatodet.utils.errors import TomatodetError

BACKENDS = ("openvino", "onnxruntime", "torch")


class Backend(Protocol):
    """Runs a network. It is thread-safe and picklable.

    Attributes:
        name: One of `BACKENDS`.
        card: The model's card.
        batch_size: The number of images that `run_batch` runs at once.
        nms: A replacement for `structures.nms.nms` that runs on the back end's device, or None.
    """

    name: str
    card: ModelCard
    batch_size: int
    nms: Callable[..., np.ndarray] | None

    def __call__(self, image: np.ndarray, min_score: float) -> Anchors:
        """Run the network on one image.

        Args:
            image: (H, W, 3) BGR uint8, as `letterbox` returns it.
            min_score: Every anchor whose class scores sum to more is returned. Others may be too.

        Returns:
            (N, 4) horizontal or (N, 5) oriented boxes in input pixels, and (N, classes) scores.
        """

    def run_batch(self, images: Sequence[np.ndarray], min_score: float) -> list[Anchors]:
        """Return what `__call__` does for each of any number of images, of any shapes."""


def get_cpu_backend_name() -> str:
    """Return `openvino` on x86 and `onnxruntime` elsewhere, unless only the other is installed."""
    if platform.machine().lower() in ("x86_64", "amd64"):
        return "openvino" if find_spec("openvino") else "onnxruntime"
    return "onnxruntime" if find_spec("onnxruntime") or not find_spec("openvino") else "openvino"


def has_cuda() -> bool:
    """Return whether torch can use CUDA. torch is imported only if the NVIDIA driver initializes."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if platform.system() == "Windows" else "libcuda.so.1")
    except OSError:
        return False
    if driver.cuInit(0) or not find_spec("torch"):
        return False
    import torch

    return torch.cuda.is_available()


def create_runtime_backend(file: OnnxModel, name: str | None = None) -> Backend:
    """Open an ONNX model on `openvino` or `onnxruntime`; by default on `get_cpu_backend_name`'s."""
    name = name or get_cpu_backend_name()
    if not find_spec(name):
        raise TomatodetError(f"the {name} back end is not installed: pip install {name}")
    if name == "openvino":
        from tomatodet.backends.openvino_backend import OpenVinoBackend

        return OpenVinoBackend(file)
    from tomatodet.backends.onnxruntime_backend import OnnxRuntimeBackend

    return OnnxRuntimeBackend(file)
