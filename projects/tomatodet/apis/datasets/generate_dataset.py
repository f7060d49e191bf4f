"""`tomatodet data generate`."""

import json
from pathlib import Path

from tomatodet.data.synthetic import generate_dataset, generate_pan
from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.logging import logger
from tomatodet.utils.output_directory import atomic_directory, open_output_directory

DEFAULT_IMAGE_COUNT, DEFAULT_FRAME_COUNT = 40, 300
_FRAMES_PER_METER = 200


def generate_scenes(
    out: Path | str | None, count: int | None, seed: int, width: int, height: int, depth: bool, video: bool
) -> Path:
    """Write `generate_dataset`'s images or, with `video`, `pan.mp4` of `count` frames and `true_counts.json`.

    Returns:
        The output directory.
    """
    if depth and video:
        raise TomatodetError("a video has no depth images: give `depth` or `video`, not both")
    if not video:
        return generate_dataset(out, count or DEFAULT_IMAGE_COUNT, seed, width, height, depth=depth)
    frames = count or DEFAULT_FRAME_COUNT
    with open_output_directory(out, "generate") as directory, atomic_directory(directory) as staging:
        counts = generate_pan(staging / "pan.mp4", seed, frames, width, height, frames / _FRAMES_PER_METER)
        (staging / "true_counts.json").write_text(json.dumps(counts, indent=2))
    logger.info(f"{counts['fruit']} fruit on {counts['trusses']} trusses")
    return directory
