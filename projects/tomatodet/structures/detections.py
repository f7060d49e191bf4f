"""The detections of one image, and their JSON form."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tomatodet.structures.bbox import boxes_to_corners, points_to_boxes, rboxes_to_corners
from tomatodet.structures.class_names import get_class_roles
from tomatodet.utils.errors import TomatodetError

if TYPE_CHECKING:
    import supervision

# Below this ratio of long side to short side, an oriented box's angle is arbitrary.
MIN_ELONGATION = 1.2

_ARRAY_FIELDS = ("labels", "scores", "boxes", "rboxes", "positions", "diameters", "class_probs")


@dataclass(eq=False)
class Detections:
    """N detections, in descending order of score. Coordinates are pixels of the EXIF-transposed image.

    Attributes:
        classes: The model's C class names.
        width: The image's width.
        height: The image's height.
        labels: (N,) indices into `classes`.
        scores: (N,) from 0 to 1. A fruit's score is its total over the ripeness stages.
        boxes: (N, 4) x1, y1, x2, y2.
        rboxes: (N, 5) center x, center y, long side, short side, clockwise radians; from oriented models.
        positions: (N, 3) meters in the camera frame; NaN without valid depth.
        diameters: (N,) meters; NaN without valid depth.
        trusses: One dict per cluster, which refers to detections by index.
        class_probs: (N, C) probabilities, which sum to 1 over the classes that compete for a detection:
            for a fruit, the ripeness stages.
        roles: Each class's role (`fruit`, `cluster` or `other`); by default inferred from `classes`.
        error: Why the frame could not be read, on the empty result that `Detector.stream` yields for it.
    """

    classes: tuple[str, ...]
    width: int
    height: int
    labels: np.ndarray
    scores: np.ndarray
    boxes: np.ndarray
    rboxes: np.ndarray | None = None
    positions: np.ndarray | None = None
    diameters: np.ndarray | None = None
    trusses: list[dict[str, Any]] | None = None
    class_probs: np.ndarray | None = None
    roles: tuple[str, ...] = ()
    error: str | None = None

    def __post_init__(self) -> None:
        count, class_count = len(self), len(self.classes)
        item_shapes = {"boxes": (4,), "rboxes": (5,), "positions": (3,), "class_probs": (class_count,)}
        for name in _ARRAY_FIELDS:
            if (value := getattr(self, name)) is None:
                continue
            array = np.asarray(value, np.int64 if name == "labels" else np.float32)
            expected_shape = (count, *item_shapes.get(name, ()))
            if array.shape != expected_shape and (array.size or count):
                raise ValueError(f"{name} has shape {array.shape}; expected {expected_shape}")
            setattr(self, name, array.reshape(expected_shape))
        if count and not 0 <= self.labels.min() <= self.labels.max() < class_count:
            raise ValueError(f"labels must index the {class_count} classes")
        self.roles = tuple(self.roles) or get_class_roles(self.classes)
        if len(self.roles) != class_count:
            raise ValueError(f"roles has {len(self.roles)} entries for {class_count} classes")

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: int | slice | Sequence[int] | np.ndarray) -> "Detections":
        """Select detections. `trusses` is dropped, because its indices no longer apply."""
        selection = [index] if isinstance(index, int | np.integer) else index
        arrays = {name: getattr(self, name) for name in _ARRAY_FIELDS}
        selected = {name: array[selection] for name, array in arrays.items() if array is not None}
        return replace(self, trusses=None, **selected)

    @property
    def names(self) -> list[str]:
        """Each detection's class name."""
        return [self.classes[label] for label in self.labels.tolist()]

    @property
    def label_scores(self) -> np.ndarray:
        """(N,) the score of each label alone: `scores` times its probability. Per-class AP ranks by this."""
        if self.class_probs is None:
            return self.scores
        return self.scores * self.class_probs[np.arange(len(self)), self.labels]

    @property
    def oriented(self) -> bool:
        """Whether the detections have `rboxes`."""
        return self.rboxes is not None

    @property
    def native_boxes(self) -> np.ndarray:
        """The (N, 5) `rboxes` if oriented, otherwise the (N, 4) `boxes`."""
        return self.boxes if self.rboxes is None else self.rboxes

    @property
    def angle_reliable(self) -> np.ndarray:
        """(N,) whether each oriented box is elongated enough to have a direction."""
        if self.rboxes is None:
            return np.zeros(len(self), bool)
        sizes = self.rboxes[:, 2:4]
        return sizes.max(1) >= MIN_ELONGATION * sizes.min(1)

    def has_role(self, role: str) -> np.ndarray:
        """Return the (N,) mask of the detections whose class has `role`."""
        return np.array([class_role == role for class_role in self.roles], bool)[self.labels]

    def get_corners(self) -> np.ndarray:
        """Return the (N, 4, 2) corners of `rboxes` if oriented, otherwise of `boxes`."""
        return boxes_to_corners(self.boxes) if self.rboxes is None else rboxes_to_corners(self.rboxes)

    def to_json(self, image: object = "") -> dict[str, Any]:
        """Return a record of predictions.jsonl, in built-in types. `image` is stored as its path."""
        columns = {"label": self.names, "score": _to_list(self.scores, 5), "box": _to_list(self.boxes, 2)}
        if self.rboxes is not None:
            # Truncate toward zero: rounding could move an angle out of [-pi/2, pi/2).
            angles = np.trunc(self.rboxes[:, 4:].astype(np.float64) * 1e4) / 1e4
            columns["rbox"] = np.hstack([self.rboxes[:, :4].astype(np.float64).round(2), angles]).tolist()
            columns["angle_reliable"] = self.angle_reliable.tolist()
        if self.class_probs is not None:
            columns["class_probs"] = [
                {name: prob for name, prob in zip(self.classes, probs, strict=True) if prob}
                for probs in self.class_probs.astype(np.float64).round(4).tolist()
            ]
        if self.positions is not None:
            columns["position"] = _to_list(self.positions, 5)
        if self.diameters is not None:
            columns["diameter"] = _to_list(self.diameters, 5)
        entries = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        record = {"image": str(image), "width": int(self.width), "height": int(self.height)}
        record["detections"] = entries
        if self.trusses is not None:
            record["trusses"] = self.trusses
        if self.error:
            record["error"] = self.error
        return record

    @classmethod
    def from_json(cls, line: dict[str, Any], classes: Sequence[str] | None = None) -> "Detections":
        """Parse a record of predictions.jsonl.

        Args:
            line: What `to_json` returns. `box` may be omitted where `rbox` is given.
            classes: The class names; by default those that occur in `line`, sorted.

        Raises:
            TomatodetError: If a key is missing or a value is malformed.
        """
        try:
            entries = sorted(line["detections"], key=lambda entry: -entry["score"])
            if classes is None:
                names = (
                    name for entry in entries for name in (entry["label"], *entry.get("class_probs", ()))
                )
                classes = sorted(set(names))
            rboxes = _parse_column(entries, "rbox", 5)
            if rboxes is not None and not any("box" in entry for entry in entries):
                boxes = points_to_boxes(rboxes_to_corners(rboxes))
            else:
                boxes = np.array([entry["box"] for entry in entries])
            diameters = _parse_column(entries, "diameter", 1)
            detections = cls(
                classes=tuple(classes),
                width=int(line["width"]),
                height=int(line["height"]),
                labels=np.array([classes.index(entry["label"]) for entry in entries]),
                scores=np.array([entry["score"] for entry in entries]),
                boxes=boxes,
                rboxes=rboxes,
                positions=_parse_column(entries, "position", 3),
                diameters=None if diameters is None else diameters[:, 0],
                trusses=line.get("trusses") if entries == line["detections"] else None,
                class_probs=_parse_class_probs(entries, classes),
            )
        except KeyError as error:
            raise TomatodetError(f"a prediction lacks {error}") from error
        except (TypeError, ValueError, OverflowError, AttributeError) as error:
            raise TomatodetError(f"a prediction is malformed: {error}") from error
        if not (np.isfinite(detections.scores).all() and np.isfinite(detections.get_corners()).all()):
            raise TomatodetError("a prediction is malformed: a score or box is missing or not finite")
        return detections

    def to_supervision(self) -> "supervision.Detections":
        """Convert for supervision's annotators, trackers and zones."""
        import supervision
        from supervision.config import CLASS_NAME_DATA_FIELD, ORIENTED_BOX_COORDINATES

        optional_fields = {
            CLASS_NAME_DATA_FIELD: np.array(self.names, str),
            ORIENTED_BOX_COORDINATES: self.get_corners() if self.oriented else None,
            "class_probs": self.class_probs,
            "position": self.positions,
            "diameter": self.diameters,
        }
        data: dict[str, Any] = {name: array for name, array in optional_fields.items() if array is not None}
        return supervision.Detections(self.boxes, confidence=self.scores, class_id=self.labels, data=data)


def _to_list(array: np.ndarray, decimals: int) -> list[Any]:
    """Round for JSON; an item with a non-finite value becomes None."""
    finite_mask = np.isfinite(array).all(tuple(range(1, array.ndim))).tolist()
    values = array.astype(np.float64).round(decimals).tolist()
    return [value if is_finite else None for value, is_finite in zip(values, finite_mask, strict=True)]


def _parse_column(entries: list[dict[str, Any]], key: str, width: int) -> np.ndarray | None:
    """Return the (N, width) values of an optional key, with NaN where an entry lacks it."""
    if not any(key in entry for entry in entries):
        return None
    values = [np.full(width, np.nan) if entry.get(key) is None else np.ravel(entry[key]) for entry in entries]
    return np.array(values, np.float32).reshape(len(entries), width)


def _parse_class_probs(entries: list[dict[str, Any]], classes: Sequence[str]) -> np.ndarray | None:
    if not entries or not all("class_probs" in entry for entry in entries):
        return None
    return np.array(
        [[entry["class_probs"].get(name, 0) for name in classes] for entry in entries], np.float32
    )
