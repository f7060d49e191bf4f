"""`GraphedNetwork` on a CPU, with a graph that records operators and replays them on the same memory."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tomatodet.models import graphed_network
from tomatodet.models.graphed_network import GraphedNetwork


class SimulatedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.calls.append(
                (func, *tree_map_only(torch.Tensor, torch.detach, (args, kwargs or {}, result)))
            )
        return result

    @torch.no_grad()
    def replay(self):
        with torch.autocast("cpu", enabled=False):
            for func, args, kwargs, result in self.calls:
                for static, value in zip(
                    tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True
                ):
                    if isinstance(static, torch.Tensor):
                        static.copy_(value)


@pytest.fixture
def model(build_detector, monkeypatch):
    replacements = {
        "CUDAGraph": SimulatedGraph,
        "get_rng_state": torch.get_rng_state,
        "set_rng_state": torch.set_rng_state,
        **dict.fromkeys(("Stream", "graph_pool_handle", "synchronize"), lambda: None),
        **dict.fromkeys(("stream", "device"), nullcontext),
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(torch.cuda, name, replacement)
    monkeypatch.setattr(graphed_network, "capture_into", lambda graph, *_: graph)
    monkeypatch.setattr(graphed_network, "has_host_sync", lambda *_: False)
    return build_detector("sn-yolo", backbone=dict(body=dict(depths=[1, 1, 1, 1], drop_path=0.5)))


def compute_loss(outputs):
    return sum(logits.float().square().mean() for logits in outputs[:3])


def test_replays_accumulate_the_eager_gradients_and_statistics(model):
    eager, graphs = copy.deepcopy(model), GraphedNetwork()
    for detector, run_network in ((eager, eager), (model, lambda images: graphs(model, images))):
        torch.manual_seed(0)
        optimizer = torch.optim.SGD(detector.parameters(), lr=1e-3)
        for index, batch_size in enumerate((3, 3, 2, 3)):
            compute_loss(run_network(torch.rand(batch_size, 3, 64, 64))).backward()
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
    assert graphs.failure is None and len(graphs.steps) == 2
    torch.testing.assert_close(model.state_dict(), eager.state_dict())


def test_graph_that_differs_from_eager_is_discarded(model):
    # Like a kernel on another stream, NumPy's arithmetic is not captured.
    def shift_images(_, inputs):
        result = torch.empty_like(inputs[0])
        result.numpy()[:] = inputs[0].numpy() - 0.5
        return result

    model.backbone.register_forward_pre_hook(shift_images)
    graphs = GraphedNetwork()
    compute_loss(graphs(model, torch.rand(2, 3, 64, 64))).backward()
    assert "differ from an eager step" in graphs.failure and not graphs.steps
    assert model.backbone.sppf.conv1.bn.num_batches_tracked == 1
    assert model.backbone.body.stem.conv.weight.grad.any()


def test_freezing_a_layer_captures_again_and_stale_backward_is_refused(model):
    graphs, images = GraphedNetwork(), torch.rand(2, 3, 64, 64)
    stale_loss = compute_loss(graphs(model, images))
    model.backbone.requires_grad_(False).eval()
    compute_loss(graphs(model, images)).backward()
    assert graphs.failure is None and model.backbone.sppf.conv1.bn.num_batches_tracked == 1
    assert (
        model.backbone.sppf.conv1.conv.weight.grad is None
        and model.neck.attention.spatial_gate.conv.weight.grad.any()
    )
    with pytest.raises(RuntimeError, match="cuda_graphs=False"):
        stale_loss.backward()


def test_frozen_teacher_replays_its_forward_pass(model):
    model.set_teacher(model)
    teacher, graphs = model.teacher.model, GraphedNetwork()
    for images in torch.rand(2, 2, 3, 64, 64):
        torch.testing.assert_close(graphs(teacher, images), teacher(images))
    assert graphs.failure is None


def test_third_party_module_disables_graphs(model):
    model.neck.attention.channel_gate = type("CustomGate", (torch.nn.Identity,), {})()
    graphs = GraphedNetwork()
    graphs(model, torch.rand(2, 3, 64, 64))
    assert graphs.failure == "CustomGate is a third-party module"
