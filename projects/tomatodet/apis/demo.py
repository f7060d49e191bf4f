"""`tomatodet demo`: both detectors on a generated greenhouse scene."""

from pathlib import Path

from tomatodet.apis.predict import PredictionSummary, predict
from tomatodet.data.synthetic import render_scene, save_scene
from tomatodet.utils.output_directory import open_output_directory

MODELS = ("afbf-yolo", "sn-yolo")
SCENE = "scene.jpg"
_SCENE_FILES = (SCENE, "depth.png", "intrinsics.json")


def run_demo(out: str | Path | None = None, seed: int = 0) -> dict[str, PredictionSummary]:
    """Render a scene with its depth map, and write each model's predictions to a subdirectory.

    Args:
        out: The output directory; by default a new one in runs/.
        seed: Selects the scene.

    Returns:
        The summary of each model's run, by model name.
    """
    with open_output_directory(out, "demo", _SCENE_FILES) as directory:
        image, depth, intrinsics = (directory / name for name in _SCENE_FILES)
        save_scene(render_scene(seed), image, depth, intrinsics)
        return {
            name: predict(image, name, out=directory / name, depth=depth, intrinsics=intrinsics)
            for name in MODELS
        }
