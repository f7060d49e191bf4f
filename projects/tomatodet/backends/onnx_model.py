"""The exported file: an ONNX graph that carries its model's card. Reading one does not import torch."""

import hashlib
import json
import zipfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tomatodet.checkpoint.migration import CARD_KEY, get_min_score_factor, read_card
from tomatodet.structures.letterbox import MIN_INPUT_SIZE, PAD_VALUE, STRIDE
from tomatodet.structures.model_card import ModelCard
from tomatodet.structures.nms import get_nms_iou, get_suppression_groups
from tomatodet.utils.cache import load_or_create
from tomatodet.utils.errors import TomatodetError

if TYPE_CHECKING:
    import onnx

MAX_BYTES = 2**31 - 1  # protobuf's limit
GRAPH_DOC_STRING = (
    "image: (1, H, W, 3) BGR uint8, its long side scaled to imgsz, padded on the right and below with"
    " pad_grey to a multiple of stride and at least min_side. min_score: (1,) float32. For each anchor"
    " whose class scores sum to more than min_score: boxes, (x1, y1, x2, y2) or (cx, cy, w, h, clockwise"
    " radians) in input pixels, and scores by class."
)


@dataclass(frozen=True)
class OnnxModel:
    """A serialized ONNX model.

    Args:
        content: The file's bytes.
        source: The file to name in error messages.
    """

    content: bytes
    source: str

    @classmethod
    def read(cls, path: Path) -> "OnnxModel":
        """Read a file. It is validated when its `card` is first accessed."""
        if path.stat().st_size > MAX_BYTES:
            raise TomatodetError(f"{path} is over 2 GB, too large to be a tomatodet weights file")
        return cls(path.read_bytes(), str(path))

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of `content`."""
        return hashlib.sha256(self.content).hexdigest()

    @cached_property
    def card(self) -> ModelCard:
        """The model's card, migrated to the current format."""
        return read_card(self._stored_card, self.source)

    @cached_property
    def min_score_factor(self) -> float:
        """What to multiply a threshold on the sum of class scores by, to get the graph's `min_score`."""
        return get_min_score_factor(self._stored_card)

    @cached_property
    def _stored_card(self) -> Any:
        # Cached on disk, since importing the ONNX parser would be a third of a short run.
        text = load_or_create(("card", self.digest), self._validate_and_extract_card)
        try:
            return json.loads(text)
        except ValueError as error:
            raise TomatodetError(f"{self.source} is damaged: its model card is not JSON") from error

    def _validate_and_extract_card(self) -> bytes:
        import onnx
        from google.protobuf.message import DecodeError

        try:
            model = onnx.load_from_string(self.content)
        except DecodeError as error:
            raise TomatodetError(f"{self.source} is damaged, or not a tomatodet weights file") from error
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        if CARD_KEY not in metadata:
            raise TomatodetError(
                f"{self.source} is not a tomatodet weights file: make one with `tomatodet export`"
            )
        if not _is_self_contained(model):
            raise TomatodetError(f"{self.source} is refused: it refers to other files or to custom operators")
        if metadata.get("graph_sha256") != _compute_graph_digest(model):
            raise TomatodetError(f"{self.source} is damaged: it does not match its own checksum")
        return metadata[CARD_KEY].encode()


def is_checkpoint(path: Path) -> bool:
    """Return whether torch should read the file, judging by its suffix or its being a zip archive."""
    return path.suffix.lower() in (".pth", ".pt") or zipfile.is_zipfile(path)


def _compute_graph_digest(model: "onnx.ModelProto") -> str:
    return hashlib.sha256(model.graph.SerializeToString()).hexdigest()


def _is_self_contained(model: "onnx.ModelProto") -> bool:
    """Return whether the model is one flat graph of standard operators, with no external tensors."""
    graph = model.graph
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    tensors = [*graph.initializer, *(attribute.t for attribute in attributes)]
    has_nested_data = any(
        attribute.HasField("g")
        or attribute.HasField("sparse_tensor")
        or attribute.graphs
        or attribute.tensors
        for attribute in attributes
    )
    has_external_data = any(tensor.external_data for tensor in tensors)
    has_custom_operators = any(node.domain for node in graph.node) or model.functions
    return not (has_nested_data or has_external_data or has_custom_operators or graph.sparse_initializer)


def attach_model_card(model: "onnx.ModelProto", card: ModelCard, source: object) -> OnnxModel:
    """Serialize a graph with its card, and with the settings that a program without tomatodet needs.

    Args:
        model: The graph. Its metadata is replaced in place.
        card: The model's card.
        source: The file to name in error messages.
    """
    import onnx

    metadata = {
        "classes": card.classes,
        "class_groups": get_suppression_groups(card.classes, card.roles).tolist(),
        "imgsz": card.imgsz,
        "stride": STRIDE,
        "min_side": MIN_INPUT_SIZE,
        "pad_grey": PAD_VALUE,
        "conf": card.conf,
        "nms_iou": get_nms_iou(card.oriented),
        "licenses": card.licenses,
        CARD_KEY: card.to_dict(),
    }
    model.doc_string = GRAPH_DOC_STRING
    properties = {key: json.dumps(value) for key, value in metadata.items()}
    onnx.helper.set_model_props(model, {**properties, "graph_sha256": _compute_graph_digest(model)})
    return OnnxModel(model.SerializeToString(), str(source))
