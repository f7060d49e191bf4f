"""A model's cost: parameters, operations, and the latency from a decoded image to its detections."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tomatodet.backends.onnx_model import is_checkpoint
from tomatodet.checkpoint import zoo
from tomatodet.data.image_io import read_image
from tomatodet.data.synthetic import render_scene
from tomatodet.inference.detector import Detector
from tomatodet.stack import prepare
from tomatodet.structures.letterbox import get_input_shape, letterbox

if TYPE_CHECKING:
    from torch import nn

_WARM_UP_RUNS = 5


@dataclass(frozen=True)
class Profile:
    """Times are medians. `parameters` and `gflops` are None for an exported file."""

    parameters: int | None
    gflops: float | None
    imgsz: int
    backend: str
    preprocess_ms: float
    network_ms: float
    postprocess_ms: float

    @property
    def latency_ms(self) -> float:
        return self.preprocess_ms + self.network_ms + self.postprocess_ms

    def __str__(self) -> str:
        size = ""
        if self.gflops:
            size = f"{self.parameters:,} parameters, {self.gflops:.2f} GFLOPs at {self.imgsz}x{self.imgsz}\n"
        return (
            f"{size}{self.latency_ms:.2f} ms on {self.backend}: preprocessing {self.preprocess_ms:.2f}, "
            f"network {self.network_ms:.2f}, postprocessing {self.postprocess_ms:.2f}"
        )


def count_gflops(model: "nn.Module", imgsz: int) -> float:
    """Return twice the convolutions' multiply-accumulates on a square input, in 1e9, as the papers count."""
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    from tomatodet.models.deploy_form import convert_to_deploy

    prepare()
    from mmdet.structures import DetDataSample

    shape = get_input_shape(imgsz, imgsz, imgsz)
    sample = DetDataSample(metainfo={"img_shape": shape, "pad_shape": shape, "batch_input_shape": shape})
    deployed = convert_to_deploy(model)
    for block in deployed.modules():
        if hasattr(block, "switch_to_counting"):  # its fastest form multiplies by zeros
            block.switch_to_counting()
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        deployed(torch.zeros(1, 3, *shape), [sample], mode="tensor")
    return sum(count for op, count in counter.get_flop_counts()["Global"].items() if "conv" in str(op)) / 1e9


def profile(
    weights: str | Path,
    imgsz: int | None = None,
    config: str | Path | None = None,
    *,
    photo: str | Path | None = None,
    backend: str | None = None,
    runs: int = 30,
) -> Profile:
    """Measure a model's size and its latency on one image, without tiling.

    Args:
        weights, imgsz, config, backend: As for `Detector`.
        photo: The image file; by default a generated 640x480 scene.
        runs: The number of timed runs, after a warm-up.
    """
    detector = Detector(weights, imgsz=imgsz, backend=backend, config=config)
    image = render_scene(0).image if photo is None else read_image(photo)
    timestamps = [_time_stages(detector, image) for _ in range(_WARM_UP_RUNS + runs)]
    stage_times_ms = (1000 * np.median(np.diff(timestamps[_WARM_UP_RUNS:]), 0)).tolist()

    parameter_count = gflops = None
    if is_checkpoint(checkpoint := zoo.resolve_checkpoint(weights)):
        from tomatodet.checkpoint.io import load_model

        model, _ = load_model(checkpoint, config)
        parameter_count = sum(parameter.numel() for parameter in model.parameters())
        gflops = count_gflops(model, detector.imgsz)
    return Profile(parameter_count, gflops, detector.imgsz, detector.backend.name, *stage_times_ms)


def _time_stages(detector: Detector, image: np.ndarray) -> tuple[float, float, float, float]:
    """Return the clock at the start, and after preprocessing, the network and postprocessing."""
    start = time.perf_counter()
    network_input, _ = letterbox(image, detector.imgsz)
    preprocessed = time.perf_counter()
    anchors = detector.backend(network_input, detector.conf)
    inferred = time.perf_counter()
    detector.postprocess(anchors, image, detector.imgsz, detector.conf)
    return start, preprocessed, inferred, time.perf_counter()
