"""Adding a trained model to a zoo: `tools/publish_model.py`."""

import io
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx
import torch

from tomatodet.apis.export import detect_samples, quantize_on_datasets, score_backend
from tomatodet.backends import create_runtime_backend
from tomatodet.backends.onnx_model import OnnxModel, attach_model_card
from tomatodet.backends.torch_backend import TorchBackend
from tomatodet.checkpoint import zoo
from tomatodet.checkpoint.io import load_model, save_checkpoint
from tomatodet.checkpoint.licenses import resolve_licenses
from tomatodet.deploy import quantization
from tomatodet.deploy.graph_passes import compress_graph
from tomatodet.deploy.onnx_export import convert_to_onnx
from tomatodet.deploy.threshold import THRESHOLDS, OperatingPoint, choose_threshold
from tomatodet.deploy.validation_set import ValidationSet
from tomatodet.evaluation.metrics import METRICS, EvaluationResult
from tomatodet.inference.detector import Detector
from tomatodet.structures.letterbox import check_input_size
from tomatodet.structures.model_card import ModelCard
from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.logging import logger


def publish_model(
    checkpoint: str | Path,
    name: str,
    data: Sequence[str | Path],
    zoo_directory: str | Path,
    *,
    licence: str,
    training_data: str | None = None,
    config: str | None = None,
    notes: str | None = None,
    imgsz: int | None = None,
    int8: bool = True,
    max_negative_fraction: float | None = None,
) -> zoo.ZooModel:
    """Add a float16 checkpoint and its ONNX file to a zoo, replacing a model of the same name.

    Args:
        checkpoint: The trained weights.
        name: The model's name in the zoo.
        data: Datasets. Each annotated one is calibrated on and scored. The threshold is chosen on all their
            val images, those of sets without annotations included.
        zoo_directory: The zoo, which is created if necessary.
        licence: The weights' license. It may not contradict those of their ancestors.
        training_data: The datasets' names and credits, for the record.
        config: The training config, for the record.
        notes: What users of the model should know.
        imgsz: The input size to store, in pixels; by default the checkpoint's.
        int8: Make the ONNX file INT8 if that costs at most `MAX_MAP50_LOSS`.
        max_negative_fraction: Raise the threshold until at most this fraction of the val images without
            annotations have a detection.
    """
    zoo.check_model_name(name)
    check_input_size("`imgsz`", imgsz)
    if max_negative_fraction is not None and not 0 <= max_negative_fraction <= 1:
        raise TomatodetError(f"`max_negative_fraction` must be from 0 to 1, not {max_negative_fraction}")
    zoo.read_metafile(Path(zoo_directory))  # a damaged metafile is refused before the slow steps
    model, card = load_model(checkpoint)
    licenses = resolve_licenses(licence, card.licenses)
    all_sets = [ValidationSet.read(data_root, card) for data_root in data]
    annotated_sets = [validation_set for validation_set in all_sets if validation_set.is_annotated]
    if not annotated_sets:
        raise TomatodetError("`data` must include a dataset whose val images have annotations")
    # The recorded split names the owner's files, and is of no use to others.
    card = replace(card, name=name, imgsz=imgsz or card.imgsz, split=None, licenses=licenses)
    state_dict = {key: _to_storage_precision(tensor) for key, tensor in model.state_dict().items()}
    model.load_state_dict(state_dict)

    file, _ = convert_to_onnx(model, card, checkpoint)
    before = score_backend(TorchBackend(model, card), annotated_sets)
    int8_result = quantize_on_datasets(file, annotated_sets, before) if int8 else None
    if int8_result and int8_result.loss <= quantization.MAX_MAP50_LOSS:
        file, after, precision = int8_result.file, int8_result.after, "INT8"
    else:
        logger.info("The ONNX file keeps float16 weights.")
        file, precision = _compress_model(file), "float16"
        after = score_backend(create_runtime_backend(file), annotated_sets)

    detector = Detector(create_runtime_backend(file), float(THRESHOLDS[0]))
    detections = [detect_samples(detector, validation_set) for validation_set in all_sets]
    operating_point = choose_threshold(all_sets, detections, max_negative_fraction)
    card = replace(card, conf=operating_point.conf)

    metadata = {
        "Parameters": sum(tensor.numel() for tensor in model.parameters()),
        "Boxes": "oriented" if card.oriented else "upright",
        "Classes": list(card.classes),
        "Input Size": card.imgsz,
        "Confidence": card.conf,
        "At Confidence": _describe_operating_point(operating_point),
        "ONNX Precision": precision,
        "Training Data": training_data,
        "Licence": " and ".join(licenses),
        "Notes": notes,
    }
    entry = {
        "Name": name,
        "Config": config,
        "Metadata": {key: value for key, value in metadata.items() if value is not None},
        "Results": [_describe_result(*scores) for scores in zip(annotated_sets, before, after, strict=True)],
    }
    return zoo.add_model(
        Path(zoo_directory),
        entry,
        _serialize_checkpoint(state_dict, card),
        attach_model_card(onnx.load_from_string(file.content), card, checkpoint).content,
        keep=Path(checkpoint),
    )


def _to_storage_precision(tensor: torch.Tensor) -> torch.Tensor:
    """Convert weights to float16. Vectors, such as a norm's variances, are small and may not fit it."""
    return tensor.half() if tensor.is_floating_point() and tensor.ndim > 1 else tensor


def _serialize_checkpoint(state_dict: dict[str, torch.Tensor], card: ModelCard) -> bytes:
    """Return a deflated checkpoint, a tenth smaller. torch reads such archives but does not write them."""
    deflated = io.BytesIO()
    with TemporaryDirectory() as directory:
        save_checkpoint(path := Path(directory, "model.pth"), state_dict, card)
        with zipfile.ZipFile(path) as source, zipfile.ZipFile(deflated, "w") as target:
            for member in source.namelist():
                target.writestr(zipfile.ZipInfo(member), source.read(member), zipfile.ZIP_DEFLATED)
    return deflated.getvalue()


def _compress_model(file: OnnxModel) -> OnnxModel:
    model = onnx.load_from_string(file.content)
    compress_graph(model.graph)
    return attach_model_card(model, file.card, file.source)


def _describe_operating_point(point: OperatingPoint) -> dict[str, float]:
    values = {"P": point.precision, "R": point.recall, "F1": point.f1}
    if point.negative_fraction is not None:
        values["Negative images with a detection"] = point.negative_fraction
    return {key: round(value, 4) for key, value in values.items()}


def _describe_result(
    validation_set: ValidationSet, before: EvaluationResult, after: EvaluationResult
) -> dict[str, Any]:
    metrics = {title: getattr(after, key) for key, title in METRICS.items()}
    metrics |= {f"AP50 {name}": class_metrics["map50"] for name, class_metrics in after.per_class.items()}
    metrics["mAP50 in float32 torch"] = before.map50
    return {
        "Task": "Object Detection",
        "Dataset": validation_set.name,
        "Images": len(validation_set.samples),
        "Metrics": {title: round(float(value), 4) for title, value in metrics.items()},
    }
