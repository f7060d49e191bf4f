"""A checkpoint as one ONNX model, verified against torch. torch is imported only to convert one."""

import hashlib
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tomatodet.backends import create_runtime_backend
from tomatodet.backends.onnx_model import OnnxModel, attach_model_card
from tomatodet.checkpoint.zoo import compute_file_digest
from tomatodet.structures.model_card import ModelCard
from tomatodet.utils.cache import load_or_create
from tomatodet.utils.errors import TomatodetError

if TYPE_CHECKING:
    from torch import nn

# Shapes other than the traced one reveal a size that was frozen into the graph.
VERIFICATION_SHAPES = ((224, 352), (288, 128))
SCORE_TOLERANCE, BOX_TOLERANCE, MIN_AGREEING_FRACTION = 2e-3, 0.25, 0.95
# Every package whose code affects a converted file: its graph, its card or its metadata.
GRAPH_PACKAGES = (
    "afbf_yolo",
    "sn_yolo",
    *(f"tomatodet.{name}" for name in ("backends", "checkpoint", "deploy", "models", "structures")),
)


class NotExportable(TomatodetError):
    """The model runs in torch, but its graph does not, or gives other results."""


@dataclass(frozen=True)
class Difference:
    """The largest difference at any anchor between the graph and the torch model, both in float32."""

    score: float
    box: float  # pixels, or radians for an angle

    def __str__(self) -> str:
        return f"scores by at most {self.score:.1e}, boxes by at most {self.box:.1e} px"


def convert_to_onnx(model: "nn.Module", card: ModelCard, source: object) -> tuple[OnnxModel, Difference]:
    """Trace a detector in float32, and verify the graph against it.

    Args:
        model: The detector, on the CPU in eval mode.
        card: Its card.
        source: The file to name in error messages.

    Raises:
        NotExportable: The model has another head than ours, cannot be traced, or its graph disagrees.
    """
    from tomatodet.backends.torch_backend import TorchBackend, has_task_aligned_head
    from tomatodet.data.synthetic import render_scene
    from tomatodet.deploy.onnx_graph import trace_model

    if not all(tensor.isfinite().all() for tensor in model.state_dict().values()):
        raise TomatodetError(f"{source} is damaged: some of its weights are not finite")
    if not has_task_aligned_head(model):
        raise NotExportable(f"{source} cannot be exported: its `bbox_head` is not a TaskAlignedHead")
    scene = render_scene(0, 384, 288).image
    try:
        file = attach_model_card(trace_model(model), card, source)
        backends = create_runtime_backend(file, "onnxruntime"), TorchBackend(model, card)
        errors = []
        for height, width in VERIFICATION_SHAPES:
            image = np.ascontiguousarray(scene[:height, :width])
            outputs = zip(*(backend(image, -1) for backend in backends), strict=True)
            errors.append([np.abs(actual - expected).max(1) for actual, expected in outputs])
    except Exception as error:  # third-party modules, the exporter and the runtime raise any exception type
        cause = (str(error).strip() or repr(error)).splitlines()[0]
        raise NotExportable(f"{source} cannot be exported: {cause}") from error
    box_errors, score_errors = np.hstack(errors)
    difference = Difference(float(score_errors.max()), float(box_errors.max()))
    # A barely trained network amplifies rounding errors at a few anchors; a wrong graph is wrong at many.
    if np.mean((score_errors <= SCORE_TOLERANCE) & (box_errors <= BOX_TOLERANCE)) < MIN_AGREEING_FRACTION:
        raise NotExportable(f"{source} cannot be exported: its graph differs from torch in {difference}")
    return file, difference


def load_or_convert_onnx(checkpoint: Path, config: str | Path | None = None) -> OnnxModel:
    """Return a checkpoint's ONNX model, from the cache if the same code has converted the same file.

    Args:
        checkpoint: Any file that `load_model` reads.
        config: Its config. It may import code whose changes no digest covers, so it disables the cache.
    """

    def convert_checkpoint() -> bytes:
        from tomatodet.checkpoint.io import load_model

        return convert_to_onnx(*load_model(checkpoint, config), checkpoint)[0].content

    if config:
        return OnnxModel(convert_checkpoint(), str(checkpoint))
    # An imported checkpoint's card takes its name from the file's.
    key = ("graph", checkpoint.stem, compute_file_digest(checkpoint), compute_code_digest())
    return OnnxModel(load_or_create(key, convert_checkpoint), str(checkpoint))


def compute_code_digest() -> str:
    """Return the SHA-256 of the sources of `GRAPH_PACKAGES`, without importing the detectors."""
    directories = [
        Path(spec.origin).parent for spec in map(find_spec, GRAPH_PACKAGES) if spec and spec.origin
    ]
    sources = sorted(path for directory in directories for path in directory.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
