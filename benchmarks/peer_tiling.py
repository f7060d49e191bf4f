"""SAHI's side of tiling.py: the worker of peer_inference.py, with sliced prediction."""

from functools import cache

import numpy as np
import torch
from peer_inference import HANDLERS
from sahi import AutoDetectionModel
from sahi.predict import get_sliced_prediction
from timing import create_timer, serve_requests

from tomatodet.utils.parallel import get_core_count


@cache
def load_model(path: str, tile: int) -> object:
    return AutoDetectionModel.from_pretrained("ultralytics", model_path=path, image_size=tile, device="cpu")


def time_sliced_prediction(path: str, image_file: str, tile: int, overlap: float) -> float:
    """Return the seconds from the decoded image to merged detections, over all tiles and the full image."""
    model, rgb_image = load_model(path, tile), np.load(image_file)[..., ::-1].copy()
    torch.set_num_threads(get_core_count())
    slicing = {
        "slice_height": tile,
        "slice_width": tile,
        "overlap_height_ratio": overlap,
        "overlap_width_ratio": overlap,
    }
    return create_timer(lambda: get_sliced_prediction(rgb_image, model, verbose=0, **slicing))()


if __name__ == "__main__":
    serve_requests(lambda name, *arguments: {**HANDLERS, "slice": time_sliced_prediction}[name](*arguments))
