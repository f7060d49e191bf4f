"""Writing generated scenes as RGB-D images, COCO datasets and videos."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from tomatodet.data.formats.coco import encode_coco
from tomatodet.data.image_io import write_image
from tomatodet.data.synthetic.row import CLASSES, Scene, render_pan, render_scene
from tomatodet.structures.sample import Sample
from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.fileio import atomic_path
from tomatodet.utils.output_directory import atomic_directory, open_output_directory
from tomatodet.utils.progress import track_progress

PAN_FPS = 30


def save_scene(
    scene: Scene, image_path: Path, depth_path: Path | None = None, intrinsics_path: Path | None = None
) -> None:
    """Write the image and, if given a path, its 16-bit depth PNG in millimeters and its intrinsics JSON."""
    write_image(image_path, scene.image)
    if depth_path:
        write_image(depth_path, (scene.depth * 1000).round().astype(np.uint16))
    if intrinsics_path:
        intrinsics_path.parent.mkdir(parents=True, exist_ok=True)
        intrinsics_path.write_text(json.dumps(scene.intrinsics))


def generate_dataset(
    out: Path | str | None,
    count: int = 40,
    seed: int = 0,
    width: int = 640,
    height: int = 480,
    val_fraction: float = 0.25,
    depth: bool = False,
) -> Path:
    """Write generated scenes as `images/{train,val}/` and COCO `annotations/{train,val}.json`.

    Args:
        out: A new or empty directory; None for a new one in `runs/`.
        count: The number of images.
        seed: The same seed gives the same scenes.
        width: In pixels.
        height: In pixels.
        val_fraction: The fraction of the images in val.
        depth: Also write `depth/{train,val}/` and `intrinsics.json`.

    Returns:
        The output directory.
    """
    if count < 2 or seed < 0 or min(width, height) < 32:
        raise TomatodetError(
            "`count` must be at least 2, `width` and `height` at least 32, and `seed` at least 0"
        )
    val_count = min(max(round(count * val_fraction), 1), count - 1)
    splits: dict[str, list[Sample]] = {"train": [], "val": []}
    rng = np.random.default_rng(seed)
    with open_output_directory(out, "generate") as directory, atomic_directory(directory) as staging:
        for index in track_progress(range(count), "Rendering scenes"):
            split, stem = "train" if index < count - val_count else "val", f"scene_{index:05d}"
            scene = render_scene(int(rng.integers(2**62)), width, height, rng.uniform(0.4, 0.65))
            image_path = staging / "images" / split / f"{stem}.jpg"
            depth_paths = (staging / "depth" / split / f"{stem}.png", staging / "intrinsics.json")
            save_scene(scene, image_path, *(depth_paths if depth else ()))
            crowd = np.zeros(len(scene.labels), bool)
            splits[split].append(
                Sample(image_path, width, height, scene.labels, scene.boxes, crowd, scene.polygons)
            )
        (staging / "annotations").mkdir()
        for split, samples in splits.items():
            (staging / "annotations" / f"{split}.json").write_bytes(encode_coco(samples, CLASSES))
    return directory


def generate_pan(
    path: Path | str,
    seed: int = 0,
    frames: int = 300,
    width: int = 640,
    height: int = 480,
    length: float = 1.5,
) -> dict[str, Any]:
    """Write `render_pan` with these arguments as an H.264 video at the new file `path`.

    Returns:
        The true counts: `fruit`, `stages` by name, and `trusses`.
    """
    from tomatodet.data.video_writer import VideoWriter  # PyAV is slow to import

    path = Path(path)
    if path.exists():
        raise TomatodetError(f"{path} already exists and is never overwritten: choose a new `path`")
    instances = set()
    with atomic_path(path) as temporary_path, VideoWriter(temporary_path, PAN_FPS) as writer:
        for scene in track_progress(
            render_pan(seed, frames, width, height, length), "Rendering frames", frames
        ):
            writer.write(scene.image)
            instances |= set(zip(scene.labels.tolist(), scene.ids.tolist(), strict=True))
    counts = Counter(CLASSES[label] for label, _ in instances)
    stages = {stage: counts[stage] for stage in CLASSES[1:]}
    return {"fruit": sum(stages.values()), "stages": stages, "trusses": counts["cluster"]}
