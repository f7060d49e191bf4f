"""ONNX Runtime: on CUDA where its GPU build is installed, otherwise on the CPU."""

import threading
from typing import Any

import numpy as np

from tomatodet.backends.onnx_backend import Anchors, OnnxBackend
from tomatodet.backends.onnx_model import OnnxModel
from tomatodet.backends.runtime_imports import import_onnxruntime
from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.parallel import get_core_count, get_worker_count, is_worker_thread

PREFERRED_PROVIDERS = ("CUDAExecutionProvider", "CPUExecutionProvider")


class OnnxRuntimeBackend(OnnxBackend):
    """Keeps one session for single images, on all cores, and one for worker threads, which share them."""

    name = "onnxruntime"

    def __init__(self, file: OnnxModel) -> None:
        super().__init__(file)
        self._lock = threading.Lock()
        self._sessions: dict[int, Any] = {}

    def _run_graph(self, image: np.ndarray, min_score: np.ndarray) -> Anchors:
        thread_count = get_core_count() // (get_worker_count() if is_worker_thread() else 1)
        with self._lock:
            if thread_count not in self._sessions:
                self._sessions[thread_count] = self._create_session(thread_count)
        boxes, scores = self._sessions[thread_count].run(None, {"image": image, "min_score": min_score})
        return boxes, scores

    def _create_session(self, thread_count: int) -> Any:
        onnxruntime = import_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count
        options.log_severity_level = 3  # errors only
        available = onnxruntime.get_available_providers()
        providers = [provider for provider in PREFERRED_PROVIDERS if provider in available]
        try:
            return onnxruntime.InferenceSession(self._file.content, options, providers)
        except Exception as error:  # its exceptions have no narrower base class
            cause = str(error).strip().splitlines()[-1]
            raise TomatodetError(f"ONNX Runtime cannot run {self._file.source}: {cause}") from error
