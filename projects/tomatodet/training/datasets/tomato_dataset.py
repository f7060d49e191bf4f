"""Labelled directories in any format, as an MMDetection dataset."""

import random
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.dataset import BaseDataset
from mmengine.dataset.base_dataset import force_full_init
from mmyolo.registry import DATASETS

from tomatodet.data.split import select_split
from tomatodet.evaluation.class_mapping import ClassMapping, build_class_mapping
from tomatodet.structures.bbox import rboxes_to_corners
from tomatodet.structures.class_names import HALF_RIPENED, get_class_roles, normalize_class_name
from tomatodet.structures.sample import Sample
from tomatodet.training.datasets.class_selection import UNUSED, select_classes
from tomatodet.training.datasets.image_store import ImageStore
from tomatodet.training.datasets.samplers import SampleKey
from tomatodet.training.datasets.sources import RecordedSplit, load_sources
from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.logging import logger


def relabel_sample(sample: Sample, labels: Sequence[int]) -> Sample:
    """The sample with each class id replaced by its entry in `labels`, without the `UNUSED` ones."""
    relabelled = np.array(labels, np.int64)[sample.labels]
    kept = np.flatnonzero(relabelled != UNUSED)
    polygons = None if sample.polygons is None else [sample.polygons[index] for index in kept]
    return Sample(
        sample.path,
        sample.width,
        sample.height,
        relabelled[kept],
        sample.boxes[kept],
        sample.crowd[kept],
        polygons,
    )


@DATASETS.register_module()
class TomatoDataset(BaseDataset):
    """One split of one or more labelled directories. It yields MMDetection's standard `instances`.

    `metainfo` holds `classes`, their `class_roles`, and `class_unions`: for each label past the last class,
    the classes that it may be.

    Args:
        data_root: A labelled directory in any format, or a list of them.
        split: `train`, `val`, `test` or `all`. The default is `val` in `test_mode`, otherwise `train`. A
            directory without a val split is split 8:2.
        ann_file: An annotation file, relative to `data_root`. All its images are used, in place of a split.
        imgsz: The long side, in pixels, at which tomatodet's transforms get the images.
        oriented: Give `bbox` as four corners, as `DOTADataset` does, and make `PackHulls` pack rotated boxes.
        keep_classes: With `oriented`, do not merge all fruit into `tomato` and drop clusters.
        class_roles: `fruit`, `cluster` or `other` by class name, where the name alone does not tell.
        repeats: For each data root, how many times an epoch shows each of its images. Default: once.
        recorded_split: An earlier dataset's `recorded_split`, to repeat its split.
        cache_mb: The memory for decoded images, in MiB.
        metainfo: Its `classes` chooses and orders the model's classes. They match the data's by name.
        filter_cfg: `filter_empty_gt` and `min_size`, as in MMDetection.
        **kwargs: `pipeline`, `indices`, `test_mode`, `lazy_init` and `max_refetch`, as in `BaseDataset`.
    """

    def __init__(
        self,
        data_root: str | Path | Sequence[str | Path] | None = None,
        split: str | None = None,
        ann_file: str = "",
        imgsz: int = 640,
        oriented: bool = False,
        keep_classes: bool = False,
        class_roles: Mapping[str, str] | None = None,
        repeats: Sequence[int] | None = None,
        recorded_split: RecordedSplit | None = None,
        cache_mb: int = 2048,
        metainfo: Mapping[str, Any] | None = None,
        filter_cfg: dict | None = None,
        **kwargs: Any,
    ) -> None:
        self.data_roots = [data_root] if isinstance(data_root, str | Path) else list(data_root or ())
        self.repeats = [1] * len(self.data_roots) if repeats is None else list(repeats)
        if len(self.repeats) != len(self.data_roots) or any(
            type(n) is not int or n < 1 for n in self.repeats
        ):
            raise TomatodetError(f"`repeats` needs a positive integer for each data root, not {repeats}")
        if ann_file and (len(self.data_roots) != 1 or split):
            raise TomatodetError("`ann_file` needs exactly one `data_root`, and excludes `split`")
        if unknown := set(filter_cfg or ()) - {"filter_empty_gt", "min_size"}:
            raise TomatodetError(f"TomatoDataset's `filter_cfg` has no key {sorted(unknown)}")
        self.split = split or ("val" if kwargs.get("test_mode") else "train")
        self.imgsz, self.oriented, self.keep_classes, self.cache_mb = imgsz, oriented, keep_classes, cache_mb
        self.class_roles, self.recorded_split = dict(class_roles or {}), recorded_split
        first_root = str(Path(self.data_roots[0]).absolute()) if self.data_roots else ""
        super().__init__(ann_file, metainfo, first_root, {}, filter_cfg, serialize_data=False, **kwargs)

    def __deepcopy__(self, memo: dict) -> "TomatoDataset":
        return self  # transforms copy their `results`, which refer to the dataset

    def load_data_list(self) -> list[dict]:
        if not self.data_roots:
            raise TomatodetError(
                "the dataset has no `data_root`: give a directory of labelled images as `data`"
            )
        sources = load_sources(self.data_roots, self.ann_file, self.recorded_split)
        self.source, self.recorded_split = sources.dataset, sources.recorded_split
        self.data_classes = self.source.classes
        if self.ann_file:
            samples = self.source.get_samples()
        else:
            if self.split == "train" and not self.test_mode:
                sources.validate()
            self.split, samples = select_split(self.source, self.split)
        self._select_classes()
        entries = [
            {"sample": each, "relabelled": relabel_sample(each, self.selection.labels)} for each in samples
        ]
        if not self.test_mode and not any(len(entry["relabelled"].labels) for entry in entries):
            raise TomatodetError(
                f"the {self.split} images of {self.source.root} have no annotations of "
                f"{list(self.selection.classes)}; the data has {list(self.data_classes)}"
            )
        repeats = (self.repeats[sources.source_indices[sample.path]] for sample in samples)
        return [entry for entry, count in zip(entries, repeats, strict=True) for _ in range(count)]

    def _select_classes(self) -> None:
        requested = self._metainfo.get("classes")
        requested = [requested] if isinstance(requested, str) else requested
        merge_fruit = self.oriented and not self.keep_classes
        self.selection = select_classes(self.data_classes, requested, merge_fruit, self.class_roles)
        classes, labels = self.selection.classes, self.selection.labels
        unused = [name for name, label in zip(self.data_classes, labels, strict=True) if label == UNUSED]
        if unused and not self.test_mode and self.pipeline.transforms:
            logger.info(f"The model has the classes {list(classes)}, so it does not train on {unused}.")
        overrides = {name: role for name, role in self.class_roles.items() if name in classes}
        self._metainfo.update(
            classes=classes,
            class_unions=self.selection.class_unions,
            class_roles=get_class_roles(classes, overrides),
        )

    def filter_data(self) -> list[dict]:
        options = {} if self.test_mode else self.filter_cfg or {}
        return [
            entry
            for entry in self.data_list
            if min(entry["sample"].width, entry["sample"].height) >= options.get("min_size", 0)
            and (len(entry["relabelled"].labels) or not options.get("filter_empty_gt"))
        ]

    def full_init(self) -> None:
        if not self._fully_initialized:
            super().full_init()
            self._build_image_store()

    def get_subset_(self, indices: Sequence[int] | int) -> None:
        super().get_subset_(indices)
        self._build_image_store()

    def get_subset(self, indices: Sequence[int] | int) -> "TomatoDataset":
        self.full_init()
        subset = object.__new__(type(self))
        subset.__dict__ = dict(vars(self))
        subset.get_subset_(indices)
        return subset

    def keep_images(self, samples: Sequence[Sample]) -> None:
        """Restrict the dataset, in place, to the images of `samples`, in that order."""
        self.full_init()
        indices = {entry["sample"].path: index for index, entry in enumerate(self.data_list)}
        self.get_subset_([indices[sample.path] for sample in samples])

    def _get_unserialized_subset(self, indices: Sequence[int] | int) -> list[dict]:
        if isinstance(indices, int):
            return self.data_list[:indices] if indices >= 0 else self.data_list[indices:]
        return [self.data_list[index] for index in indices]

    def _build_image_store(self) -> None:
        self.image_store = ImageStore(
            [entry["relabelled"] for entry in self.data_list], self.imgsz, self.cache_mb
        )
        if any(getattr(transform, "reads_image_store", False) for transform in self.pipeline.transforms):
            self.image_store.fill_cache()

    @property
    def samples(self) -> list[Sample]:
        """The images by `img_id`, with labels that index `data_classes`, to be scored by `class_mapping`."""
        self.full_init()
        return [self._prepare_for_scoring(entry["sample"]) for entry in self.data_list]

    def _get_members(self, data_class_id: int) -> list[int]:
        """The model classes that a dataset class trains."""
        label, class_count = self.selection.labels[data_class_id], len(self.selection.classes)
        if label >= class_count:
            return self.selection.class_unions[label - class_count]
        return [] if label == UNUSED else [label]

    @cached_property
    def _unscored_unions(self) -> dict[int, list[int]]:
        """For each "any stage" dataset class, the dataset classes that it may be."""
        members = [set(self._get_members(index)) for index in range(len(self.data_classes))]
        return {
            index: [other for other, subset in enumerate(members) if subset and subset < members[index]]
            for index, name in enumerate(self.data_classes)
            if len(members[index]) > 1 and normalize_class_name(name) != HALF_RIPENED
            if any(subset and subset < members[index] for subset in members)
        }

    def _prepare_for_scoring(self, sample: Sample) -> Sample:
        """A fruit of unknown stage becomes an ignore region of every stage."""
        labels = sample.labels.tolist()
        if self._unscored_unions.keys().isdisjoint(labels):
            return sample
        pairs = [
            (i, each) for i, label in enumerate(labels) for each in self._unscored_unions.get(label, [label])
        ]
        indices, new_labels = np.array(pairs).T
        crowd = sample.crowd[indices] | (new_labels != sample.labels[indices])
        polygons = sample.polygons and [sample.polygons[index] for index in indices]
        return Sample(
            sample.path, sample.width, sample.height, new_labels, sample.boxes[indices], crowd, polygons
        )

    @cached_property
    def class_mapping(self) -> ClassMapping:
        """How the model's classes are scored against `data_classes`. Unmatched classes are left out."""
        self.full_init()
        classes = self.selection.classes
        scored = {
            index: self._get_members(index)
            for index in range(len(self.data_classes))
            if index not in self._unscored_unions and self._get_members(index)
        }
        # A class is scored with the largest group that any dataset class puts it in.
        group_names: dict[int, str] = {}
        for index, members in sorted(scored.items(), key=lambda item: len(item[1])):
            group_name = self.data_classes[index] if len(members) > 1 else classes[members[0]]
            group_names.update(dict.fromkeys(members, group_name))
        model_names = {name: group_names.get(index, "") for index, name in enumerate(classes)}
        data_names = {
            f"data:{name}": group_names[scored[index][0]] if index in scored else ""
            for index, name in enumerate(self.data_classes)
        }
        overrides = {
            old: new for old, new in (model_names | data_names).items() if old.removeprefix("data:") != new
        }
        return build_class_mapping(classes, self.data_classes, overrides)

    @force_full_init
    def get_data_info(self, idx: int) -> dict:
        index = range(len(self))[idx]
        sample = self.data_list[index]["relabelled"]
        boxes = rboxes_to_corners(sample.get_rboxes()).reshape(-1, 8) if self.oriented else sample.boxes
        # Stock heads know no class unions, so they get those annotations as ignore regions.
        class_count, unions = len(self.selection.classes), self.selection.class_unions
        labels = np.array([*range(class_count), *(union[0] for union in unions)])[sample.labels]
        ignore_flags = sample.crowd | (sample.labels >= class_count)
        columns = boxes.tolist(), labels.tolist(), ignore_flags.tolist(), sample.get_polygons()
        instances = [
            {"bbox": box, "bbox_label": label, "ignore_flag": int(flag), "mask": [polygon.ravel().tolist()]}
            for box, label, flag, polygon in zip(*columns, strict=True)
        ]
        return {
            "img_id": index,
            "sample_idx": index,
            "img_path": str(sample.path),
            "width": sample.width,
            "height": sample.height,
            "instances": instances,
        }

    @force_full_init
    def get_cat_ids(self, idx: int) -> list[int]:
        return self.data_list[idx]["relabelled"].labels.tolist()

    def __getitem__(self, idx: int) -> dict:
        if isinstance(idx, SampleKey):
            # OpenMMLab's transforms use the global generators.
            np.random.seed((int(idx), idx.epoch, idx.seed))
            random.seed(hash((int(idx), idx.epoch, idx.seed)))
        return super().__getitem__(idx)

    def prepare_data(self, idx: int) -> Any:
        return self.pipeline({**self.get_data_info(idx), "dataset": self, "sample_key": idx})
