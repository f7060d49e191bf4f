"""A detector as one ONNX graph: from a BGR image to the boxes and scores of the anchors that pass."""

import io
import warnings

import onnx
import torch
from torch import Tensor, nn

from tomatodet.deploy.graph_passes import fold_channel_swap
from tomatodet.deploy.sparse_head import DenseBranches, SparseBranches, can_be_sparse
from tomatodet.models.anchors import decode_distances, flatten_levels, generate_anchors
from tomatodet.models.box_type import is_oriented
from tomatodet.models.deploy_form import ImagePreprocessor, convert_to_deploy

OPSET = 17


class ExportedNetwork(nn.Module):
    """The deploy form of a detector with a `TaskAlignedHead`, between its preprocessing and its decoding."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = convert_to_deploy(model)
        self.preprocessor = ImagePreprocessor(self.model.data_preprocessor)
        self.head = self.model.bbox_head.head_module
        self.oriented = is_oriented(model)
        branch_lists = (
            [self.head.reg_preds, self.head.angle_preds] if self.oriented else [self.head.reg_preds]
        )
        self.box_branches = nn.ModuleList(
            (SparseBranches if can_be_sparse(branches) else DenseBranches)(branches)
            for branches in zip(*branch_lists, strict=True)
        )

    def forward(self, image: Tensor, min_score: Tensor) -> tuple[Tensor, Tensor]:
        """Map a (1, H, W, 3) BGR uint8 image and a (1,) threshold to (N, 4 or 5) boxes and (N, C) scores."""
        features = self.model.extract_feat(self.preprocessor(image))
        level_outputs = []
        for feature, stride, class_branch, box_branches in zip(
            features, self.head.featmap_strides, self.head.cls_preds, self.box_branches, strict=True
        ):
            scores = flatten_levels([class_branch(feature)])[0].sigmoid()
            mask = scores.sum(1) > min_score
            indices = mask.nonzero().flatten()
            anchors = torch.cat(generate_anchors([feature], [stride]), 1)  # x, y, stride
            level_outputs.append((scores[indices], anchors[indices], box_branches(feature, mask, indices)))
        scores, anchors, logits = (torch.cat(outputs) for outputs in zip(*level_outputs, strict=True))
        distance_channels = 4 * self.head.reg_max
        distances = decode_distances(logits[:, :distance_channels]) * anchors[:, 2:]
        angle_logits = logits[:, distance_channels:] if self.oriented else None
        return self.model.bbox_head.box_coder.decode(anchors[:, :2], distances, angle_logits), scores


def trace_model(model: nn.Module) -> onnx.ModelProto:
    """Trace `ExportedNetwork`, for inputs of any size that `letterbox` returns."""
    example_inputs = torch.zeros(1, 128, 160, 3, dtype=torch.uint8), torch.zeros(1)
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"), torch.no_grad(), torch.random.fork_rng(devices=[]):
        network = ExportedNetwork(model).eval()
        # The tracing exporter takes seconds on these networks, where the dynamo one takes minutes.
        torch.onnx.export(
            network,
            example_inputs,
            file,  # type: ignore[arg-type]
            input_names=["image", "min_score"],
            output_names=["boxes", "scores"],
            dynamic_axes={"image": {1: "height", 2: "width"}, "boxes": {0: "count"}, "scores": {0: "count"}},
            opset_version=OPSET,
            dynamo=False,
        )
    onnx_model = onnx.load_from_string(file.getvalue())
    if network.preprocessor.swap_channels:
        fold_channel_swap(onnx_model.graph)
    return onnx_model
