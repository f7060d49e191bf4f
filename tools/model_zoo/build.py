"""How each zoo model is made: what tools/build_zoo.py runs. Every step resumes, or is skipped once done."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tomatodet import Detector, TomatodetError, load_dataset, train
from tomatodet.apis.publish_model import publish_model
from tomatodet.checkpoint.zoo import ZooModel
from tomatodet.data.dataset import Dataset
from tomatodet.data.split import ensure_val_split

from .dataset import LabelDeriver
from .stage_classifier import StageClassifier

CONFIGS = {
    "afbf-yolo": "configs/afbf_yolo/afbf-yolo_n_zoo_tomato.py",
    "afbf-yolo-edge": "configs/afbf_yolo/afbf-yolo-edge_n_zoo_tomato.py",
    "sn-yolo": "configs/sn_yolo/sn-yolo_n_zoo_tomato.py",
    "sn-yolo-edge": "configs/sn_yolo/sn-yolo-edge_n_zoo_tomato.py",
}
LICENSE = "CC BY-NC-SA 4.0"
CREDITS = (
    "Laboro Tomato (Laboro.AI Inc.); tomatOD (Tsironis, Bourou and Stentoumis, 2020); Tomato Detection "
    "(Make ML); negatives from COCO (Lin et al., 2014), ImageNet (Deng et al., 2009), PlantDoc "
    "(Singh et al., 2020) and a Roboflow weed set (weed-zo3ve-2dfpq)"
)
HORIZONTAL_NOTES = (
    "The classes turning, ripe and cluster rest on derived labels: the two stages from the fraction of red "
    "or yellow skin, clusters from groups of touching fruit. Derived clusters leave out the stalk."
)
ORIENTED_NOTES = "Oriented labels are derived: the smallest rectangles around the fruit's polygons."
MAX_NEGATIVE_FRACTION = 0.02


@dataclass
class ZooBuild:
    """The steps from the four sets to published weights.

    Attributes:
        laboro: Laboro Tomato, with polygons. Its test split is never read.
        tomatod: tomatOD.
        makeml: Make ML's Tomato Detection. Only its boxes are read.
        negatives: Images without tomatoes.
        work_dir: Where the derived labels and the runs are kept.
        cfg_options: Overrides for the training config.
    """

    laboro: Path
    tomatod: Path
    makeml: Path
    negatives: Path
    work_dir: Path
    cfg_options: Mapping[str, Any] = field(default_factory=dict)

    def derive_datasets(self) -> list[Path]:
        """Write each set with derived labels, in the order of the recipe's `repeats`."""
        directories = {
            name: self.work_dir / "data" / name for name in ("laboro", "tomatod", "makeml", "negatives")
        }
        for name, directory in directories.items():
            if not directory.exists():
                self._create_deriver(name).write_dataset(self._load_source(name), directory)
        return list(directories.values())

    def _load_source(self, name: str) -> Dataset:
        return ensure_val_split(
            load_dataset(getattr(self, name), unlabelled_as_negatives=name == "negatives")
        )[0]

    def _create_deriver(self, name: str) -> LabelDeriver:
        if name == "tomatod":
            return LabelDeriver(far_fruit_detector=Detector("afbf-yolo", conf=0.4, imgsz=800, tile=0))
        if name == "makeml":
            return LabelDeriver(stage_classifier=StageClassifier(self._load_source("laboro")))
        return LabelDeriver(use_polygons=name == "laboro")

    def train_model(self, name: str) -> Path:
        """Train the zoo model `name` from random weights, and return its best checkpoint."""
        if name not in CONFIGS:
            raise TomatodetError(f"the zoo has {', '.join(CONFIGS)}, not {name!r}")
        config, datasets = Path(CONFIGS[name]).name, self.derive_datasets()
        run = train(
            config, datasets, work_dir=self.work_dir / name, resume=True, cfg_options=self.cfg_options
        )
        return run / "best.pth"

    def publish_model(self, name: str, checkpoint: Path, zoo: Path) -> ZooModel:
        """Quantize `checkpoint`, choose its threshold on the val splits, and add it to `zoo`."""
        is_oriented = name.startswith("sn-")
        # Scores are on the publishers' own labels. Only Laboro has polygons to score oriented boxes by.
        annotated = [self.laboro] if is_oriented else [self.laboro, self.tomatod, self.makeml]
        return publish_model(
            checkpoint,
            name,
            [*annotated, self.derive_datasets()[-1]],
            zoo,
            licence=LICENSE,
            training_data=CREDITS,
            config=CONFIGS[name],
            max_negative_fraction=MAX_NEGATIVE_FRACTION,
            notes=ORIENTED_NOTES if is_oriented else HORIZONTAL_NOTES,
        )
