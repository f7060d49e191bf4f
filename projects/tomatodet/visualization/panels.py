"""Grids of captioned image panels, and heatmap overlays."""

from collections.abc import Sequence

import cv2
import numpy as np

from tomatodet.visualization.drawing import draw_label

_GAP = 6
_CAPTION_HEIGHT, _CAPTION_FONT_SIZE = 26, 18
_WHITE = (255, 255, 255)


def resize_to_panel(image: np.ndarray, long_side: int) -> np.ndarray:
    """Resize an image to a long side of `long_side` pixels, keeping its aspect ratio."""
    scale = long_side / max(image.shape[:2])
    size = [max(1, round(length * scale)) for length in image.shape[1::-1]]
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR)


def overlay_heatmap(image: np.ndarray, heatmap: np.ndarray) -> np.ndarray:
    """Blend a [0, 1] heatmap of any size with a BGR image in gray, so that red fruit is not read as heat."""
    levels = (cv2.resize(heatmap, image.shape[1::-1]) * 255).round().astype(np.uint8)
    gray = cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY), cv2.COLOR_GRAY2BGR)
    return cv2.addWeighted(gray, 0.5, cv2.applyColorMap(levels, cv2.COLORMAP_JET), 0.5, 0)


def arrange_panels(panels: Sequence[tuple[str, np.ndarray]], column_count: int | None = None) -> np.ndarray:
    """Return one BGR image of (caption, BGR image) panels of equal size, by default in a single row."""
    cells = []
    for caption, image in panels:
        cell = cv2.copyMakeBorder(image, _CAPTION_HEIGHT, 0, 0, _GAP, cv2.BORDER_CONSTANT, value=_WHITE)
        draw_label(cell[:_CAPTION_HEIGHT], caption, (0, _CAPTION_HEIGHT), _WHITE, _CAPTION_FONT_SIZE)
        cells.append(cell)
    column_count = column_count or len(cells)
    cells += [np.full_like(cells[0], 255)] * (-len(cells) % column_count)
    rows = [np.hstack(cells[start : start + column_count]) for start in range(0, len(cells), column_count)]
    return np.vstack(rows)[:, :-_GAP]
