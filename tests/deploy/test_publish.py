import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
import yaml

from tomatodet import Detector, TomatodetError, evaluate
from tomatodet.apis.publish_model import publish_model
from tomatodet.checkpoint import zoo
from tomatodet.checkpoint.io import read_checkpoint, save_checkpoint


def write_negatives(directory):
    (directory / "images" / "val").mkdir(parents=True)
    (directory / "annotations").mkdir()
    cv2.imwrite(str(directory / "images" / "val" / "a.png"), np.full((96, 128, 3), 90, np.uint8))
    images = [{"id": 1, "file_name": "a.png", "width": 128, "height": 96}]
    coco = {"images": images, "annotations": [], "categories": [{"id": 1, "name": "tomato"}]}
    (directory / "annotations" / "val.json").write_text(json.dumps(coco))
    return directory


def test_published_model_runs_by_name_and_scores_as_listed(
    get_checkpoint, data_root, scene, tmp_path, monkeypatch
):
    monkeypatch.setenv("TOMATODET_ZOO", str(directory := tmp_path / "zoo"))
    directory.mkdir()
    replaced = {"Name": "mine", "Weights": "old.pth", "ONNX": "old.pth", "SHA256": {"old.pth": ""}}
    (directory / "metafile.yml").write_text(yaml.safe_dump({"Models": [replaced]}))
    (directory / "old.pth").touch()
    data = [data_root, write_negatives(tmp_path / "negatives")]
    model = publish_model(get_checkpoint("small"), "mine", data, directory, licence="CC0-1.0", int8=False)
    assert set(directory.iterdir()) == {
        zoo.resolve_checkpoint("mine"),
        model.runnable,
        directory / "metafile.yml",
    }
    assert model.checkpoint.stem == f"mine-{zoo.compute_file_digest(model.checkpoint)[:8]}"
    assert model.checkpoint.stat().st_size < 0.55 * get_checkpoint("small").stat().st_size
    assert "CC0-1.0" in zoo.describe_models()
    assert "Negative images with a detection" in model.entry["Metadata"]["At Confidence"]
    assert "cluster" in torch.load(model.checkpoint, weights_only=True)["meta"]["dataset_meta"]["classes"]

    exported, reference = (Detector("mine", 0.5, backend=name) for name in ("onnxruntime", "torch"))
    np.testing.assert_allclose(exported(scene).scores[:3], reference(scene).scores[:3], atol=0.01)
    assert exported.card == replace(reference.card, architecture=exported.card.architecture)
    assert (exported.card.licenses, exported.card.conf) == (
        ["CC0-1.0"],
        model.entry["Metadata"]["Confidence"],
    )
    (result,) = model.entry["Results"]
    map50 = evaluate("mine", data_root, out=tmp_path / "test")["map50"]
    assert map50 == pytest.approx(result["Metrics"]["mAP50"], abs=1e-4)

    model.runnable.write_bytes(model.runnable.read_bytes()[:-1])
    with pytest.raises(TomatodetError, match="checksum"):
        Detector("mine", backend="onnxruntime")


def test_publishing_cannot_relabel_a_descendant(get_checkpoint, data_root, tmp_path):
    card, state_dict, _ = read_checkpoint(get_checkpoint("small"))
    save_checkpoint(tmp_path / "a.pth", state_dict, replace(card, licenses=["CC BY-NC-SA 4.0"]))
    with pytest.raises(TomatodetError, match=r"descend from weights under CC BY-NC-SA 4\.0"):
        publish_model(tmp_path / "a.pth", "mine", [data_root], tmp_path / "zoo", licence="CC-BY-4.0")
    assert not (tmp_path / "zoo").exists()
