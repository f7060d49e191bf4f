import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from mmengine.optim import build_optim_wrapper
from mmengine.registry import PARAM_SCHEDULERS
from torch import nn

from tomatodet.checkpoint.model_builder import build_model, to_builtin
from tomatodet.stack.config_files import read_config
from tomatodet.training.hooks.ema import WeightAverageHook
from tomatodet.training.hooks.nominal_batch import NominalBatchHook
from tomatodet.training.optimizers import muon
from tomatodet.training.optimizers.muon import MuonAdamW, orthogonalize_matrices

AFBF_PAPER, SN_PAPER = "afbf-yolo_n_1xb16-200e_tomato.py", "sn-yolo_n_1xb8-300e_tomato.py"


def record_schedule(config, batch_size, epoch_length, max_epochs):
    """Return each iteration's (lr, bias lr, momentum, weight decay, whether the optimizer stepped)."""
    cfg, model, rows = read_config(config), nn.Linear(2, 2), []
    cfg.train_dataloader.batch_size = batch_size
    wrapper = build_optim_wrapper(model, cfg.optim_wrapper)
    defaults = dict(optimizer=wrapper, epoch_length=epoch_length, end=max_epochs)
    scheduler = PARAM_SCHEDULERS.build(cfg.param_scheduler, default_args=defaults)
    runner = SimpleNamespace(cfg=cfg, optim_wrapper=wrapper, param_schedulers=[scheduler], world_size=1)
    hook = NominalBatchHook(cfg.default_hooks.get("nominal_batch", {}).get("batch_size", batch_size))
    hook.before_train(runner)
    weights, biases = wrapper.optimizer.param_groups
    for _ in range(epoch_length * max_epochs):
        hook.before_train_iter(runner, 0)
        wrapper.update_params(model(torch.ones(2)).sum())
        has_stepped = model.weight.grad is None
        rows.append(
            (weights["lr"], biases["lr"], weights.get("momentum", 0), weights["weight_decay"], has_stepped)
        )
        scheduler.step()
    assert biases["weight_decay"] == 0
    return np.array(rows, float)


@pytest.mark.parametrize(("batch_size", "epoch_length"), [(16, 2), (16, 50), (24, 41)])
@pytest.mark.parametrize(
    ("config", "base_lr", "bias_lr", "has_momentum"),
    [(AFBF_PAPER, 0.01, 0.1, True), (SN_PAPER, 0.002, 0, False)],
)
def test_paper_schedule_matches_its_formula(config, base_lr, bias_lr, has_momentum, batch_size, epoch_length):
    max_epochs, expected, pending = 400 // epoch_length, [], 0
    for iteration in range(epoch_length * max_epochs):
        warmup = min(iteration / max(3 * epoch_length, 100), 1)
        lr = base_lr * (1 - 0.99 * (iteration // epoch_length) / max_epochs)
        pending = pending + 1 if pending + 1 < round(1 + (64 / batch_size - 1) * warmup) else 0
        momentum = has_momentum * (0.8 + 0.137 * warmup)
        decay = 0.0005 * batch_size * round(64 / batch_size) / 64
        expected.append((lr * warmup, bias_lr + (lr - bias_lr) * warmup, momentum, decay, not pending))
    np.testing.assert_allclose(record_schedule(config, batch_size, epoch_length, max_epochs), expected, 1e-9)


@pytest.mark.parametrize("max_epochs", [2, 20])
def test_recommended_schedule_matches_its_formula(max_epochs):
    iterations = np.arange(23 * max_epochs)
    decay = 1 - 0.98 * (iterations / len(iterations) - 0.3).clip(0) / 0.7
    lrs = 0.01 * (iterations / 30).clip(0, 1) * decay
    expected = [(lr, lr, 0, 0.08, True) for lr in lrs]
    np.testing.assert_allclose(record_schedule("afbf-yolo", 8, 23, max_epochs), expected, 1e-9)


def test_frozen_bias_stays_frozen_during_the_bias_warmup():
    cfg, model = read_config(AFBF_PAPER), nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    cfg.optim_wrapper.paramwise_cfg = dict(custom_keys={"0.": dict(lr_mult=0)})
    wrapper = build_optim_wrapper(model, cfg.optim_wrapper)
    PARAM_SCHEDULERS.build(cfg.param_scheduler, default_args=dict(optimizer=wrapper, epoch_length=9, end=9))
    lrs = {
        parameter: group["lr"] for group in wrapper.optimizer.param_groups for parameter in group["params"]
    }
    assert (lrs[model[0].bias], lrs[model[1].bias]) == (0, pytest.approx(0.1))


@pytest.mark.parametrize("name", ["afbf-yolo", "sn-yolo", AFBF_PAPER])
def test_every_trainable_parameter_is_updated(name):
    cfg = read_config(name)
    model = build_model(to_builtin(cfg.model), 2)
    wrapper = build_optim_wrapper(model, cfg.optim_wrapper)
    trainable = {key: tensor for key, tensor in model.named_parameters() if tensor.requires_grad}
    initial = {key: tensor.detach().clone() for key, tensor in trainable.items()}
    wrapper.update_params(sum(tensor.sum() for tensor in trainable.values()))
    assert [key for key, tensor in trainable.items() if tensor.equal(initial[key])] == []
    assert len(wrapper.optimizer.param_groups) == 3


@pytest.mark.parametrize("shape", [(16, 72), (48, 16)])
def test_orthogonalization_approaches_the_polar_factor(shape):
    torch.manual_seed(0)
    matrices = torch.randn(3, *shape)
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    result = orthogonalize_matrices(matrices)
    assert torch.cosine_similarity(result.flatten(1), (left @ right).flatten(1)).min() > 0.97
    assert 0.6 < torch.linalg.svdvals(result).min() < torch.linalg.svdvals(result).max() < 1.3


@pytest.mark.parametrize("shape", [(32, 288), (32, 40)])
def test_orthogonalization_applies_the_quintic_to_each_singular_value(shape, monkeypatch):
    monkeypatch.setattr(muon, "get_amp_dtype", lambda: torch.float32)
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape).double(), full_matrices=False)
    values = torch.cat([torch.logspace(0, -5, 28), torch.zeros(4)]).double()
    result = orthogonalize_matrices((left * values @ right)[None].float())[0]
    values /= values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    assert torch.linalg.matrix_norm(result - left * values @ right, 2) < 0.02


def test_muon_follows_the_gradient_layout_and_leaves_biases_to_adamw():
    torch.manual_seed(0)
    layer = nn.Conv2d(8, 16, 3).to(memory_format=torch.channels_last)
    layer(torch.randn(4, 8, 9, 9)).square().sum().backward()
    weight, bias, gradient = (
        layer.weight.detach().clone(),
        layer.bias.detach().clone(),
        layer.weight.grad.clone(),
    )
    MuonAdamW(layer.parameters(), lr=0.1, weight_decay=0).step()
    left, _, right = torch.linalg.svd(gradient.flatten(1), full_matrices=False)
    assert torch.cosine_similarity((weight - layer.weight).flatten(), (left @ right).flatten(), 0) > 0.97
    torch.testing.assert_close(bias - layer.bias, 0.1 * layer.bias.grad.sign())


@pytest.mark.parametrize(("horizon", "weight"), [(None, 1 - 0.9999 * (1 - 1 / math.e)), (0.04, 1 / 80)])
def test_average_is_updated_once_per_optimizer_step(horizon, weight):
    model, hook, steps = nn.BatchNorm1d(1), WeightAverageHook(horizon=horizon), iter([False, True])
    wrapper = SimpleNamespace(should_update=lambda: next(steps))
    runner = SimpleNamespace(model=model, hooks=[hook], iter=0, optim_wrapper=wrapper)
    hook.before_run(runner)
    hook.before_train(runner)
    hook.ema_model.steps += 1999
    model.running_mean.fill_(1)
    hook.after_train_iter(runner, 0)
    hook.after_train_iter(runner, 1)
    hook.before_val_epoch(runner)
    assert model.running_mean.item() == pytest.approx(weight)
    hook.after_val_epoch(runner)
    assert model.running_mean.item() == 1
