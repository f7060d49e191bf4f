import copy
import sys
import threading

import pytest
import torch
from mmcv.cnn import ConvModule
from torch import nn

from tomatodet.models.kernels import threads
from tomatodet.models.kernels.modules import replace_convolutions


def create_depthwise(channels=32, kernel_size=3, **options):
    torch.manual_seed(0)
    options = {"padding": kernel_size // 2, "groups": channels, "bias": False, **options}
    return nn.Conv2d(channels, channels, kernel_size, **options)


def run_step(conv, x):
    """Return the output and the gradients. The input and the output gradient are channel slices."""
    wide = torch.cat([x, x], 1).contiguous(memory_format=torch.channels_last).requires_grad_()
    out = conv(wide[:, x.shape[1] :])
    both = torch.cat([out.detach(), out], 1)
    gradient = torch.randn(both.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    both.backward(gradient.to(both.dtype).contiguous(memory_format=torch.channels_last))
    return [out, wide.grad, conv.weight.grad]


def assert_matches_torch(conv, x, tolerance, uses_kernel):
    expected = run_step(copy.deepcopy(conv).double(), x.double())
    actual = run_step(replace_convolutions(conv), x)
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert (actual_tensor.double() - expected_tensor).norm() <= tolerance * expected_tensor.norm()
    assert ("DepthwiseFunction" in actual[0].grad_fn.name()) == uses_kernel


@pytest.fixture
def set_thread_count():
    previous = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(previous)


@pytest.mark.parametrize("kernel_size", [3, 5, 7])
@pytest.mark.parametrize("size", [(2, 3), (9, 8), (11, 21)])
def test_depthwise_matches_torch(kernel_size, size):
    assert_matches_torch(create_depthwise(32, kernel_size), torch.randn(3, 32, *size), 1e-5, True)


def test_bfloat16_error_is_within_rounding():
    assert_matches_torch(create_depthwise(), torch.randn(2, 32, 17, 20).bfloat16(), 0.01, True)


@pytest.mark.parametrize("options", [dict(channels=5), dict(stride=2), dict(bias=True), dict(groups=2)])
def test_unsupported_layers_use_torch(options):
    conv = create_depthwise(**options)
    assert_matches_torch(conv, torch.randn(2, conv.in_channels, 7, 9), 1e-5, False)


def test_environment_variable_disables_the_kernel(monkeypatch):
    monkeypatch.setenv("TOMATODET_CPU_KERNELS", "0")
    assert_matches_torch(create_depthwise(), torch.randn(2, 32, 7, 9), 1e-5, False)


def test_wrong_channel_count_is_refused():
    with pytest.raises(RuntimeError, match="channels"):
        replace_convolutions(create_depthwise())(torch.randn(2, 16, 4, 4))


def test_thread_count_does_not_change_results(monkeypatch, set_thread_count):
    monkeypatch.setattr(threads, "MIN_ELEMENTS_PER_THREAD", 1)
    x, results = torch.randn(3, 16, 21, 21), []
    for count in (1, 3):
        set_thread_count(count)
        results.append(run_step(replace_convolutions(create_depthwise(16, 7)), x))
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_state_dict_and_eval_mode_are_unchanged():
    conv, x = create_depthwise(), torch.randn(2, 32, 6, 6)
    replaced = replace_convolutions(copy.deepcopy(conv))
    torch.testing.assert_close(replaced.state_dict(), conv.state_dict(), atol=0, rtol=0)
    assert torch.equal(replaced.eval()(x), conv(x))


@pytest.mark.skipif(sys.platform != "linux", reason="only torch's Linux builds use GNU OpenMP")
def test_jobs_are_distributed_over_torch_threads(set_thread_count):
    thread_by_job = {}

    def record_thread(start, end):
        thread_by_job.update(dict.fromkeys(range(start, end), threading.get_ident()))

    set_thread_count(2)
    threads.run_parallel(record_thread, 5, 10**7)
    assert sorted(thread_by_job) == [0, 1, 2, 3, 4] and len(set(thread_by_job.values())) == 2


def test_strided_pointwise_convolution_trains_on_three_channels():
    torch.manual_seed(0)
    conv, images = nn.Conv2d(3, 16, 1, 2), torch.rand(8, 3, 127, 128)
    replaced = replace_convolutions(copy.deepcopy(conv)).to(memory_format=torch.channels_last)
    conv(images).square().mean().backward()
    for _ in range(5):
        replaced.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            output = replaced(images.contiguous(memory_format=torch.channels_last))
        output.float().square().mean().backward()
    torch.testing.assert_close(replaced.weight.grad, conv.weight.grad, rtol=0.02, atol=1e-3)


def create_conv_module(channels, activation):
    torch.manual_seed(0)
    norm_cfg = dict(type="BN", momentum=0.03, eps=0.001)
    module = ConvModule(
        channels, channels, 1, norm_cfg=norm_cfg, act_cfg=activation and dict(type=activation)
    )
    nn.init.normal_(module.norm.weight, std=3)
    nn.init.normal_(module.norm.bias)
    return module


@pytest.mark.parametrize(
    ("channels", "activation", "uses_kernel"),
    [
        (8, "SiLU", True),
        (24, "ReLU", True),
        (48, "ReLU6", True),
        (24, "HSwish", True),
        (48, None, True),
        (5, "SiLU", False),
        (16, "GELU", False),
    ],
)
def test_norm_and_activation_match_torch(channels, activation, uses_kernel):
    module, x = create_conv_module(channels, activation), torch.randn(2, channels, 19, 23)
    results = []
    for layer, inputs in ((copy.deepcopy(module).double(), x.double()), (replace_convolutions(module), x)):
        output = layer(inputs := inputs.clone().requires_grad_())
        gradient = torch.randn(2, 2 * channels, 19, 23, generator=torch.Generator().manual_seed(1))
        output.backward(gradient.to(output.dtype).contiguous(memory_format=torch.channels_last)[:, channels:])
        results.append([output, inputs.grad, *(each.grad for each in layer.parameters()), *layer.buffers()])
    for expected, actual in zip(*results, strict=True):
        assert (actual.double() - expected).norm() <= 1e-5 * expected.double().norm()
    assert ("NormAct" in output.grad_fn.name()) == uses_kernel


def test_norm_in_bfloat16_is_within_rounding():
    module, x = create_conv_module(32, "SiLU"), torch.randn(2, 32, 17, 20)
    expected = copy.deepcopy(module)(x)
    with torch.autocast("cpu", torch.bfloat16):
        actual = replace_convolutions(module)(x)
    assert actual.dtype == torch.bfloat16 and (actual - expected).norm() <= 0.01 * expected.norm()


def test_large_mean_does_not_corrupt_the_variance():
    module, x = create_conv_module(16, None), torch.randn(4, 16, 40, 40) + 1000
    nn.init.dirac_(module.conv.weight)
    expected = copy.deepcopy(module).double()(x.double())
    torch.testing.assert_close(replace_convolutions(module)(x).double(), expected, atol=1e-3, rtol=0)


def test_frozen_statistics_stay_frozen():
    module = replace_convolutions(create_conv_module(16, "SiLU"))
    module.norm.eval()
    module(torch.randn(2, 16, 4, 4))
    assert not module.norm.running_mean.any()
