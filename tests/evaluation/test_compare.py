import csv
import json
import lzma
import shutil
from pathlib import Path

import numpy as np
import pytest
from tests.training.helpers import read_history_rows, write_discs, write_tiny_config

from tomatodet.apis.compare import compare
from tomatodet.apis.evaluate import evaluate
from tomatodet.apis.studies import STUDIES, create_config_row
from tomatodet.cli.main import main
from tomatodet.evaluation.bootstrap import compute_gain
from tomatodet.inference.profile import Profile
from tomatodet.reports import model_cost
from tomatodet.stack.configs import config_dir
from tomatodet.utils.errors import TomatodetError


def read_rows(directory):
    lines = (directory / "table.csv").read_text("utf-8-sig").splitlines()
    return {row["model"]: row for row in csv.DictReader(lines)}


def merge_into_tomato(records):
    for record in records:
        fruit = [detection for detection in record["detections"] if detection["label"] != "cluster"]
        record["detections"] = [{**detection, "label": "tomato"} for detection in fruit]
    return records


def get_checkpoint_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*.pth")}


def test_gains_are_relative_to_the_first_row(dataset, save_predictions, tmp_path):
    sources = [
        save_predictions("half.jsonl", 2),
        save_predictions("same.jsonl", 2),
        f"all_annotations={save_predictions('all.jsonl')}",
        *(f"seeds={save_predictions(f'{step}.jsonl', step)}" for step in (3, 4)),
        save_predictions("fruit.jsonl", edit=merge_into_tomato),
    ]
    directory = compare(sources, dataset.root, out=tmp_path / "out")
    rows = read_rows(directory)
    verdicts = [row["map50_gain_verdict"] for row in rows.values()]
    assert verdicts == ["", "within noise", "better, on one seed", "worse, on one seed", ""]
    assert (rows["same"]["map50_gain_low"], rows["same"]["map50_gain_high"]) == ("0.0", "0.0")
    low, gain, high = (float(rows["all_annotations"][f"map50_gain{end}"]) for end in ("_low", "", "_high"))
    assert low < gain < high
    assert gain == pytest.approx(1 - float(rows["half"]["map50"]), abs=1e-4)
    assert (rows["seeds"]["seeds"], float(rows["seeds"]["map50_std"]) > 0) == ("2", True)
    markdown = (directory / "table.md").read_text()
    assert "Not comparable with half, for other classes or another box type: fruit." in markdown
    assert r"all\_annotations & 1 & 100.0" in (directory / "table.tex").read_text()
    assert len(list(directory.glob("plots/side_by_side_*.jpg"))) == 4


def test_runs_are_compared_on_their_shared_images(dataset, save_predictions, tmp_path, without_figures):
    evaluate(save_predictions(), dataset.root, out=tmp_path / "run")
    path = tmp_path / "run" / "predictions.jsonl"
    path.write_text("\n".join(path.read_text().splitlines()[:5]))
    other = save_predictions("other.jsonl", edit=lambda records: records[:5])
    directory = compare([tmp_path / "run", other], out=tmp_path / "out")
    assert [row["map50"] for row in read_rows(directory).values()] == ["1.0", "1.0"]
    assert "Scored on 5 images" in (directory / "table.md").read_text()
    with pytest.raises(TomatodetError, match="overwrite"):
        compare([tmp_path / "run", other], out=tmp_path / "run")


@pytest.mark.parametrize(
    ("values", "baseline", "deviation", "image_count", "expected"),
    [
        ([0.71, 0.712, 0.708], [0.70, 0.701, 0.699], 0.002, 75, "better"),
        ([0.70, 0.701, 0.699], [0.71, 0.712, 0.708], 0.002, 75, "worse"),
        ([0.69, 0.71, 0.73], [0.68, 0.70, 0.72], 0.002, 75, "within seed noise"),
        ([0.71, 0.712, 0.708], [0.70, 0.701, 0.699], 0.01, 75, "within noise"),
        ([0.71], [0.70], 0.002, 3, "undecided: too few images"),
    ],
)
def test_verdicts(values, baseline, deviation, image_count, expected):
    differences = np.random.default_rng(0).normal(np.mean(values) - np.mean(baseline), deviation, 1000)
    assert compute_gain(values, baseline, differences, image_count).verdict == expected


def test_every_study_config_exists():
    configs = {config for rows in STUDIES.values() for config in rows.values()}
    assert [config for config in configs if not (config_dir() / config).is_file()] == []


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["afbf-ablation"], "needs --data"),
        (["afbf-ablatoin"], "not a study"),
        (["missing.py", "--data", "."], "missing.py"),
        (["."], "not a finished run"),
        (["afbf-ablation", "--seeds", "a"], "a count"),
        (["afbf-ablation", "--seeds", "42"], "write 42,"),
    ],
)
def test_invalid_arguments_are_refused_without_output(args, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message):
        main(["compare", *args])
    assert list(tmp_path.iterdir()) == []


def write_config(path, base, overrides=""):
    path.write_text(f"_base_ = {str(base)!r}\n{overrides}\n")
    return path


def test_config_rows_train_once_with_their_own_recipe(tmp_path, without_figures):
    data, short = write_discs(tmp_path / "discs"), write_tiny_config(tmp_path)
    configs = [f"short={short}", write_config(tmp_path / "long.py", short, "train_cfg = dict(max_epochs=2)")]
    options = {"seeds": [3], "out": tmp_path / "out", "cost": False}
    assert list(read_rows(compare(configs, data, **options))) == ["short", "long"]
    for stem, epoch_count in (("tiny", 1), ("long", 2)):
        (run,) = (tmp_path / "out" / "runs").glob(f"{stem}-*/seed-3")
        assert json.loads((run / "metrics.json").read_text())["seed"] == 3
        assert len(read_history_rows(run)) == epoch_count

    expected_times = get_checkpoint_times(tmp_path)
    compare(configs, data, **options)
    assert get_checkpoint_times(tmp_path) == expected_times
    with pytest.raises(TomatodetError, match="holds a study"):
        compare(configs, data, **options, epochs=3)
    assert (tmp_path / "out" / "table.md").exists()


@pytest.mark.slow
def test_third_party_config_is_trained_and_profiled_beside_a_tomatodet_config(tmp_path):
    data = write_discs(tmp_path / "discs", train_count=4, val_count=2)
    rival = write_config(
        tmp_path / "rtmdet.py",
        "mmdet::rtmdet/rtmdet_tiny_8xb32-300e_coco.py",
        "model = dict(backbone=dict(init_cfg=None))",
    )
    configs = [write_tiny_config(tmp_path), rival]
    with pytest.raises(TomatodetError, match="imgsz"):
        compare(configs, data, imgsz=128, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
    rows = read_rows(compare(configs, data, epochs=1, batch=4, out=tmp_path / "out"))
    assert rows["rtmdet"]["map50_gain_verdict"] == "undecided: too few images"
    assert int(rows["tiny"]["parameters"]) < 4e6 < int(rows["rtmdet"]["parameters"])


def test_format_1_study_keeps_its_finished_run_and_adds_a_seed(tmp_path, monkeypatch, without_figures):
    """Release 02c4853 wrote format_1/, with `work` named `runs` and the data's path for DATA_ROOT."""
    data, out = write_discs(tmp_path / "discs"), tmp_path / "out"
    shutil.copytree(Path(__file__).parent / "format_1", out)
    for path in filter(Path.is_file, out.rglob("*")):
        path.write_text(path.read_text().replace("DATA_ROOT", str(data)))
    run = (out / "work").rename(out / "runs") / "tiny" / "seed-0"
    checkpoint = Path(__file__).parents[1] / "training" / "format_1" / "last.pth.xz"
    (run / "last.pth").write_bytes(lzma.decompress(checkpoint.read_bytes()))
    config = write_tiny_config(tmp_path).rename(tmp_path / "tiny_n_study.py")
    monkeypatch.setitem(STUDIES, "tiny", {"Tiny": str(config)})
    options = {"epochs": 1, "imgsz": 128, "batch": 4, "out": out, "cost": False}

    expected_rows, expected_times = read_rows(out), get_checkpoint_times(run)
    assert read_rows(compare("tiny", data, **options)) == expected_rows
    assert read_rows(compare("tiny", data, seeds=[0, 1], **options))["Tiny"]["seeds"] == "2"
    assert get_checkpoint_times(run) == expected_times


def test_edited_base_config_gets_new_runs(tmp_path):
    base, config = tmp_path / "base.py", write_config(tmp_path / "mine.py", tmp_path / "base.py")

    def get_directory_name(base_text, recipe=None):
        base.write_text(base_text)
        return create_config_row("mine", config, recipe).directory_name

    original = get_directory_name("model = dict(depth=1)")
    assert get_directory_name("# a comment\nmodel = dict(depth=1)") == original
    assert get_directory_name("model = dict(depth=2)") != original
    assert get_directory_name("model = dict(depth=1)", "paper") != original


def test_third_party_model_is_profiled_only_with_the_users_config(monkeypatch, tmp_path, capsys):
    def profile(weights, imgsz, config):
        if config is None:
            raise TomatodetError("needs its config")
        return Profile(7, None, imgsz, "torch", 1, 2, 3)

    monkeypatch.setattr(model_cost, "profile", profile)
    metrics = {"weights": "best.pth", "imgsz": 320, "config": "stored.py"}
    assert model_cost.measure_cost(tmp_path, metrics, []) == {}
    assert "needs its config" in capsys.readouterr().err
    expected = {"parameters": 7, "latency_ms": 6, "imgsz": 320, "backend": "torch"}
    assert model_cost.measure_cost(tmp_path, metrics, ["mine.py"]) == expected


def test_edited_custom_module_gets_new_runs(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    module, config = tmp_path / "ablated_neck.py", tmp_path / "mine.py"
    config.write_text("model = dict(depth=1)\ncustom_imports = dict(imports=['ablated_neck'])")
    names = []
    for source in ("WIDTH = 1", "WIDTH = 1", "WIDTH = 2"):
        module.write_text(source)
        names.append(create_config_row("mine", config, None).directory_name)
    assert names[0] == names[1] != names[2]
