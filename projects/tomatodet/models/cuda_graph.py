"""CUDA graph capture: replaying a function's kernels with one launch."""

import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

WARMUP_RUNS = 3


def has_host_sync(function: Callable[..., object], *arguments: object) -> bool:
    """Run `function(*arguments)` once, and return whether it synchronized the host with the GPU."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            function(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)
    return any("called a synchronizing" in str(warning.message) for warning in caught)


@torch.no_grad()
def can_capture_cuda_graph(function: Callable[..., object], *arguments: object) -> bool:
    """Return False if `function` synchronizes: its capture would fail, and leave CUDA unusable."""
    function(*arguments)  # the first run may synchronize to select kernels
    return not has_host_sync(function, *arguments)


@contextmanager
def capture_into(graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream, pool: Any = None) -> Iterator[None]:
    """Capture the block's kernels into `graph` on `stream`, allocating from the memory pool `pool`."""
    gc.collect()  # destroying another graph during a capture would invalidate it
    # The outer context restores the stream if the capture fails. In the default error mode, a data loader's
    # thread that pins memory would invalidate the capture.
    with (
        torch.cuda.stream(stream),
        torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"),
    ):
        yield


def capture_cuda_graph(
    function: Callable[..., Sequence[Tensor]], *examples: Tensor
) -> Callable[..., Sequence[Tensor]]:
    """Capture `function` without gradients.

    Args:
        function: Takes and returns tensors, and does not synchronize (see `can_capture_cuda_graph`).
        *examples: Inputs with the shapes and dtypes of all later calls.

    Returns:
        A function that replays the graph. Each call overwrites the tensors that earlier calls returned.
    """
    device = examples[0].device if examples[0].is_cuda else torch.device("cuda")
    static_inputs = [example.to(device, copy=True) for example in examples]
    with torch.cuda.device(device), torch.no_grad():
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(WARMUP_RUNS):
                function(*static_inputs)
        with capture_into(graph, stream):
            static_outputs = function(*static_inputs)

    def replay_graph(*inputs: Tensor) -> Sequence[Tensor]:
        torch._foreach_copy_(static_inputs, inputs)
        graph.replay()
        return static_outputs

    return replay_graph
