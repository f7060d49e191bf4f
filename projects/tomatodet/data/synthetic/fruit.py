"""Sampling and rendering fruit and their trusses."""

from dataclasses import dataclass

import numpy as np

from tomatodet.data.synthetic.foliage import draw_stem, sample_bezier_curve
from tomatodet.data.synthetic.layer import Layer, angle_to_vector, generate_smooth_noise, to_uint8

# BGR at the shoulder and at the blossom end, where ripening starts: green, turning, ripe, fully ripe.
STAGE_COLORS = np.array(
    [
        [(48, 156, 124), (92, 200, 172)],
        [(44, 156, 142), (60, 140, 222)],
        [(40, 126, 196), (42, 88, 220)],
        [(42, 58, 202), (42, 50, 208)],
    ],
    np.float32,
)
CALYX_COLOR = np.array([26, 74, 52], np.float32)
LIGHT_DIRECTION = np.array([-0.33, -0.58, 0.74], np.float32)
HALFWAY_VECTOR = np.array([-0.2, -0.36, 0.911], np.float32)


@dataclass(frozen=True)
class Fruit:
    """One fruit of a generated scene."""

    truss_id: int
    stage: int  # 0 is green, 3 fully ripe
    center: np.ndarray  # pixels of its layer
    radii: np.ndarray  # pixels, parallel and perpendicular to `axis`
    axis: float  # radians, from the calyx to the blossom end
    distance: float  # meters, of the center

    @property
    def calyx(self) -> np.ndarray:
        """The (2,) pixel position of the calyx."""
        return self.center - angle_to_vector(self.axis) * self.radii[0] * 0.78


def draw_fruit(layer: Layer, rng: np.random.Generator, fruit: Fruit, fruit_id: int) -> None:
    """Draw a glossy ellipsoid with its shadow and calyx."""
    size = int(fruit.radii.max() * 2.5) + 4
    top_left = np.floor(fruit.center - size / 2)
    offsets = (np.arange(size) + 0.5 + (top_left - fruit.center)[:, None]).astype(np.float32)
    x, y = offsets[0][None], offsets[1][:, None]
    (cos, sin), (axial_radius, lateral_radius) = angle_to_vector(fruit.axis).tolist(), fruit.radii.tolist()
    axial, lateral = (x * cos + y * sin) / axial_radius, (y * cos - x * sin) / lateral_radius
    radial_distance = np.hypot(axial, lateral)
    normal_z = np.sqrt((1 - radial_distance**2).clip(0))
    normals = np.dstack([axial * cos - lateral * sin, axial * sin + lateral * cos, normal_z])

    calyx_distance = np.hypot((axial + 0.76) * 1.5, lateral)
    calyx_angle = np.arctan2((axial + 0.76) * 1.5, lateral) + rng.uniform(0, 6)
    mottling = generate_smooth_noise(rng, (size, size), lateral_radius * 0.7)
    tip_weight = (0.5 + 0.6 * axial + 0.12 * mottling).clip(0, 1)[..., None]
    shoulder, tip = STAGE_COLORS[fruit.stage] * rng.uniform(0.9, 1.08)
    ribs = 0.09 * np.cos(7 * calyx_angle) * np.exp(-((calyx_distance / 0.8) ** 2))
    shade = (0.46 + 0.58 * (normals @ LIGHT_DIRECTION).clip(-0.1) + ribs) * (0.8 + 0.2 * np.sqrt(normal_z))
    shade *= 1 - 0.45 * np.exp(-((calyx_distance / 0.3) ** 2))
    specular = (normals @ HALFWAY_VECTOR + 0.006 * generate_smooth_noise(rng, (size, size), 3)).clip(0, 1)
    gloss = rng.uniform(0.3, 0.65) * specular**70 + 0.13 * specular**9 + 0.16 * (1 - normal_z) ** 2 * (y < 0)
    color = (shoulder + (tip - shoulder) * tip_weight) * shade[..., None]
    color += (245 - color) * gloss[..., None]

    spikes = np.abs((calyx_angle + 0.3 * np.sin(5 * calyx_distance)) * (6 / (2 * np.pi)) % 1 - 0.5) * 2
    sepals = ((0.13 + 0.62 * spikes**3 - calyx_distance) * lateral_radius).clip(0, 1)[..., None]
    color += ((0.5 + 0.8 * spikes[..., None] ** 2) * CALYX_COLOR - color) * sepals

    alpha = ((1 - radial_distance) * lateral_radius + 0.5).clip(0, 1)
    shadow = ((1.22 - radial_distance) * 1.6).clip(0, 0.4) * (0.6 + 0.4 * y / (size / 2))
    layer.paste_sprite(top_left, np.zeros((size, size, 3), np.uint8), shadow.astype(np.float32), 0)
    depth = fruit.distance - normal_z * (lateral_radius / layer.pixels_per_meter)
    layer.paste_sprite(top_left, to_uint8(color), alpha, depth, fruit_id)


def sample_truss(layer: Layer, rng: np.random.Generator, top: np.ndarray, truss_id: int) -> list[Fruit]:
    """Return touching fruit in a zigzag below pixel `top`, ripest first."""
    radius = rng.uniform(0.019, 0.031) * layer.pixels_per_meter
    count = int(rng.integers(3, 8 if radius < 0.025 * layer.pixels_per_meter else 5))
    aspect_ratio = rng.uniform(1.25, 1.5) if rng.random() < 0.4 else rng.uniform(0.88, 1.05)
    truss_angle, ripeness, side = np.pi / 2 + rng.normal(0, 0.3), rng.uniform(0, 5.5), rng.choice([-1, 1])
    truss = []
    for index in range(count):
        side = -side
        mean_radius = radius * rng.uniform(0.9, 1.08) * (1 - 0.035 * index)
        radii = mean_radius * np.array([aspect_ratio, 1]) / aspect_ratio**0.5
        axial_offset = radius * (1.3 + 0.95 * index * aspect_ratio**0.4)
        lateral_offset = radius * rng.uniform(0.75, 0.98) * side
        center = top + angle_to_vector(truss_angle) * axial_offset
        center += angle_to_vector(truss_angle + np.pi / 2) * lateral_offset
        stage = int(np.clip(ripeness - 0.55 * index + rng.normal(0, 0.25), 0, 3))
        axis = truss_angle + side * rng.uniform(0.25, 0.9)
        truss.append(Fruit(truss_id, stage, center, radii, axis, layer.distance - 0.004 * index))
    return truss


def draw_truss(
    layer: Layer, rng: np.random.Generator, truss: list[Fruit], top: np.ndarray, first_id: int
) -> None:
    """Draw the fruit, with ids from `first_id`, on stalks from a rachis that starts at pixel `top`."""
    joint = top
    for fruit_id, fruit in enumerate(truss, first_id):
        previous, joint = joint, fruit.calyx - angle_to_vector(fruit.axis) * fruit.radii[1] * 0.55
        draw_stem(layer, np.stack([previous, joint]), 0.004, fruit.distance, 0.85)
        draw_fruit(layer, rng, fruit, fruit_id)
        control = (joint + fruit.calyx) / 2 - (0, fruit.radii[1] * 0.2)
        draw_stem(
            layer, sample_bezier_curve(joint, control, fruit.calyx, 5), 0.003, fruit.distance - 0.015, 0.85
        )
