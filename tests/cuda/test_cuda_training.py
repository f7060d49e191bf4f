"""Training on a GPU, against eager execution or the CPU. GPU kernels are not deterministic, so no test
requires bit equality."""

import copy

import pytest
import torch
from torch import nn

from tomatodet.checkpoint import zoo
from tomatodet.checkpoint.io import load_model
from tomatodet.models.box_type import is_oriented
from tomatodet.models.cuda_graph import has_host_sync
from tomatodet.models.graphed_network import GraphedNetwork, compute_relative_error
from tomatodet.models.precision import get_amp_dtype, optimize_for_training
from tomatodet.training.optimizers.muon import MuonAdamW

NAMES = ["afbf-yolo", "sn-yolo"]
BBOXES = [[5, 10, 100, 90], [30, 40, 120, 125], [60, 60, 75, 72]]


def load_for_training(name):
    model, _ = load_model(zoo.resolve_checkpoint(name))
    optimize_for_training(model.cuda().train())
    return model


def get_gradients(model):
    return [parameter.grad.cpu() for parameter in model.parameters() if parameter.requires_grad]


@pytest.mark.parametrize("name", NAMES)
def test_graphs_accumulate_the_eager_gradients_and_statistics(name, disable_tf32):
    batches = [torch.rand(batch_size, 3, 128, 160, device="cuda") for batch_size in (4, 4, 2, 4)]
    eager, graphed, graphs = load_for_training(name), load_for_training(name), GraphedNetwork()
    for run_network in (eager, lambda images: graphs(graphed, images)):
        torch.manual_seed(0)
        for images in batches:
            sum(x.square().mean() for x in run_network(images)[:3] if x is not None).backward()
    assert graphs.failure is None and len(graphs.steps) == 2
    assert compute_relative_error(get_gradients(graphed), get_gradients(eager)) < 0.02
    torch.testing.assert_close(graphed.state_dict(), eager.state_dict(), rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("name", NAMES)
def test_mixed_precision_step_with_teacher_is_captured_and_has_no_host_sync(
    name, build_detector, create_batch
):
    model = build_detector(name).cuda()
    optimize_for_training(model)
    model.set_teacher(model, {1: 0})
    images = torch.rand(2, 3, 128, 128, device="cuda")
    batch = create_batch(BBOXES, [0, 1, 0], is_oriented(model), ignored=[[0, 0, 20, 20]])

    def run_step():
        with torch.autocast("cuda", get_amp_dtype()):
            losses = model.loss(images, batch)
        sum(losses.values()).backward()

    run_step()
    assert (model.graphs.failure, model.teacher_graphs.failure) == (None, None)
    assert len(model.graphs.steps) == len(model.teacher_graphs.steps) == 1
    assert not has_host_sync(run_step) and has_host_sync(lambda: images.sum().item())


@pytest.mark.parametrize("name", NAMES)
def test_losses_and_gradients_equal_the_cpu(name, build_detector, create_batch, disable_tf32):
    cpu_model = build_detector(name, cuda_graphs=False, train_cfg=dict(initial_distance=2))
    for module in cpu_model.modules():
        if hasattr(module, "drop_path"):
            module.drop_path = 0
    gpu_model, images = copy.deepcopy(cpu_model).cuda(), torch.rand(2, 3, 128, 128)
    batch = create_batch(BBOXES, [0, 1, 0], is_oriented(cpu_model))
    expected, actual = cpu_model.loss(images, batch), gpu_model.loss(images.cuda(), batch)
    torch.testing.assert_close(actual, expected, rtol=0.01, atol=0, check_device=False)
    for losses in (expected, actual):
        sum(losses.values()).backward()
    assert compute_relative_error(get_gradients(gpu_model), get_gradients(cpu_model)) < 0.05


def test_host_sync_disables_training_graphs():
    model, graphs = load_for_training("sn-yolo"), GraphedNetwork()
    model.backbone.register_forward_pre_hook(lambda _, inputs: inputs[0] / inputs[0].max().item())
    graphs(model, torch.rand(2, 3, 128, 128, device="cuda")).class_logits.sum().backward()
    assert graphs.failure == "the network synchronizes with the host"
    assert model.backbone.body.stem.conv.weight.grad.any()


def test_muon_steps_equal_the_cpu():
    torch.manual_seed(0)
    initial = nn.ModuleList([nn.Conv2d(8, 16, 3), nn.Conv2d(32, 16, 1), nn.Conv2d(8, 16, 3)])
    step_gradients = [[torch.randn_like(parameter) for parameter in initial.parameters()] for _ in range(3)]
    updates = []
    for device in ("cpu", "cuda"):
        layers = copy.deepcopy(initial).to(device, memory_format=torch.channels_last)
        optimizer = MuonAdamW(layers.parameters(), lr=0.1)
        for gradients in step_gradients:
            for parameter, gradient in zip(layers.parameters(), gradients, strict=True):
                parameter.grad = torch.empty_like(parameter).copy_(gradient)
            optimizer.step()
        updates.append(
            [new.cpu() - old for new, old in zip(layers.parameters(), initial.parameters(), strict=True)]
        )
    assert compute_relative_error(updates[1], updates[0]) < 0.08  # the GPU iterates in bfloat16
