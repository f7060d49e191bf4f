"""A detector's forward and backward passes as CUDA graphs: their kernels run faster than they launch."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from tomatodet.models.cuda_graph import capture_into, has_host_sync
from tomatodet.models.head import AnchorOutputs
from tomatodet.utils.logging import logger

# Full and last batches, of crops and of whole images. Further input shapes run eagerly.
MAX_GRAPHS = 4
# A replay may differ from an eager step by this relative L2 error, plus a multiple of the error between two
# eager steps: atomic additions make the backward pass non-deterministic.
TOLERANCE, NOISE_FACTOR = 0.03, 4
# A graph would freeze any decision that another package's module takes in Python.
_KNOWN_MODULES = re.compile(
    r"(afbf_yolo|sn_yolo|tomatodet|torch\.nn|mmcv\.cnn|mmengine\.model|mm(det|yolo|rotate)\.models)\."
)


class GraphMismatchError(RuntimeError):
    """A network cannot be captured, or its graph does not reproduce an eager step."""


def compute_relative_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Return the L2 norm of the differences of all tensors, relative to the norm of `expected`."""
    if not expected:
        return 0.0
    actual_values, expected_values = (
        torch.cat([tensor.detach().flatten().float() for tensor in tensors]).nan_to_num(0.0, 0.0, 0.0)
        for tensors in (actual, expected)
    )
    return float((actual_values - expected_values).norm() / expected_values.norm().clamp(min=1e-20))


def _get_logits(outputs: AnchorOutputs) -> list[Tensor]:
    return [logits for logits in outputs[:3] if logits is not None]


class CapturedStep:
    """The graphs of a detector's `tensor` mode for one input shape, verified against an eager step.

    Args:
        detector: The model. Its buffers and the GPU's random state are unchanged afterwards.
        images: An example input on the GPU.
        autocast_dtype: The autocast dtype, or None for float32.
        stream: The stream to capture on.
        pool: The memory pool, shared by the graphs of all shapes.

    Raises:
        GraphMismatchError: If the network synchronizes with the host, or a replay differs from eager.
    """

    def __init__(
        self,
        detector: nn.Module,
        images: Tensor,
        autocast_dtype: torch.dtype | None,
        stream: torch.cuda.Stream,
        pool: Any,
    ) -> None:
        self.parameters = {name: x for name, x in detector.named_parameters() if x.requires_grad}
        self.autocast_dtype = autocast_dtype
        self.images = images.detach().clone()
        self.forward_graph, self.backward_graph = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        buffers = list(detector.buffers())
        saved_buffers, rng_state = [buffer.clone() for buffer in buffers], torch.cuda.get_rng_state()

        def restore_state() -> None:
            for buffer, saved in zip(buffers, saved_buffers, strict=True):
                buffer.detach().copy_(saved)
            torch.cuda.set_rng_state(rng_state)  # so that every trial draws the same DropPath masks

        def run_trial(run_step: Callable[[], list[list[Tensor]]]) -> list[list[Tensor]]:
            restore_state()
            return [[tensor.detach().clone() for tensor in group] for group in (*run_step(), buffers)]

        torch.cuda.synchronize()
        try:
            with torch.cuda.stream(stream), torch.autocast(images.device.type, enabled=False):
                self._run_eager_step(detector)  # the first run may synchronize to select kernels
                if has_host_sync(self._run_eager_step, detector):
                    raise GraphMismatchError("the network synchronizes with the host")
                expected, repeated = (run_trial(lambda: self._run_eager_step(detector)) for _ in range(2))
                self._capture(detector, stream, pool)
                run_trial(self._replay_step)  # the second replay also exposes state that the first leaves
                actual = run_trial(self._replay_step)
                for index, name in enumerate(("outputs", "gradients", "buffers")):
                    error = compute_relative_error(actual[index], expected[index])
                    noise = compute_relative_error(repeated[index], expected[index])
                    if not error <= TOLERANCE + NOISE_FACTOR * noise:
                        raise GraphMismatchError(
                            f"the graph's {name} differ from an eager step's by {error:.1%}"
                        )
        finally:
            torch.cuda.synchronize()
            restore_state()

    def _run_forward(self, detector: nn.Module) -> tuple[AnchorOutputs, list[Tensor]]:
        # The parameters' own autograd nodes belong to the default stream, which a capture must not use.
        leaves = {name: parameter.detach().requires_grad_() for name, parameter in self.parameters.items()}
        enabled = self.autocast_dtype is not None
        # A cached cast would be captured once, and never follow the weights.
        with torch.autocast(self.images.device.type, self.autocast_dtype, enabled, cache_enabled=False):
            outputs = torch.func.functional_call(detector, leaves, (self.images,), {"mode": "tensor"})
        return outputs, list(leaves.values())

    @staticmethod
    def _run_backward(
        logits: list[Tensor], leaves: list[Tensor], logit_gradients: list[Tensor]
    ) -> Sequence[Tensor | None]:
        pairs = [pair for pair in zip(logits, logit_gradients, strict=True) if pair[0].requires_grad]
        if not pairs:
            return [None] * len(leaves)
        outputs, output_gradients = zip(*pairs, strict=True)
        return torch.autograd.grad(outputs, leaves, output_gradients, allow_unused=True)

    @staticmethod
    def _create_trial_gradients(logits: list[Tensor]) -> list[Tensor]:
        return [tensor.detach().tanh() / tensor.shape[1] for tensor in logits]

    def _run_eager_step(self, detector: nn.Module) -> list[list[Tensor]]:
        outputs, leaves = self._run_forward(detector)
        logits = _get_logits(outputs)
        gradients = self._run_backward(logits, leaves, self._create_trial_gradients(logits))
        return [logits, [gradient for gradient in gradients if gradient is not None]]

    def _replay_step(self) -> list[list[Tensor]]:
        logits = self.replay_forward(self.images)
        return [logits, self.replay_backward(self._create_trial_gradients(logits))]

    def _capture(self, detector: nn.Module, stream: torch.cuda.Stream, pool: Any) -> None:
        with capture_into(self.forward_graph, stream, pool):
            outputs, leaves = self._run_forward(detector)
        logits = _get_logits(outputs)
        self.logit_gradients = [torch.zeros_like(tensor) for tensor in logits]
        self.used_parameters: list[Tensor] = []
        self.gradients: list[Tensor] = []
        if leaves:
            with capture_into(self.backward_graph, stream, pool):
                gradients = self._run_backward(logits, leaves, self.logit_gradients)
                for parameter, gradient in zip(self.parameters.values(), gradients, strict=True):
                    if gradient is not None:
                        # In the parameter's layout, which autograd can then keep without a copy.
                        self.gradients.append(torch.empty_like(parameter).copy_(gradient))
                        self.used_parameters.append(parameter)
        self.outputs = AnchorOutputs._make(x.detach() if isinstance(x, Tensor) else x for x in outputs)

    def replay_forward(self, images: Tensor) -> list[Tensor]:
        """Return the logits for `images`, in memory that the next replay overwrites."""
        self.images.copy_(images)
        self.forward_graph.replay()
        return [logits.detach() for logits in _get_logits(self.outputs)]

    def replay_backward(self, logit_gradients: Sequence[Tensor]) -> list[Tensor]:
        """Return the gradients of `used_parameters`, in new memory: they may be accumulated."""
        if not self.gradients:
            return []
        for static_gradient, gradient in zip(self.logit_gradients, logit_gradients, strict=True):
            static_gradient.copy_(gradient)
        self.backward_graph.replay()
        return list(torch._foreach_mul(self.gradients, 1.0))  # clones them in a few launches


class _ReplayFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, network: "GraphedNetwork", step: CapturedStep, images: Tensor, *_parameters: Tensor
    ) -> tuple[Tensor, ...]:
        network.replay_count += 1
        ctx.network, ctx.step, ctx.replay_index = network, step, network.replay_count
        return tuple(step.replay_forward(images))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *logit_gradients: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.replay_index != ctx.network.replay_count:
            raise RuntimeError(
                "with CUDA graphs, each forward pass needs exactly one backward pass before the next; "
                "set `cuda_graphs=False`"
            )
        ctx.network.replay_count += 1
        return None, None, None, *ctx.step.replay_backward(logit_gradients)


class GraphedNetwork:
    """Runs a detector's `tensor` mode through CUDA graphs, or eagerly with a warning where they fail.

    Each call's backward pass must run before the next call. The detector is an argument, so that it can own
    this object without a reference cycle.

    Attributes:
        steps: The captured step for each input shape and autocast dtype.
        failure: Why graphs are disabled, or None.
    """

    def __init__(self) -> None:
        self.steps: dict[tuple, CapturedStep] = {}
        self.failure: str | None = None
        self.replay_count = 0
        self._model_state: list[object] = []
        self._stream_and_pool: tuple[torch.cuda.Stream, Any] | None = None

    def __call__(self, detector: nn.Module, images: Tensor) -> AnchorOutputs:
        """Return the head's outputs for (B, 3, H, W) `images` on the GPU."""
        step = None if self.failure or images.requires_grad else self._get_step(detector, images)
        if step is None:
            return detector(images, mode="tensor")
        logits = _ReplayFunction.apply(self, step, images, *step.used_parameters)
        return step.outputs._replace(**dict(zip(AnchorOutputs._fields, logits, strict=False)))

    def _get_step(self, detector: nn.Module, images: Tensor) -> CapturedStep | None:
        if (model_state := _describe_model_state(detector)) != self._model_state:
            self._release_graphs()
            self._model_state = model_state
        device_type = images.device.type
        dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
        key = (images.shape, images.dtype, dtype)
        if key not in self.steps and len(self.steps) < MAX_GRAPHS:
            self.replay_count += 1  # the trial runs overwrite the activations in the shared pool
            try:
                _check_module_types(detector)
                with torch.cuda.device(images.device):
                    if self._stream_and_pool is None:
                        self._stream_and_pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
                    self.steps[key] = CapturedStep(detector, images, dtype, *self._stream_and_pool)
            except RuntimeError as error:  # an error of the network itself recurs in the eager pass
                self.failure = str(error).partition("\n")[0] or type(error).__name__
                self._release_graphs()
                logger.warning(f"Training without CUDA graphs, which is slower: {self.failure}")
        return self.steps.get(key)

    def _release_graphs(self) -> None:
        self.steps.clear()
        self._stream_and_pool = None  # a pool cannot be used again after its last graph is destroyed


def _check_module_types(detector: nn.Module) -> None:
    for module in detector.modules():
        if not _KNOWN_MODULES.match(f"{type(module).__module__}."):
            raise GraphMismatchError(f"{type(module).__name__} is a third-party module")


def _describe_model_state(detector: nn.Module) -> list[object]:
    """Return what a graph freezes and hooks may change: modes, tensor addresses and `requires_grad`."""
    state: list[object] = []
    for module in detector.modules():
        state.append(module.training)
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            if tensor is not None:
                state += (tensor.data_ptr(), tensor.requires_grad)
    return state
