import json
import shutil
from dataclasses import replace

import pytest
from tests.training.helpers import read_history_rows, write_discs, write_tiny_config

from tomatodet.apis.evaluate_config import evaluate_config
from tomatodet.apis.train import train
from tomatodet.checkpoint.io import load_model, read_checkpoint, save_checkpoint
from tomatodet.cli.main import main
from tomatodet.stack.config_files import read_config
from tomatodet.training.hooks import checkpoint
from tomatodet.training.run_setup import prepare_test
from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.output_directory import lock_directory


def test_training_reaches_a_high_map(trained_run):
    metrics = json.loads((trained_run / "metrics.json").read_text())
    assert metrics["map50"] > 0.9 and metrics["photos"] == 8
    model, card = load_model(trained_run / "best.pth")
    assert (card.classes, card.imgsz, len(card.trained_on)) == (("green", "fully_ripe"), 128, 64)
    assert model.bbox_head.num_classes == 2 and (trained_run / "report.html").stat().st_size > 10_000
    rows = read_history_rows(trained_run)
    assert list(rows[0])[:7] == ["epoch", "seconds", "lr", "loss_cls", "loss_bbox", "loss_dfl", "precision"]
    assert [bool(row["map50"]) for row in rows] == [*[False] * 5, True] * 2


def test_test_tool_repeats_the_predictions_of_the_report(trained_run, tmp_path):
    config = write_tiny_config(tmp_path, "imgsz = 256\nmodel = dict(test_cfg=dict(score_thr=0.001))")
    data, output_directory = trained_run.parent / "discs", tmp_path / "test"
    metrics = evaluate_config(
        config, trained_run / "best.pth", data, work_dir=output_directory, show_dir="shown"
    )
    assert metrics["imgsz"] == 128 and len(list((output_directory / "shown").rglob("*.png"))) == 8
    lines = (output_directory / "predictions.jsonl").read_text().splitlines()
    assert all(len(json.loads(line)["detections"]) >= 4 for line in lines)
    assert lines == (trained_run / "predictions.jsonl").read_text().splitlines()


def test_test_tool_takes_the_activation_from_the_checkpoint(trained_run, tmp_path):
    card, state_dict, _ = read_checkpoint(trained_run / "best.pth")
    card.architecture["neck"]["act_cfg"] = {"type": "ReLU"}
    save_checkpoint(tmp_path / "relu.pth", state_dict, card)
    for activation in ("", "ReLU", "SiLU"):
        cfg = read_config(trained_run.parent / "tiny.py")
        cfg.merge_from_dict({"model.neck.act_cfg.type": activation} if activation else {})
        if activation == "SiLU":
            with pytest.raises(TomatodetError, match=r"model\.neck\.act_cfg is SiLU, but .* with ReLU"):
                prepare_test(cfg, read_checkpoint(tmp_path / "relu.pth"))
        else:
            prepare_test(cfg, read_checkpoint(tmp_path / "relu.pth"))
            assert cfg.model.neck.act_cfg.type == "ReLU" and "act_cfg" not in cfg.model.backbone


def test_existing_weights_are_never_overwritten(trained_run, discs, tmp_path, monkeypatch, no_report):
    config, expected = trained_run.parent / "tiny.py", (trained_run / "best.pth").read_bytes()
    with pytest.raises(TomatodetError, match="`resume`"):
        train(config, discs, work_dir=trained_run)
    with pytest.raises(TomatodetError, match="imgsz=128"):
        train(config, work_dir=trained_run, resume=True, imgsz=160)
    with pytest.raises(TomatodetError, match="do not fit"):
        train("yolo11n", work_dir=trained_run, resume=True, epochs=13, imgsz=128, batch=4)
    with lock_directory(trained_run), pytest.raises(TomatodetError, match="another run is writing"):
        train(config, work_dir=trained_run, resume=True)
    assert train(config, work_dir=trained_run, resume=True) == trained_run
    assert (trained_run / "best.pth").read_bytes() == expected and (trained_run / "metrics.json").exists()

    monkeypatch.chdir(tmp_path)
    shutil.copytree(trained_run, "work_dirs/tiny")
    assert train(config, discs, epochs=1).name == "tiny-2"


def test_training_stops_early_without_improvement(discs, tmp_path, monkeypatch, no_report):
    monkeypatch.setattr(checkpoint, "compute_fitness", lambda runner, row: -row["epoch"])
    config = write_tiny_config(tmp_path, "default_hooks = dict(best_and_last=dict(early_stop_epochs=1))")
    assert len(read_history_rows(train(config, discs, epochs=9, work_dir=tmp_path / "run"))) == 2


def test_diverged_loss_stops_the_run_before_a_checkpoint(discs, tmp_path):
    with pytest.raises(TomatodetError, match=r"loss_\w+ is (nan|inf) in epoch 1; lower optim_wrapper"):
        options = {"head_train_cfg.class_weight": 1e39}
        train(write_tiny_config(tmp_path), discs, work_dir=tmp_path / "run", cfg_options=options)
    assert not any(tmp_path.glob("run/*.pth"))


def test_card_inherits_images_and_licenses_of_start_and_teacher(trained_run, tmp_path):
    card, state_dict, _ = read_checkpoint(trained_run / "best.pth")
    save_checkpoint(tmp_path / "start.pth", state_dict, replace(card, licenses=["A"], trained_on=[]))
    save_checkpoint(tmp_path / "teacher.pth", state_dict, replace(card, licenses=["B"]))
    data = write_discs(tmp_path / "data", seed=2)
    shutil.copy(trained_run.parent / "discs/train/train-0.png", data / "val/val-0.png")
    config = write_tiny_config(tmp_path, f"teacher = {str(tmp_path / 'teacher.pth')!r}")
    work_dir = train(config, data, weights=tmp_path / "start.pth", work_dir=tmp_path / "run")

    card = read_checkpoint(work_dir / "best.pth").card
    assert card.licenses == ["A", "B"] and len(card.trained_on) == 64 + 10
    assert json.loads((work_dir / "metrics.json").read_text())["photos"] == 2


@pytest.mark.slow
def test_student_learns_from_its_teacher_alone(trained_run, tmp_path, no_report):
    options = {"teacher": str(trained_run / "best.pth"), "model.bbox_head.loss_bbox.loss_weight": 0}
    options |= {"head_train_cfg.class_weight": 0, "head_train_cfg.dfl_weight": 0}
    config, data = trained_run.parent / "tiny.py", trained_run.parent / "discs"
    last_row = read_history_rows(train(config, data, seed=1, work_dir=tmp_path, cfg_options=options))[-1]
    assert float(last_row["loss_cls"]) == 0 and float(last_row["map50"]) > 0.5


@pytest.mark.parametrize("keep_clusters", [True, False])
def test_fine_tuning_without_cluster_labels_keeps_the_cluster_class(
    keep_clusters, trained_run, tmp_path, no_report
):
    """The starting weights call red discs clusters, and the new data annotates only the green ones."""
    card, state_dict, _ = read_checkpoint(trained_run / "best.pth")
    save_checkpoint(tmp_path / "start.pth", state_dict, replace(card, classes=("green", "cluster")))
    data = write_discs(tmp_path / "data", train_count=32, seed=3)
    for path in data.glob("*/annotations.json"):
        coco = json.loads(path.read_text())
        annotations = [entry for entry in coco["annotations"] if entry["category_id"] == 1]
        path.write_text(
            json.dumps({**coco, "annotations": annotations, "categories": coco["categories"][:1]})
        )
    config = write_tiny_config(tmp_path, f"keep_clusters = {keep_clusters}\ntrain_cfg = dict(val_interval=9)")
    work_dir = train(config, data, epochs=3, weights=tmp_path / "start.pth", work_dir=tmp_path / "run")
    train(config, epochs=4, work_dir=work_dir, resume=True)

    card, state_dict, _ = read_checkpoint(work_dir / "last.pth")
    assert card.classes == ("green", "cluster")[: 1 + keep_clusters]
    if keep_clusters:
        save_checkpoint(tmp_path / "end.pth", state_dict, replace(card, classes=("green", "fully_ripe")))
        test_data = trained_run.parent / "discs"
        metrics = evaluate_config(config, tmp_path / "end.pth", test_data, work_dir=tmp_path / "test")
        assert metrics["per_class"]["fully_ripe"]["map50"] > 0.8


def test_repeated_data_and_class_role_options(discs, tmp_path, no_report):
    other, work_dir = write_discs(tmp_path / "other", seed=4), tmp_path / "run"
    arguments = ["--data", discs, "--data", other, "--class-role", "green=other", "--work-dir", work_dir]
    with pytest.raises(SystemExit) as exit_info:
        main(["train", *map(str, [write_tiny_config(tmp_path), *arguments])])
    card = read_checkpoint(work_dir / "best.pth").card
    assert not exit_info.value.code and len(card.trained_on) == 20 and card.roles == ("other", "fruit")


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("base_lr", "base_lr"),
        ("max_epochs", "max_epochs"),
        ("env_cfg.cudnn", "env_cfg.cudnn"),
        ("default_hooks.checkpoint.intervall", "intervall"),
        ("optim_wrapper.optimizer.rate", "rate"),
        ("optim_wrapper.paramwise_cfg.custom_keys.backbon_e.lr_mult", "backbon_e"),
        ("param_scheduler.warmup", "warmup"),
        ("head_train_cfg.box_weight", "box_weight"),
        ("train_cfg.epochs", "epochs"),
        ("train_dataloader.dataset.size", "size"),
        ("model.bbox_head.head_module.num_classes", "num_classes"),
    ],
)
def test_option_without_effect_is_refused_by_name(key, message, discs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(TomatodetError, match=message):
        train(write_tiny_config(tmp_path), discs, cfg_options={key: 1})
    assert not list(tmp_path.glob("work_dirs/*"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["yolo12"], "neither a config"),
        (["yolo11n"], "--data"),
        (["yolo11n", "--data", "missing"], "missing"),
        (["yolo11n", "--imgsz", "300"], "multiple of 32"),
        (["yolo11n", "--epochs", "0"], "at least 1"),
        (["yolo11n", "--weights", "missing.pth"], "missing.pth"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message):
        main(["train", *arguments])
    assert not list(tmp_path.glob("work_dirs/*"))


@pytest.mark.slow
@pytest.mark.parametrize("model", ["afbf-yolo-edge", "sn-yolo-edge"])
def test_edge_model_trains_by_name(model, scenes, tmp_path):
    work_dir = train(model, scenes, epochs=1, imgsz=128, weights="none", work_dir=tmp_path)
    assert all(
        tensor.isfinite().all() for tensor in read_checkpoint(work_dir / "best.pth").state_dict.values()
    )
