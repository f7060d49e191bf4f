"""Generated greenhouse scenes with exact annotations. They test code, never a model's accuracy."""

from tomatodet.data.synthetic.output import generate_dataset, generate_pan, save_scene
from tomatodet.data.synthetic.row import CLASSES, Row, Scene, render_pan, render_scene

__all__ = [
    "CLASSES",
    "Row",
    "Scene",
    "generate_dataset",
    "generate_pan",
    "render_pan",
    "render_scene",
    "save_scene",
]
