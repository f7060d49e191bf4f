"""OpenVINO on the CPU, in bfloat16 and INT8 where the CPU and the file support them."""

import io
import threading
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tomatodet.backends import fast_silu
from tomatodet.backends.onnx_backend import Anchors, OnnxBackend
from tomatodet.backends.onnx_model import OnnxModel
from tomatodet.backends.runtime_imports import import_openvino
from tomatodet.utils.cache import load_or_create
from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.parallel import get_worker_count, is_worker_thread

# A graph compiled for one input shape is the fastest, but costs time and memory. Further shapes share one.
MAX_FIXED_SHAPES = 4
REFERENCE_SHAPE = (1, 480, 640, 3)


class Variant(NamedTuple):
    """What a graph is compiled for."""

    shape: tuple[int, ...] | None  # of the input; None for any
    stream_count: int  # concurrent requests


class OpenVinoBackend(OnnxBackend):
    """Compiles the graph on first use of each `Variant`, and caches the result on disk."""

    name = "openvino"

    def __init__(self, file: OnnxModel) -> None:
        super().__init__(file)
        self._openvino = import_openvino()
        self._core = self._openvino.Core()
        # The binding initializes NumPy on first use, and deadlocks if two threads do so at once.
        _ = self._openvino.Tensor(self._openvino.Type.f32, [1]).data
        self._lock = threading.Lock()
        self._fixed_shapes: set[tuple[int, ...]] = set()
        self._compiled: dict[Variant, Any] = {}
        self._idle_requests: dict[Variant, list[Any]] = {}

    def _run_graph(self, image: np.ndarray, min_score: np.ndarray) -> Anchors:
        with self._lock:
            if len(self._fixed_shapes) < MAX_FIXED_SHAPES:
                self._fixed_shapes.add(image.shape)
            variant = Variant(
                image.shape if image.shape in self._fixed_shapes else None,
                get_worker_count() if is_worker_thread() else 1,
            )
            if variant not in self._compiled:
                self._compiled[variant] = self._compile(variant)
            idle_requests = self._idle_requests.setdefault(variant, [])
            request = idle_requests.pop() if idle_requests else self._compiled[variant].create_infer_request()
        image_tensor = request.get_input_tensor(0)
        image_tensor.shape = image.shape
        image_tensor.data[:] = image
        request.get_input_tensor(1).data[:] = min_score
        boxes, scores = request.infer().to_tuple()
        idle_requests.append(request)
        return boxes, scores

    def _compile(self, variant: Variant) -> Any:
        settings = {
            "NUM_STREAMS": variant.stream_count,
            "ENABLE_CPU_PINNING": False,  # pinning would put every process on the same cores
            "ENABLE_HYPER_THREADING": variant.stream_count > 1,
        }
        compiled = None

        def compile_and_export() -> bytes:
            nonlocal compiled
            graph = self._core.read_model(self._file.content)
            # Selecting the SiLUs at one fixed shape makes every variant compute the same function.
            graph.reshape({"image": REFERENCE_SHAPE})
            fast_silu.replace_large_silus(graph)
            graph.reshape({"image": variant.shape or (1, -1, -1, 3)})
            compiled = self._core.compile_model(graph, "CPU", settings)
            return compiled.export_model().getvalue()

        cpu = [
            self._core.get_property("CPU", key) for key in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")
        ]
        rewrite_source = Path(fast_silu.__file__).read_bytes()
        key = (self._openvino.__version__, cpu, rewrite_source, self._file.digest, variant.shape)
        try:
            blob = load_or_create(key, compile_and_export)
            return compiled or self._core.import_model(io.BytesIO(blob), "CPU", settings)
        except RuntimeError as error:
            cause = str(error).strip().splitlines()[-1]
            raise TomatodetError(
                f"OpenVINO cannot run {self._file.source} ({cause}): try `backend=onnxruntime`"
            ) from error
