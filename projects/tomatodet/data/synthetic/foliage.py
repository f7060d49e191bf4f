"""Rendering leaves, stems and the background."""

from functools import cache

import cv2
import numpy as np

from tomatodet.data.synthetic.layer import Layer, angle_to_vector, generate_smooth_noise, to_uint8

LEAF_VARIANT_COUNT = 12
LEAF_TEXTURE_SIZE = 128


@cache
def _render_leaf_texture(variant: int) -> np.ndarray:
    """Return a lobed BGRA leaflet that points right from the middle of its left edge."""
    rng = np.random.default_rng(variant)
    y, x = np.mgrid[-0.35 : 0.35 : LEAF_TEXTURE_SIZE * 0.7j, 0 : 1 : LEAF_TEXTURE_SIZE * 1j].astype(
        np.float32
    )
    y = y - rng.uniform(-0.3, 0.3) * x * (1 - x) * 1.2
    side, midrib_distance = np.sign(y), np.abs(y)
    lobes = ((x - 0.7 * midrib_distance) * rng.uniform(3.5, 5.5) + side * rng.uniform(0, 0.4)) % 1
    half_width = np.sin(np.pi * x**0.72).clip(0) ** 0.95 * rng.uniform(0.24, 0.3) * (0.87 + 0.17 * lobes)
    alpha = ((half_width - midrib_distance) * LEAF_TEXTURE_SIZE).clip(0, 1)
    ribs = np.abs(((x - 1.1 * midrib_distance**0.9) * 6 + side * 0.2) % 1 - 0.5)
    veins = np.maximum(np.exp(-((midrib_distance / 0.009) ** 2)), 0.55 * np.exp(-((ribs / 0.05) ** 2)))
    relief = 1.6 * np.sqrt(ribs + 0.02) + 0.3 * generate_smooth_noise(rng, x.shape, 4)
    relief += 1.6 * generate_smooth_noise(rng, x.shape, 22)
    brightness = 1 + 0.5 * np.gradient(relief, axis=0) + 0.35 * np.gradient(relief, axis=1)
    brightness += (
        side * rng.uniform(-0.16, 0.16)
        + 0.1 * generate_smooth_noise(rng, x.shape, 40)
        - 0.5 * (midrib_distance - 0.1)
    )
    color = brightness[..., None] * (58, 124, 88) + veins[..., None] * (32, 42, 50)
    color += (brightness[..., None] - 1.1).clip(0) * (90, 30, 55)
    return to_uint8(np.dstack([color, alpha * 255]))


def draw_leaf(
    layer: Layer,
    rng: np.random.Generator,
    base: np.ndarray,
    angle: float,
    length: float,
    depth: float,
    brightness: float = 1,
) -> None:
    """Draw a leaflet of `length` meters from pixel `base`, at `angle` radians and `depth` meters."""
    texture = _render_leaf_texture(int(rng.integers(LEAF_VARIANT_COUNT)))
    scale = length * layer.pixels_per_meter / LEAF_TEXTURE_SIZE
    transform = (
        np.stack([angle_to_vector(angle), angle_to_vector(angle + np.pi / 2) * rng.uniform(0.65, 1.15)], 1)
        * scale
    )
    size, half_height = LEAF_TEXTURE_SIZE, len(texture) / 2
    corners = np.array([[0, -half_height], [0, half_height], [size, -half_height], [size, half_height]])
    corners = corners @ transform.T + base
    top_left = np.floor(corners.min(0))
    width, height = (np.ceil(corners.max(0)) - top_left).astype(int) + 1
    sprite = cv2.warpAffine(texture, np.column_stack([transform, corners[0] - top_left]), (width, height))
    tint = brightness * rng.uniform(0.75, 1.2) * rng.uniform((0.65, 0.97, 0.85), (1.2, 1.03, 1.15))
    color = cv2.transform(sprite, np.diag([*tint, 0])[:3])
    layer.paste_sprite(top_left, color, sprite[..., 3] * np.float32(1 / 255), depth)


def sample_bezier_curve(
    start: np.ndarray, control: np.ndarray, end: np.ndarray, count: int = 12
) -> np.ndarray:
    """Return (count, 2) points of the quadratic Bezier curve with three (2,) control points."""
    t = np.linspace(0, 1, count)[:, None]
    return (1 - t) ** 2 * start + 2 * t * (1 - t) * control + t**2 * end


def draw_stem(
    layer: Layer, points: np.ndarray, thickness: float, depth: float, brightness: float = 1
) -> None:
    """Draw a stem of `thickness` meters through (K, 2) pixel `points`, at `depth` meters."""
    line_width = max(thickness * layer.pixels_per_meter, 1)
    top_left = np.floor(points.min(0) - line_width - 2)
    width, height = (points.max(0) + line_width + 3 - top_left).astype(int)
    sprite = np.zeros((height, width, 4), np.uint8)
    sprite[..., :3] = (20, 52, 40)
    for fraction, green in ((1, (24, 66, 52)), (0.68, (42, 112, 90)), (0.3, (78, 150, 128))):
        line = ((points - top_left - (1 - fraction) * line_width * 0.22) * 16).astype(np.int32)
        stroke_color = (*(brightness * channel for channel in green), 255)
        cv2.polylines(
            sprite, [line], False, stroke_color, max(round(line_width * fraction), 1), cv2.LINE_AA, 4
        )
    color = cv2.blur(cv2.cvtColor(sprite, cv2.COLOR_BGRA2BGR), (int(line_width / 4) + 1,) * 2)
    layer.paste_sprite(top_left, color, sprite[..., 3] * np.float32(1 / 255), depth)


def draw_compound_leaf(
    layer: Layer,
    rng: np.random.Generator,
    base: np.ndarray,
    angle: float,
    depth: float,
    brightness: float = 1,
) -> None:
    """Draw a drooping stalk with five leaflets from pixel `base`, at `angle` radians and `depth` meters."""
    length = rng.uniform(0.1, 0.17) * layer.pixels_per_meter
    bend = base + angle_to_vector(angle) * length * 0.6
    stalk = sample_bezier_curve(
        base, bend, bend + (angle_to_vector(angle) + np.array([0, 0.8])) * length * 0.35, 7
    )
    draw_stem(layer, stalk, 0.003, depth, brightness)
    for index, angle_offset in ((1, -1.2), (2, 1.2), (3, -1.2), (4, 1.1), (6, 0)):
        dx, dy = stalk[index] - stalk[index - 1]
        direction = np.arctan2(dy, dx) + angle_offset + rng.normal(0, 0.25)
        draw_leaf(layer, rng, stalk[index], direction, rng.uniform(0.05, 0.085), depth, brightness)


def draw_background(layer: Layer, rng: np.random.Generator) -> None:
    """Fill the layer with blurred foliage in front of bright plastic sheeting."""
    half_scale = Layer(layer.width // 2 + 1, layer.height // 2 + 1, 1, layer.pixels_per_meter / 2)
    shape, pixels_per_meter = (half_scale.height, half_scale.width), half_scale.pixels_per_meter
    folds = cv2.resize(
        generate_smooth_noise(rng, (half_scale.height, half_scale.width // 12 + 1), 0.03 * pixels_per_meter),
        shape[::-1],
    )
    half_scale.image[:] = to_uint8(
        (1 + 0.07 * folds)[..., None] * rng.uniform((190, 200, 195), (205, 208, 205))
    )
    vertical_gradient = np.linspace(1.3, -0.1, half_scale.height)[:, None]
    density = generate_smooth_noise(rng, shape, 0.4 * pixels_per_meter) + vertical_gradient
    shadow_alpha = (density * 1.5).clip(0, 0.95).astype(np.float32)
    half_scale.paste_sprite(np.zeros(2), np.full_like(half_scale.image, (16, 36, 26)), shadow_alpha, 0)
    count = int(300 * half_scale.width * half_scale.height / pixels_per_meter**2)
    for brightness in np.linspace(0.45, 1.15, count):
        x, y = rng.integers(shape[::-1])
        if density[y, x] > -0.25:
            angle, length = rng.normal(1.5, 1.1), rng.uniform(0.09, 0.17)
            draw_leaf(half_scale, rng, np.array([x, y]), angle, length, 0, brightness)
    layer.image = cv2.resize(cv2.GaussianBlur(half_scale.image, (0, 0), 0.7), (layer.width, layer.height))
    layer.alpha[:], layer.depth[:] = 255, layer.distance
