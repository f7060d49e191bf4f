"""Self-contained HTML pages. Templates in `templates/` extend `base.html` and escape all text."""

from base64 import b64encode
from functools import cache
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from tomatodet.utils.fileio import atomic_path
from tomatodet.visualization.fonts import get_font_path
from tomatodet.visualization.panels import resize_to_panel

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CaptionedImage = tuple[str, str]  # the `src` of an <img>, and its caption


@cache
def _get_environment() -> Environment:
    loader = PackageLoader("tomatodet.visualization")
    return Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)


def write_page(path: Path, template: str, title: str, **context: object) -> Path:
    """Render the file `template` of `templates/` with `title` and `context` to `path`, and return `path`."""
    html = _get_environment().get_template(template).render(title=title, **context)
    with atomic_path(path) as temporary_path:
        temporary_path.write_text(html, encoding="utf-8", errors="backslashreplace")
    return path


def _embed_bytes(image_format: str, content: bytes, save_as: Path | None) -> str:
    if save_as:
        save_as.parent.mkdir(parents=True, exist_ok=True)
        save_as.write_bytes(content)
    return f"data:image/{image_format};base64,{b64encode(content).decode()}"


def embed_image(image: np.ndarray, max_side: int = 640, save_as: Path | None = None) -> str:
    """Return a BGR image as a JPEG data URI, downscaled to `max_side`; `save_as` also receives the JPEG."""
    if max(image.shape[:2]) > max_side:
        image = resize_to_panel(image, max_side)
    content = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 85])[1].tobytes()
    return _embed_bytes("jpeg", content, save_as)


def create_figure(width: float = 5.6, height: float = 3.8) -> "Figure":
    """Return a headless figure, sized in inches. Pass users' text through `escape_plot_text`."""
    from matplotlib.figure import Figure  # slow import

    return Figure((width, height), dpi=130, layout="tight")


def escape_plot_text(text: str, max_length: int = 40) -> str:
    """Abbreviate `text` to `max_length` characters, and keep matplotlib from parsing `$` or a leading `_`."""
    if len(text) > max_length:
        text = f"{text[: max_length // 2]}…{text[1 - max_length // 2 :]}"
    return (" " if text.startswith("_") else "") + text.replace("$", r"\$")


def embed_figure(figure: "Figure", save_as: Path | None = None) -> str:
    """Return a figure as a PNG data URI; `save_as` also receives the PNG."""
    from matplotlib.text import Text  # slow import

    for text in figure.findobj(Text):
        # Set on each text, because registering the font would change the host's font manager.
        if not text.get_text().isascii() and (font_path := get_font_path(text.get_text())):
            text.get_fontproperties().set_file(font_path)
    buffer = BytesIO()
    figure.savefig(buffer, format="png", pil_kwargs={"compress_level": 3})
    return _embed_bytes("png", buffer.getvalue(), save_as)
