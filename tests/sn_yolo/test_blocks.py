import copy

import pytest
import torch
import torch.nn.functional as F
from mmengine.runner.checkpoint import load_state_dict
from torch import nn

from sn_yolo.cpsca import CPSCA
from sn_yolo.starnet import StarBlock, StarNet


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def run_unmerged_block(block, x, product):
    u, branches = block.depthwise(x), block.expand.conv
    first, second = branches.first(u), branches.second(u)
    if product:
        z = first.clamp(0, 6) * second
    else:
        coefficient = (branches.logits[0] - branches.logits[1]).sigmoid()
        z = coefficient * first + (1 - coefficient) * second
    return x + block.project(F.silu(block.expand.norm(z)))


def randomize_parameters(module):
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.5)
    return module.double()


@pytest.mark.parametrize("product", [False, True])
def test_star_block_equals_unmerged_branches(product):
    block, x = randomize_parameters(StarBlock(8, star_product=product)), torch.randn(2, 8, 9, 7).double()
    results = block(x), run_unmerged_block(block, x, product)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sin().sum(), list(block.parameters())) for y in results)
    )


@pytest.mark.parametrize("product", [False, True])
def test_switch_to_deploy_is_exact_and_idempotent(product):
    block, x = randomize_parameters(StarBlock(8, 3, 0.1, product)).eval(), torch.randn(2, 8, 9, 7).double()
    deployed = copy.deepcopy(block)
    deployed.switch_to_deploy()
    deployed.switch_to_deploy()
    assert isinstance(deployed.expand.conv, nn.Conv2d) != product
    torch.testing.assert_close(deployed(x), block(x))


@pytest.mark.parametrize("load", [nn.Module.load_state_dict, load_state_dict], ids=["torch", "mmengine"])
def test_smaller_stored_kernel_is_zero_padded_and_larger_is_refused(load):
    small, large = (randomize_parameters(StarBlock(8, kernel_size=size)).eval() for size in (3, 7))
    state_dict, x = small.state_dict(), torch.randn(2, 8, 9, 7).double()
    load(large, state_dict, strict=True)
    torch.testing.assert_close(large(x), small(x))
    assert state_dict["depthwise.conv.weight"].shape == (8, 1, 3, 3)
    with pytest.raises(RuntimeError, match="size mismatch"):
        load(small, large.state_dict(), strict=True)


def test_drop_path_drops_whole_samples_and_rescales_the_others():
    block, x = StarBlock(4, drop_path=0.25), torch.randn(400, 4, 2, 2)
    branch, full_branch = block(x) - x, run_unmerged_block(block, x, False) - x
    kept = branch.flatten(1).any(1)
    assert kept.float().mean() == pytest.approx(0.75, abs=0.07)
    torch.testing.assert_close(branch[kept], full_branch[kept] / 0.75)
    drop_probs = [module.drop_path for module in StarNet().modules() if isinstance(module, StarBlock)]
    assert drop_probs == pytest.approx([index / 90 for index in range(10)])


@pytest.mark.parametrize("prior", ["red", "green", "blue", "mean", "feature", "none"])
def test_cpsca_matches_its_equations(prior):
    module = randomize_parameters(CPSCA(32, prior, stride=2))
    x, image = torch.randn(2, 32, 5, 6).double(), torch.rand(2, 3, 10, 12).double()
    channel, spatial = module.channel_gate, module.spatial_gate
    mlp = nn.Sequential(channel.squeeze, nn.ReLU(), channel.excite)
    gated = x * (mlp(F.adaptive_avg_pool2d(x, 1)) + mlp(F.adaptive_max_pool2d(x, 1))).sigmoid()
    red, green, blue = F.adaptive_avg_pool2d(image, (5, 6)).unbind(1)
    priors = dict(red=red, green=green, blue=blue, mean=(red + green + blue) / 3, feature=gated[:, 0])
    planes = [gated.mean(1), gated.max(1).values]
    if prior != "none":
        planes.append(spatial.colour.weight.item() * priors[prior] + spatial.colour.bias)
    expected = gated * F.conv2d(torch.stack(planes, 1), spatial.conv.weight, padding=3).sigmoid()
    torch.testing.assert_close(module(x, image), expected)


def test_cpsca_errors_name_the_cause():
    with pytest.raises(ValueError, match="red, green, blue"):
        CPSCA(16, "pink")
    with pytest.raises(ValueError, match="pass_colours=True"):
        CPSCA(16)(torch.rand(1, 16, 2, 2))
