from pathlib import Path

import pytest
import yaml

from tomatodet.apis.export import score_backend
from tomatodet.checkpoint import zoo
from tomatodet.deploy.validation_set import ValidationSet
from tomatodet.inference.backend_selection import open_backend

ROOT = Path(__file__).parents[2]
SHIPPED = zoo.read_metafile(ROOT / "zoo")
# Only the fastest model is scored by default.
SCORED = [pytest.param(name, marks=() if name == "afbf-yolo-edge" else pytest.mark.slow) for name in SHIPPED]


def test_model_index_lists_every_config():
    imports = yaml.safe_load((ROOT / "model-index.yml").read_bytes())["Import"]
    entries = [entry for path in imports for entry in yaml.safe_load((ROOT / path).read_bytes())["Models"]]
    assert {ROOT / entry["Config"] for entry in entries} == set(ROOT.glob("configs/[!_]*/*.py"))


def test_zoo_is_under_35_mb():
    assert sum(path.stat().st_size for path in (ROOT / "zoo").iterdir()) < 35e6


@pytest.mark.parametrize("name", SHIPPED)
def test_shipped_model_carries_its_license(name):
    licenses = open_backend(SHIPPED[name].runnable).card.licenses
    assert " and ".join(licenses) == SHIPPED[name].entry["Metadata"]["Licence"]


@pytest.mark.parametrize("name", SCORED)
def test_shipped_model_scores_as_listed_and_loses_little_to_int8(name, real_data):
    listed = SHIPPED[name].entry["Results"][0]
    backends = open_backend(SHIPPED[name].runnable), open_backend(SHIPPED[name].checkpoint, "torch")
    validation_set = ValidationSet.read(real_data / listed["Dataset"], backends[0].card)
    int8_map50, float_map50 = (score_backend(backend, [validation_set])[0].map50 for backend in backends)
    assert int8_map50 == pytest.approx(listed["Metrics"]["mAP50"], abs=0.01)
    # Publishing limits the mean loss over all sets to 0.005; one set's is noisier.
    assert int8_map50 > float_map50 - 0.01
