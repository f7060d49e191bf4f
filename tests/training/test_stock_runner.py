"""Our configs under `Runner.from_cfg`, and the effect of mmengine's standard keys."""

import pickle

import pytest
import torch
from mmdet.structures import DetDataSample
from mmengine import Config
from mmengine.hooks import Hook
from mmengine.registry import MODELS, RUNNERS
from mmengine.runner import Runner
from mmengine.structures import InstanceData
from tests.training.helpers import read_history_rows, write_tiny_config

from tomatodet.apis.evaluate_config import evaluate_config
from tomatodet.apis.train import train
from tomatodet.checkpoint.io import load_model, read_checkpoint
from tomatodet.stack.config_files import find_config
from tomatodet.utils.errors import TomatodetError


def build_runner(config, work_dir, **options):
    cfg = Config.fromfile(config)
    cfg.merge_from_dict({"work_dir": str(work_dir), "log_level": "ERROR", **options})
    return Runner.from_cfg(cfg)


def read_weights(path):
    return read_checkpoint(path).state_dict


class Callback(Hook):
    def __init__(self, **callbacks):
        vars(self).update(callbacks)


@pytest.mark.parametrize("model", ["afbf-yolo", "sn-yolo"])
def test_stock_runner_fine_tunes_and_tests_zoo_weights(model, discs, tmp_path):
    options = {"data_root": str(discs), "imgsz": 128, "train_cfg.max_epochs": 1, "keep_classes": True}
    options |= {"optim_wrapper.amp": False, "train_dataloader.dataset.indices": 4}
    build_runner(find_config(model), tmp_path / "run", **options).train()
    detector, card = load_model(tmp_path / "run/best.pth")
    assert card.classes[:2] == ("green", "fully_ripe") and card.imgsz == 128 and card.licenses
    assert detector.bbox_head.num_classes == len(card.classes)

    options["load_from"] = str(tmp_path / "run/best.pth")
    scores = build_runner(find_config(model), tmp_path / "test", **options).test()
    expected = float(read_history_rows(tmp_path / "run")[0]["map50_95"])
    assert expected > 0 and scores["map50_95"] == pytest.approx(expected, abs=1e-5)


def test_stock_runner_and_train_command_give_the_same_weights(discs, tmp_path, no_report):
    config = write_tiny_config(tmp_path, f"data_root = {str(discs)!r}\ntrain_cfg = dict(max_epochs=2)")
    train(config, work_dir=tmp_path / "command")

    def interrupt(runner, **_):
        if runner.epoch == 1:
            raise KeyboardInterrupt

    runner = build_runner(config, tmp_path / "stock")
    runner.register_hook(Callback(after_train_iter=interrupt))
    with pytest.raises(KeyboardInterrupt):
        runner.train()
    with pytest.raises(TomatodetError, match="another run's weights"):
        build_runner(config, tmp_path / "stock").train()
    build_runner(config, tmp_path / "stock", resume=True).train()
    actual, expected = (read_weights(tmp_path / name / "last.pth") for name in ("stock", "command"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("mode", ["train", "resume", "test"])
def test_stock_runner_never_executes_weights(mode, discs, tmp_path):
    class CreatesFile:
        def __reduce__(self):
            return open, (str(tmp_path / "executed"), "w")

    torch.save({"state_dict": CreatesFile()}, tmp_path / "weights.pth")
    options = {
        "data_root": str(discs),
        "load_from": str(tmp_path / "weights.pth"),
        "resume": mode == "resume",
    }
    runner = build_runner(write_tiny_config(tmp_path), tmp_path / "run", **options)
    with pytest.raises(TomatodetError, match=r"weights\.pth"):
        runner.test() if mode == "test" else runner.train()
    assert not (tmp_path / "executed").exists()


def test_runner_type_supports_stock_loops_and_amp(discs, tmp_path):
    extra = f"""
data_root, work_dir, log_level = {str(discs)!r}, {str(tmp_path / "run")!r}, "ERROR"
train_cfg, val_cfg = dict(type="EpochBasedTrainLoop"), dict(type="ValLoop")
optim_wrapper = dict(type="AmpOptimWrapper", loss_scale="dynamic")
"""
    RUNNERS.build(Config.fromfile(write_tiny_config(tmp_path, extra))).train()
    assert load_model(tmp_path / "run/best.pth")[1].classes == ("green", "fully_ripe")


def test_saved_config_runs_again_on_other_data(discs, scenes, tmp_path, no_report):
    train(write_tiny_config(tmp_path), discs, work_dir=tmp_path / "first")
    build_runner(tmp_path / "first/tiny.py", tmp_path / "second", data_root=str(scenes), imgsz=160).train()
    card = read_checkpoint(tmp_path / "second/best.pth").card
    assert len(card.classes) == 5 and card.imgsz == 160


def test_standard_keys_take_effect(discs, tmp_path):
    extra = f"""
data_root = {str(discs)!r}
train_cfg = dict(max_epochs=3)
optim_wrapper = dict(accumulative_counts=2, paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0))))
auto_scale_lr = dict(enable=True, base_batch_size=16)
param_scheduler = [dict(type="MultiStepLR", milestones=[1, 2], gamma=0.5)]
val_evaluator = dict(_delete_=True, type="mmdet.CocoMetric")
default_hooks = dict(checkpoint=dict(interval=2, save_best="coco/bbox_mAP"))
"""
    runner, initial = build_runner(write_tiny_config(tmp_path, extra), tmp_path / "run"), {}
    runner.register_hook(
        Callback(
            before_train=lambda _: initial.update({k: v.clone() for k, v in runner.model.named_parameters()})
        )
    )
    runner.train()

    trained = read_checkpoint(tmp_path / "run/last.pth")
    changed = {
        name.split(".")[0] for name, tensor in initial.items() if not tensor.equal(trained.state_dict[name])
    }
    assert changed == {"neck", "bbox_head"}
    assert max(group["lr"] for group in runner.optim_wrapper.optimizer.param_groups) == 0.01 / 4 / 4
    assert trained.training["ema_state_dict"]["steps"] == 5  # 9 batches, in pairs
    assert all(row["coco/bbox_mAP"] for row in read_history_rows(tmp_path / "run"))
    assert [path.name for path in tmp_path.glob("run/epoch_2.pth")] and any(
        tmp_path.glob("run/best_coco_*.pth")
    )
    assert torch.load(tmp_path / "run/epoch_2.pth", weights_only=True)["meta"]["epoch"] == 2
    assert load_model(tmp_path / "run/epoch_2.pth")[1].classes == ("green", "fully_ripe")


@pytest.mark.parametrize("hooks", ["[]", "[dict(type='EMAHook', momentum=0.3)]"], ids=["own", "stock"])
def test_saved_weights_are_the_validated_average(hooks, discs, tmp_path):
    extra = (
        f"data_root = {str(discs)!r}\ncustom_hooks = {hooks}\ndefault_hooks = dict(average=dict(horizon=1))"
    )
    runner, validated = build_runner(write_tiny_config(tmp_path, extra), tmp_path / "run"), {}

    def copy_weights(runner, **_):
        validated.update({name: tensor.clone() for name, tensor in runner.model.state_dict().items()})

    runner.register_hook(Callback(before_val_iter=copy_weights))
    runner.train()
    saved = read_weights(tmp_path / "run/best.pth")
    torch.testing.assert_close(saved, validated, rtol=0, atol=0, check_device=False)
    name, parameter = next(runner.model.named_parameters())
    assert not saved[name].equal(parameter.cpu())


def test_iteration_based_loop_records_each_validation(discs, tmp_path, no_report):
    extra = """
train_cfg = dict(_delete_=True, type="IterBasedTrainLoop", max_iters=5, val_interval=3)
train_dataloader = dict(sampler=dict(type="InfiniteSampler"))
log_processor = dict(by_epoch=False)
"""
    work_dir = train(write_tiny_config(tmp_path, extra), discs, work_dir=tmp_path / "run")
    rows = read_history_rows(work_dir)
    assert len(rows) == 2 and float(rows[1]["lr"]) == pytest.approx(
        0.01 * 4 / 30 * (1 - 0.98 * 0.5 / 0.7), 1e-5
    )
    train(tmp_path / "tiny.py", work_dir=work_dir, resume=True, cfg_options={"train_cfg.max_iters": 6})
    assert read_checkpoint(work_dir / "last.pth").training["meta"]["iter"] == 6


def test_validation_uses_the_training_dtype(discs, tmp_path):
    options = {"data_root": str(discs), "optim_wrapper.dtype": "bfloat16"}
    runner, dtypes = build_runner(write_tiny_config(tmp_path), tmp_path / "run", **options), set()
    runner.model.neck.register_forward_hook(
        lambda neck, _, outputs: dtypes.add((neck.training, outputs[0].dtype))
    )
    runner.train()
    assert dtypes == {(True, torch.bfloat16), (False, torch.bfloat16)}


def test_metric_scores_a_stock_dataset_as_it_scores_ours(trained_run, discs, tmp_path):
    extra = f"""
test_dataloader = dict(dataset=dict(
    _delete_=True,
    type="mmdet.CocoDataset",
    data_root={str(discs)!r},
    ann_file="val/annotations.json",
    data_prefix=dict(img="val"),
    metainfo=dict(classes=("green", "fully_ripe")),
    test_mode=True,
    pipeline=[
        dict(type="LoadImageFromFile"),
        dict(type="mmdet.Resize", scale=(128, 128)),
        dict(type="mmdet.LoadAnnotations"),
        dict(type="mmdet.PackDetInputs", meta_keys=("img_id", "img_path", "ori_shape", "scale_factor")),
    ],
))
test_evaluator = [
    dict(type="mmyolo.TomatoMetric"),
    dict(type="mmdet.CocoMetric", ann_file={str(discs / "val/annotations.json")!r}),
]
"""
    config, weights = write_tiny_config(tmp_path, extra), trained_run / "best.pth"
    scores = build_runner(config, tmp_path / "stock", load_from=str(weights)).test()
    expected = evaluate_config(trained_run.parent / "tiny.py", weights, discs, work_dir=tmp_path / "own")
    assert scores["map50_95"] == pytest.approx(expected["map50_95"]) and expected["map50_95"] > 0.1
    assert scores["map50_95"] == pytest.approx(scores["coco/bbox_mAP"], abs=1e-3)


def test_test_tool_writes_result_files_with_tta(trained_run, discs, tmp_path):
    arguments = dict(work_dir=tmp_path / "test", out=tmp_path / "out.pkl", tta=True, split="train")
    options = {"test_dataloader.dataset.indices": 5}
    metrics = evaluate_config(
        trained_run.parent / "tiny.py", trained_run / "best.pth", discs, cfg_options=options, **arguments
    )
    assert metrics["split"] == "train" and metrics["map50"] > 0.8
    assert len(pickle.loads((tmp_path / "out.pkl").read_bytes())) == 5
    assert (tmp_path / "test/results.bbox.json").stat().st_size > 100


def test_losses_reach_the_host_only_when_they_are_logged(discs, tmp_path):
    options = {"data_root": str(discs), "train_dataloader.batch_size": 2, "default_hooks.logger.interval": 3}
    runner, counts = build_runner(write_tiny_config(tmp_path), tmp_path / "run", **options), []
    keys = ("train/loss", "train/grad_norm")

    def count_scalars(runner, **_):
        scalars = runner.message_hub.log_scalars
        counts.append([len(scalars[key].data[0]) if key in scalars else 0 for key in keys])

    runner.register_hook(Callback(after_train_iter=count_scalars))
    runner.train()
    assert counts == [[count] * 2 for count in (0, 0, 3, 3, 5)]
    assert isinstance(runner.optim_wrapper.grad_norm, torch.Tensor)


def test_tta_merges_a_flipped_rotated_box_with_the_original(tmp_path):
    cfg = Config.fromfile(write_tiny_config(tmp_path, model="yolov8n-obb"))
    del cfg.model.bbox_head.head_module.widen_factor
    model = MODELS.build({**cfg.tta_model, "module": cfg.model})

    def create_sample(flip, box, score):
        instances = InstanceData(
            bboxes=torch.tensor([box]), scores=torch.tensor([score]), labels=torch.tensor([0])
        )
        metainfo = {"flip": flip, "flip_direction": "horizontal", "ori_shape": (100, 200)}
        return DetDataSample(metainfo=metainfo, pred_instances=instances)

    copies = [
        create_sample(False, [51, 40, 60, 10, 0.7], 0.5),
        create_sample(True, [150, 40, 60, 10, -0.7], 0.9),
    ]
    [merged] = model.merge_preds([copies])
    torch.testing.assert_close(merged.pred_instances.bboxes, torch.tensor([[50, 40, 60, 10, 0.7]]))
