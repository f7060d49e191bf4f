import json
import lzma
import shutil
from pathlib import Path

import pytest
import torch
from mmengine import Config
from tests.training.helpers import read_history_rows, write_discs, write_tiny_config

from tomatodet.apis.train import train
from tomatodet.checkpoint.io import read_checkpoint
from tomatodet.training.hooks.checkpoint import BestAndLastHook
from tomatodet.utils.errors import TomatodetError

pytestmark = pytest.mark.usefixtures("no_report")

# Gradients accumulate across the end of an epoch, and mosaic ends before the interruption.
PAPER_OPTIONS = {
    "param_scheduler.min_warmup_iters": 1,
    "param_scheduler.warmup_epochs": 0,
    "default_hooks.nominal_batch.batch_size": 16,
    "train_dataloader.dataset.pipeline.0.single_epochs": 2,
}
STOCK_OPTIONS = {
    "param_scheduler": [
        dict(type="LinearLR", start_factor=0.1, by_epoch=False, end=8),
        dict(type="CosineAnnealingLR", by_epoch=True),
    ],
    "optim_wrapper.accumulative_counts": 4,
    "custom_hooks": [dict(type="EMAHook", momentum=0.1)],
}


def check_bit_exact_resume(model, data, options, tmp_path, monkeypatch):
    arguments = dict(epochs=3, imgsz=128, batch=4, weights="none", cfg_options=options)
    uninterrupted = train(model, data, work_dir=tmp_path / "uninterrupted", **arguments)

    def save_partially(content, file, save=torch.save):
        if content["meta"].get("epoch") == 3:
            file.write(b"PK half a checkpoint")
            raise KeyboardInterrupt
        save(content, file)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch, "save", save_partially)
        train(model, data, work_dir=tmp_path / "resumed", **arguments)
    assert read_checkpoint(tmp_path / "resumed/last.pth").training["meta"]["epoch"] == 2
    resumed = train(model, work_dir=tmp_path / "resumed", resume=True)

    assert read_history_rows(resumed) == read_history_rows(uninterrupted)
    for name in ("best.pth", "last.pth"):
        actual, expected = read_checkpoint(resumed / name), read_checkpoint(uninterrupted / name)
        assert actual.card == expected.card
        torch.testing.assert_close(actual.state_dict, expected.state_dict, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("recipe", "options"),
    [("recommended", {}), ("afbf_paper", PAPER_OPTIONS), ("recommended", STOCK_OPTIONS)],
    ids=["recommended", "paper", "stock"],
)
def test_resume_after_a_partial_write_is_bit_exact(recipe, options, discs, tmp_path, monkeypatch):
    check_bit_exact_resume(write_tiny_config(tmp_path, recipe=recipe), discs, options, tmp_path, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["afbf-yolo", "sn-yolo"])
def test_resume_of_a_full_model_is_bit_exact(model, scenes, tmp_path, monkeypatch):
    check_bit_exact_resume(model, scenes, {}, tmp_path, monkeypatch)


def test_resume_applies_a_new_learning_rate_and_run_length(discs, tmp_path):
    config = write_tiny_config(tmp_path, "param_scheduler = dict(min_warmup_iters=1, hold_fraction=0)")
    work_dir = train(config, discs, work_dir=tmp_path / "run")
    train(config, work_dir=work_dir, resume=True, epochs=2, cfg_options={"optim_wrapper.optimizer.lr": 0.5})
    assert float(read_history_rows(work_dir)[1]["lr"]) == pytest.approx(0.5 * (1 - 0.98 * 5 / 6), rel=1e-5)
    assert Config.fromfile(work_dir / "tiny.py").optim_wrapper.optimizer.lr == 0.5


@pytest.mark.parametrize("change", ["label", "box", "image", "moved"])
def test_resume_detects_changed_data(change, tmp_path):
    data, config = write_discs(tmp_path / "data"), write_tiny_config(tmp_path)
    work_dir = train(config, data, work_dir=tmp_path / "run")
    saved_config = (work_dir / "tiny.py").read_bytes()
    path = data / "val/annotations.json"
    coco = json.loads(path.read_text())
    if change == "label":
        coco["annotations"][0]["category_id"] = 3 - coco["annotations"][0]["category_id"]
    elif change == "box":
        coco["annotations"][0]["bbox"][2] += 2
    elif change == "image":
        shutil.copy(write_discs(tmp_path / "other", seed=5) / "train/train-0.png", data / "train")
    path.write_text(json.dumps(coco))
    moved = data.rename(tmp_path / "moved")
    if change == "moved":
        assert len(read_history_rows(train(config, moved, work_dir=work_dir, resume=True, epochs=2))) == 2
        return
    with pytest.raises(TomatodetError, match="have changed"):
        train(config, moved, work_dir=work_dir, resume=True, epochs=2)
    assert (work_dir / "tiny.py").read_bytes() == saved_config


def test_format_1_run_resumes(discs, tmp_path, monkeypatch):
    """Release 02c4853 wrote the fixture: one epoch of the tiny paper config, with two batches pending."""
    path = tmp_path / "run/last.pth"
    path.parent.mkdir()
    path.write_bytes(lzma.decompress((Path(__file__).parent / "format_1/last.pth.xz").read_bytes()))
    stored = torch.load(path, weights_only=True)

    def check_restored_state(hook, runner, before_train=BestAndLastHook.before_train):
        options = dict(rtol=0, atol=0, check_device=False)
        torch.testing.assert_close(dict(runner.model.state_dict()), stored["training"]["weights"], **options)
        average = next(hook.ema_model for hook in runner.hooks if hasattr(hook, "ema_model"))
        torch.testing.assert_close(dict(average.module.state_dict()), stored["state_dict"], **options)
        actual, expected = runner.optim_wrapper.state_dict(), stored["training"]["optimizer"]
        torch.testing.assert_close(actual["state"], expected["optimizer"]["state"], **options)
        torch.testing.assert_close(actual["gradients"], expected["gradients"], **options)
        assert (runner.iter, actual["pending_counts"], average.steps) == (3, 2, 1)
        before_train(hook, runner)

    monkeypatch.setattr(BestAndLastHook, "before_train", check_restored_state)
    train(write_tiny_config(tmp_path, recipe="afbf_paper"), discs, resume=path, epochs=2)
    rows = read_history_rows(path.parent)
    assert [row["epoch"] for row in rows] == ["1", "2"] and rows[0]["loss_cls"] == "3.28539"
    assert read_checkpoint(path).training["ema_state_dict"]["steps"] == 2


def test_run_resumes_from_a_file_of_checkpoint_hook(discs, tmp_path):
    config = write_tiny_config(tmp_path, "default_hooks = dict(checkpoint=dict(interval=1))")
    expected = train(config, discs, epochs=2, work_dir=tmp_path / "first")
    actual = train(config, work_dir=tmp_path / "second", resume=expected / "epoch_1.pth")
    weights = [read_checkpoint(work_dir / "last.pth").state_dict for work_dir in (actual, expected)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert (actual / "best.pth").exists()
