"""`tomatodet export`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from tomatodet.backends import Backend, create_runtime_backend
from tomatodet.backends.onnx_model import OnnxModel, is_checkpoint
from tomatodet.checkpoint import zoo
from tomatodet.deploy.onnx_export import Difference, convert_to_onnx
from tomatodet.deploy.validation_set import ValidationSet, read_calibration_images
from tomatodet.evaluation.metrics import EVALUATION_CONF, EvaluationResult, compute_metrics
from tomatodet.inference.detector import Detector
from tomatodet.stack.dependencies import explain_import_errors
from tomatodet.structures.detections import Detections
from tomatodet.structures.letterbox import check_input_size
from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.fileio import atomic_path
from tomatodet.utils.progress import track_progress

if TYPE_CHECKING:
    from tomatodet.deploy.quantization import Int8Result


@dataclass(frozen=True)
class ExportResult:
    """The written file, its float32 difference from torch, and with `int8` its scores before and after."""

    path: Path
    difference: Difference
    int8: "Int8Result | None"


@explain_import_errors()
def export(
    weights: str | Path,
    out: str | Path,
    *,
    imgsz: int | None = None,
    int8: bool = False,
    data: str | Path | None = None,
    config: str | Path | None = None,
) -> ExportResult:
    """Write a model as an ONNX file that carries its classes and preprocessing.

    Args:
        weights: A zoo name or a checkpoint.
        out: The `.onnx` file to write.
        imgsz: The input size to store, in pixels; by default the checkpoint's.
        int8: Quantize, calibrating on the training images of `data` and scoring on its val images.
        data: A dataset directory, for `int8`.
        config: The config of a checkpoint that has third-party modules or stores no architecture.
    """
    out, checkpoint = Path(out), zoo.resolve_checkpoint(weights)
    check_input_size("`imgsz`", imgsz)
    if not is_checkpoint(checkpoint):
        raise TomatodetError(f"{weights} is not a checkpoint: export takes a zoo name, a .pth or a .pt file")
    if out.suffix.lower() != ".onnx" or out.is_dir() or out.resolve() == checkpoint.resolve():
        raise TomatodetError(f"`out` must name the .onnx file to write, not {out}")
    if int8 != (data is not None):
        raise TomatodetError("`int8` and `data` go together: INT8 is calibrated and scored on a dataset")

    from tomatodet.backends.torch_backend import TorchBackend
    from tomatodet.checkpoint.io import load_model

    model, card = load_model(checkpoint, config)
    card = replace(card, imgsz=imgsz or card.imgsz)
    validation_sets = [] if data is None else [ValidationSet.read(data, card)]
    file, difference = convert_to_onnx(model, card, checkpoint)
    int8_result = None
    if int8:
        baseline = score_backend(TorchBackend(model, card), validation_sets)
        int8_result = quantize_on_datasets(file, validation_sets, baseline)
        file = int8_result.file
    with atomic_path(out) as temporary_path:
        temporary_path.write_bytes(file.content)
    return ExportResult(out, difference, int8_result)


def detect_samples(detector: Detector, validation_set: ValidationSet) -> list[Detections]:
    """Return the detections of each val image of a set."""
    results = detector.stream((sample.path for sample in validation_set.samples), strict=True)
    return list(track_progress(results, f"Scoring {validation_set.name}", len(validation_set.samples)))


def score_backend(backend: Backend, validation_sets: Sequence[ValidationSet]) -> list[EvaluationResult]:
    """Score a model on each annotated set, as `tomatodet test` does."""
    detector = Detector(backend, EVALUATION_CONF, all_classes=True)
    return [
        compute_metrics(
            subset.samples, subset.mapping.data_classes, detect_samples(detector, subset), subset.mapping
        )
        for subset in validation_sets
    ]


def quantize_on_datasets(
    file: OnnxModel, validation_sets: Sequence[ValidationSet], baseline: Sequence[EvaluationResult]
) -> "Int8Result":
    """Calibrate and score `quantize_model`'s candidates on annotated sets, with float32 scores `baseline`."""
    from tomatodet.deploy.quantization import quantize_model

    return quantize_model(
        file,
        read_calibration_images(validation_sets, file.card.imgsz),
        lambda candidate: score_backend(create_runtime_backend(candidate), validation_sets),
        baseline,
    )
