"""ACmix and FreqFusion against reference implementations that follow the definitions directly."""

import copy
from importlib import import_module

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from afbf_yolo import ACmix, FreqFusion, WeightedFusion, ops


def create_pattern(index, *shape):
    n = torch.arange(torch.Size(shape).numel(), dtype=torch.float64)
    return (((7 * n * n + 13 * n + 31 * index) % 101 - 50) / 100).reshape(shape)


def pad_reflect(x, margin):
    """NumPy reflects repeatedly where an axis is shorter than the margin."""
    for axis in (-2, -1):
        x = x.index_select(axis, torch.from_numpy(np.pad(np.arange(x.shape[axis]), margin, mode="reflect")))
    return x


def run_reference_acmix(module, x):
    batch, channels, height, width = x.shape
    dim = channels // 4
    q, k, v = (part.reshape(batch * 4, dim, height, width) for part in module.qkv(x).chunk(3, 1))
    ys, xs = torch.meshgrid(
        *(torch.linspace(-1, 1, n, dtype=x.dtype) for n in (height, width)), indexing="ij"
    )
    p = module.position(torch.stack([xs, ys])[None])

    def unfold_windows(t):
        return F.unfold(pad_reflect(t, 3), 7).reshape(len(t), dim, 49, height, width)

    logits = (q[:, :, None] * (unfold_windows(k) + p[:, :, None] - unfold_windows(p))).sum(1) / dim**0.5
    attended = (logits.softmax(1)[:, None] * unfold_windows(v)).sum(2).reshape(x.shape)
    stacked = torch.cat([t.reshape(batch, 4, dim, height, width) for t in (q, k, v)], 1)
    mixed = torch.einsum("st,btgyx->bgsyx", module.mix.weight, stacked).flatten(1, 2)
    convolved = F.conv2d(mixed, module.shift, padding=1, groups=dim)
    return module.attention_rate * attended + module.conv_rate * convolved


def normalize_kernels(logits):
    vector = torch.tensor(
        {9: [0.08, 1, 0.08], 25: [0.08, 0.54, 1, 0.54, 0.08]}[logits.shape[1]], dtype=logits.dtype
    )
    weights = logits.exp() * torch.outer(vector, vector).reshape(-1, 1, 1)
    return weights / weights.sum(1, keepdim=True)


def run_carafe(x, kernels):
    size = round(kernels.shape[1] ** 0.5)
    patches = F.unfold(x, size, padding=size // 2).unflatten(2, x.shape[2:])
    patches = F.interpolate(patches, size=kernels.shape[2:]).unflatten(1, (x.shape[1], -1))
    return (patches * kernels[:, None]).sum(2)


def run_reference_offsets(module, upsampled, fine, coarse):
    def append_similarity(x):
        neighbors = F.unfold(x, 3, dilation=2, padding=2).reshape(*x.shape[:2], 9, *x.shape[2:])
        similarity = F.cosine_similarity(x[:, :, None], neighbors[:, :, [0, 1, 2, 3, 5, 6, 7, 8]], dim=1)
        return torch.cat([x, similarity], 1)

    both = module.coarse_conv(append_similarity(module.coarse_norm(coarse)))
    both = both + F.pixel_unshuffle(module.fine_conv(append_similarity(module.fine_norm(fine))), 2)
    offsets = F.pixel_shuffle(both[:, :32] * both[:, 32:].sigmoid(), 2)
    height, width = upsampled.shape[2:]
    groups = []
    for group, values in enumerate(upsampled.chunk(4, 1)):
        x = (torch.arange(width) + 2 * offsets[:, group]).clamp(0, width - 1)
        y = (torch.arange(height)[:, None] + 2 * offsets[:, 4 + group]).clamp(0, height - 1)
        tent_x, tent_y = (
            (1 - (t[..., None] - torch.arange(n)).abs()).clamp(min=0) for t, n in ((x, width), (y, height))
        )
        groups.append(torch.einsum("bijy,bijx,bcyx->bcij", tent_y, tent_x, values))
    return torch.cat(groups, 1)


def run_reference_freqfusion(module, fine, coarse):
    x, y = module.compress_fine(fine), module.compress_coarse(coarse)
    a = module.high_pass(x)
    x = 2 * x - run_carafe(x, normalize_kernels(a))
    b = module.low_pass(x)
    low = normalize_kernels(b + run_carafe(module.low_pass(y), normalize_kernels(b)))
    high = normalize_kernels(a + run_carafe(module.high_pass(y), low))
    upsampled = run_carafe(coarse, low)
    if module.offset_generator:
        upsampled = run_reference_offsets(module.offset_generator, upsampled, x, y)
    return 2 * fine - run_carafe(fine, high) + upsampled


def randomize_parameters(module):
    for parameter in module.parameters():
        parameter.data += torch.randn_like(parameter) * parameter[0].numel() ** -0.5 * 0.5
    return module


def create_acmix_case(channels, height, width):
    return (
        randomize_parameters(ACmix(channels)),
        run_reference_acmix,
        [torch.randn(2, channels, height, width)],
    )


def create_freqfusion_case(channels, height, width, offsets=False):
    inputs = [torch.randn(2, channels, height * scale, width * scale) for scale in (2, 1)]
    return randomize_parameters(FreqFusion(channels, 16, offsets)), run_reference_freqfusion, inputs


CASES = [
    (create_acmix_case, (64, 8, 12)),
    (create_acmix_case, (96, 5, 7)),
    (create_acmix_case, (24, 3, 10)),
    (create_acmix_case, (8, 1, 2)),
    (create_freqfusion_case, (64, 4, 6)),
    (create_freqfusion_case, (88, 3, 5)),
    (create_freqfusion_case, (8, 1, 1)),
    (create_freqfusion_case, (8, 3, 4, True)),
]
parametrize_cases = pytest.mark.parametrize(("create_case", "shape"), CASES)


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def compute_output_and_gradients(function, module, inputs):
    inputs = [x.clone().requires_grad_() for x in inputs]
    out = function(module, *inputs)
    trainable = [p for p in module.parameters() if p.requires_grad]
    return [out, *torch.autograd.grad(out, inputs + trainable, create_pattern(1, *out.shape).to(out.dtype))]


def compute_relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@parametrize_cases
@pytest.mark.parametrize(
    ("implementation", "dtype", "tolerance"),
    [
        ("portable", torch.float64, 1e-6),
        ("eager", torch.float64, 1e-6),
        ("eager", torch.bfloat16, 0.1),
        ("eager", torch.float16, 0.02),
        ("fused", torch.float32, 1e-4),
        ("fused", torch.bfloat16, 0.1),
    ],
)
def test_outputs_and_gradients_equal_the_reference(
    create_case, shape, implementation, dtype, tolerance, monkeypatch
):
    monkeypatch.setattr(
        ops, "_select_implementation", lambda _: import_module(f"afbf_yolo.ops.{implementation}")
    )
    module, reference, inputs = create_case(*shape)
    expected = compute_output_and_gradients(
        reference, copy.deepcopy(module).double(), [x.double() for x in inputs]
    )
    if dtype == torch.float64:
        module, inputs = module.double(), [x.double() for x in inputs]
    with torch.autocast("cpu", dtype, enabled=dtype.itemsize == 2):
        actual = compute_output_and_gradients(type(module).forward, module, inputs)
    if dtype.itemsize == 2 and getattr(module, "offset_generator", None):
        actual = actual[:1]  # bilinear sampling's gradient jumps where rounding moves a point across a pixel
    assert max(map(compute_relative_error, actual, expected)) < tolerance


def test_environment_variable_disables_the_kernels(monkeypatch):
    assert ops._select_implementation(torch.zeros(1)).__name__ == "afbf_yolo.ops.fused"
    monkeypatch.setenv("TOMATODET_CPU_KERNELS", "0")
    assert ops._select_implementation(torch.zeros(1)) is ops.eager


def summarize_output(out):
    return [
        value.item() for value in (out.sum(), out.square().sum(), out[0, 0, 0], out[3, 1, 2], out[-1, -1, -1])
    ]


def test_acmix_known_values():
    module = ACmix(8)
    state = {
        "qkv.weight": torch.cat([create_pattern(n, 8, 8, 1, 1) for n in (1, 3, 5)]),
        "qkv.bias": torch.cat([create_pattern(n, 8) for n in (2, 4, 6)]),
        "position.weight": create_pattern(7, 2, 2, 1, 1),
        "position.bias": create_pattern(8, 2),
        "mix.weight": create_pattern(9, 9, 12),
        "shift": create_pattern(10, 8, 9, 3, 3),
    }
    module.load_state_dict(module.state_dict() | state)
    out = module(4 * create_pattern(0, 1, 8, 4, 6).float())[0]
    assert summarize_output(out) == pytest.approx(
        [-4.91536, 208.81489, -0.61475, -0.18273, 0.17738], rel=1e-6, abs=2e-5
    )


def test_acmix_flop_count_excludes_zero_padding():
    module, _, inputs = create_acmix_case(64, 5, 6)
    expected = module(*inputs)
    module.switch_to_deploy()
    module.switch_to_counting()
    with FlopCounterMode(display=False) as counter:
        torch.testing.assert_close(module(*inputs), expected, atol=1e-4, rtol=1e-4)
    assert counter.get_flop_counts()["Global"][torch.ops.aten.convolution] == 2 * expected.numel() * (
        3 * 64 + 12 * 9
    )


def test_freqfusion_known_values():
    module = FreqFusion(4, 8)
    for index, parameter in enumerate(module.parameters(), 1):
        parameter.data.copy_(create_pattern(index, *parameter.shape))
    out = module(create_pattern(0, 1, 4, 6, 8).float(), create_pattern(9, 1, 4, 3, 4).float())[0]
    assert summarize_output(out) == pytest.approx([-9.91919, 38.09396, -0.60806, 0.09159, 0.84384], abs=2e-5)


@pytest.mark.parametrize(("count", "coefficient"), [(3, 0.455939), (2, 0.683893)])
def test_weighted_fusion_initial_coefficients(count, coefficient):
    maps = list(torch.randn(count, 1, 4, 3, 3))
    torch.testing.assert_close(WeightedFusion(count)(maps), coefficient * sum(maps), atol=1e-5, rtol=1e-5)


def test_freqfusion_refuses_resolution_ratio_other_than_two():
    with pytest.raises(ValueError, match="2 times the resolution"):
        FreqFusion(8)(torch.rand(1, 8, 5, 6), torch.rand(1, 8, 3, 3))


@pytest.mark.parametrize(
    ("create_case", "shape"), [(create_acmix_case, (64, 9, 7)), (create_freqfusion_case, (16, 5, 3))]
)
def test_huge_logits_do_not_overflow(create_case, shape):
    module, _, inputs = create_case(*shape)
    inputs = [x * 30 for x in inputs]
    actual = module(*inputs)
    assert compute_relative_error(actual, module.double()(*(x.double() for x in inputs))) < 1e-3


@pytest.mark.parametrize(
    ("create_case", "shape"), [(create_acmix_case, (64, 51, 49)), (create_freqfusion_case, (64, 25, 27))]
)
def test_two_threads_agree_with_one(create_case, shape):
    module, _, inputs = create_case(*shape)
    thread_count, results = torch.get_num_threads(), []
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            results.append(compute_output_and_gradients(type(module).forward, module, inputs))
    finally:
        torch.set_num_threads(thread_count)
    assert max(map(compute_relative_error, *results)) < 1e-4
