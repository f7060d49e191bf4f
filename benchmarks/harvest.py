"""Positions, truss readiness and counts: their accuracy on simulated and real images, and their speed.

python benchmarks/harvest.py [--weights W] [--edge-weights W] [--only spheres readiness pans strips speed]
"""

import argparse
import os
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np
from tests.simulators.detections import simulate_detections
from tests.simulators.spheres import CAMERA, render_sphere
from timing import create_timer, format_duration, print_table

from tomatodet import Detections, Detector, load_dataset
from tomatodet.apis.count import count
from tomatodet.data.image_io import find_images, read_image
from tomatodet.data.synthetic import generate_pan, render_pan, render_scene
from tomatodet.harvest import Intrinsics, assess
from tomatodet.harvest.counter import FruitCounter
from tomatodet.structures.class_names import FRUIT
from tomatodet.structures.iou import box_iou, compute_aligned_intersection, compute_areas

Frames = Sequence[tuple[np.ndarray, Detections]]
Rows = Iterator[list[object]]


def measure_spheres(sphere_count: int = 300) -> Rows:
    rng, errors = np.random.default_rng(0), defaultdict(list)
    for view in map(render_sphere, range(sphere_count)):
        jitter = rng.normal(0, 0.04, 4) * (view.box[2] - view.box[0])
        boxes = {
            "Around the whole fruit": view.box,
            "Around the visible part": view.visible_box,
            "The same, edges off by 4%": view.visible_box + jitter,
        }
        for name, box in boxes.items():
            fruit = assess(Detections(("ripe",), 640, 480, [0], [1], [box]), view.depth, Intrinsics(**CAMERA))
            position_error = np.linalg.norm(fruit.positions[0] - view.center)
            errors[name].append((position_error, abs(fruit.diameters[0] / view.diameter - 1)))
    for name, values in errors.items():
        (median, percentile_90), (diameter_error, _) = np.percentile(values, [50, 90], axis=0).T
        yield [name, f"{median * 1000:.1f} mm", f"{percentile_90 * 1000:.1f} mm", f"{diameter_error:.1%}"]


def measure_readiness(detector: Detector, data_roots: Iterable[Path]) -> Rows:
    """Compare `complete` with the annotated fruit inside each truss's box, on val images."""
    totals, complete = Counter(), Counter()
    for sample in (sample for root in data_roots for sample in load_dataset(root).splits["val"]):
        detections = assess(detector(sample.path))
        fruit_boxes = detections.boxes[detections.has_role(FRUIT)]
        is_missed = box_iou(sample.boxes, fruit_boxes).max(1, initial=0) < 0.4
        areas = compute_areas(sample.boxes)
        for truss in detections.trusses:
            if not truss["fruit"]:
                continue
            # A much smaller fruit is further back, on another truss.
            is_member = areas > 0.2 * np.median(compute_areas(detections.boxes[truss["fruit"]]))
            is_member &= compute_aligned_intersection(sample.boxes, np.array([truss["box"]])) > 0.7 * areas
            missed_count = np.count_nonzero(is_member & is_missed)
            case = "No annotated fruit is missed"
            if missed_count:
                case = (
                    "Half or more are missed"
                    if missed_count >= len(truss["fruit"])
                    else "Fewer than half are missed"
                )
            results = [(case, truss["complete"])]
            if len(truss["fruit"]) > 1:
                keep = np.ones(len(detections), bool)
                keep[truss["fruit"][1:]] = False
                reduced = assess(detections[keep]).trusses
                is_complete = any(other["complete"] for other in reduced if other["box"] == truss["box"])
                results.append(("All detections but one are deleted", is_complete))
            for name, is_complete in results:
                totals[name] += 1
                complete[name] += is_complete
    for name, total in totals.items():
        yield [name, total, complete[name]]


def count_frames(frames: Frames) -> dict:
    counter = FruitCounter(frames[0][1].classes)
    for frame, detections in frames:
        counter.update(frame, detections)
    return counter.counts()


def summarize_counts(pairs_by_name: dict[str, list[tuple[int, int]]]) -> Rows:
    """Yield a table row for each list of (expected, actual) counts."""
    for name, pairs in pairs_by_name.items():
        expected, actual = np.transpose(pairs)
        total_error, worst_error = actual.sum() / expected.sum() - 1, max(actual / expected - 1, key=abs)
        yield [name, expected.sum(), actual.sum(), f"{total_error:+.1%}", f"{worst_error:+.1%}"]


def measure_generated_pans(detector: Detector, seeds: Iterable[int]) -> Rows:
    """Count eight-second pans along 1.5 m of a generated row, each with a pause and a reversal."""
    pairs = defaultdict(list)
    for seed in seeds:
        rng, objects, frames = np.random.default_rng(seed), set(), []
        for scene in render_pan(seed, 240):
            objects |= set(zip((scene.labels > 0).tolist(), scene.ids.tolist(), strict=True))
            frames.append((scene.image, detector(scene.image), simulate_detections(scene, rng)))
        fruit_count = sum(is_fruit for is_fruit, _ in objects)
        detected = [(image, detections) for image, detections, _ in frames]
        variants = {"simulated detector": [(image, simulated) for image, _, simulated in frames]}
        for name, variant in (variants | {detector.card.name: detected}).items():
            counts = count_frames(variant)
            pairs[f"Generated, {name}: fruit"].append((fruit_count, counts["fruit"]))
            if counts["trusses"] is not None:
                pairs[f"Generated, {name}: trusses"].append((len(objects) - fruit_count, counts["trusses"]))
        for name, variant in {
            "there and back": detected[::2] + detected[::-2],
            "12x speed": detected[::12],
        }.items():
            pairs[f"Generated, {detector.card.name}, {name}: fruit"].append(
                (fruit_count, count_frames(variant)["fruit"])
            )
    return summarize_counts(pairs)


def render_strip_pass(
    strip: np.ndarray, roll: float = 0, zoom: float = 1, gain: float = 1
) -> Iterator[np.ndarray]:
    """Yield 480x640 frames of a shaking camera that moves along `strip` by a sixteenth of a frame each."""
    # It starts and ends half a frame beyond the strip, so that every image passes in full.
    for index, x in enumerate(range(-240, strip.shape[1] - 239, 30)):
        angle, scale = roll + np.sin(index / 7), (1 + 0.01 * np.sin(index / 11)) / zoom
        transform = cv2.getRotationMatrix2D((240, 320), angle, scale)
        transform[:, 2] += (x + 4 * roll, 3 * np.sin(index / 5))
        frame = cv2.warpAffine(strip, transform, (480, 640), flags=cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP)
        yield cv2.convertScaleAbs(frame, alpha=gain)


def measure_real_strips(detector: Detector, image_directory: Path, strip_count: int) -> Rows:
    """Count pans along strips of six real images, against the same detector's counts on the stills."""
    images = [
        image for image in map(read_image, find_images(image_directory)) if image.shape[:2] == (640, 480)
    ]
    pairs = defaultdict(list)
    for start in range(min(strip_count, len(images) // 6)):
        stills = images[start :: len(images) // 6][:6]
        expected = sum(detector(image).has_role(FRUIT).sum() for image in stills)
        first, second = (
            [(frame, detector(frame)) for frame in render_strip_pass(np.hstack(stills), *view)]
            for view in ((0, 1, 1), (3, 0.92, 0.8))
        )
        covered = [(np.full_like(first[0][0], 20), first[0][1][:0])] * 15
        variants = {
            "one pass": first,
            "there and back": first + second[::-1],
            "twice, with a cut": first + second,
            "lens covered": first[:45] + covered + second[50:],
            "a quarter frame per step": first[::4],
        }
        for name, frames in variants.items():
            pairs[f"Real strips, {name}"].append((expected, count_frames(frames)["fruit"]))
    return summarize_counts(pairs)


def measure_speed(weights: str) -> Rows:
    scene = render_scene(1, 1280, 720, distance=1.3)
    indices = np.r_[np.flatnonzero(scene.labels)[:100], np.flatnonzero(scene.labels == 0)]
    detections = simulate_detections(scene, np.random.default_rng(0), error_scale=0)[indices]
    depth, intrinsics = (scene.depth * 1000).astype(np.uint16), Intrinsics(**scene.intrinsics)
    seconds = create_timer(lambda: assess(detections, depth, intrinsics), 200)()
    yield [
        f"Trusses and depth for {np.count_nonzero(detections.labels)} fruit",
        format_duration(seconds),
        "under 2 ms",
    ]

    detector = Detector(weights)
    with tempfile.TemporaryDirectory() as directory:
        generate_pan(Path(directory, "pan.mp4"), frames=300)
        detector(render_scene(0).image)
        start = time.perf_counter()
        frame_count = count(Path(directory, "pan.mp4"), detector, directory)["frames"]
        rate = frame_count / (time.perf_counter() - start)
    yield [
        f"`count` at 640x480 with {detector.card.name}, file to file",
        f"{rate:.0f} frames/s",
        "30 frames/s",
    ]


def main() -> None:
    sections = ["spheres", "readiness", "pans", "strips", "speed"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", default="afbf-yolo", help="for the accuracy of readiness and counts")
    parser.add_argument("--edge-weights", default="afbf-yolo-edge", help="for the speed of counting")
    parser.add_argument("--pans", type=int, default=4, help="the number of generated pans and of real strips")
    parser.add_argument("--seed", type=int, default=200, help="of the first generated pan")
    parser.add_argument("--only", nargs="+", choices=sections, default=sections)
    args = parser.parse_args()
    data_root, detector = os.environ.get("TOMATODET_DATA"), Detector(args.weights)

    if "spheres" in args.only:
        print_table(
            ["Box", "Median position error", "90th percentile", "Median diameter error"], measure_spheres()
        )
    if "readiness" in args.only and data_root:
        data_roots = [Path(data_root, name) for name in ("laboro-full", "makeml")]
        print_table(["Truss", "Trusses", "Marked complete"], measure_readiness(detector, data_roots))
    rows = []
    if "pans" in args.only:
        rows += measure_generated_pans(detector, range(args.seed, args.seed + args.pans))
    if "strips" in args.only and data_root:
        rows += measure_real_strips(detector, Path(data_root, "laboro/images/val"), args.pans)
    if rows:
        print_table(["Count", "Expected", "Counted", "Error", "Worst pan"], rows)
    if "speed" in args.only:
        print_table(["Work", "Measured", "Aim"], measure_speed(args.edge_weights))


if __name__ == "__main__":
    main()
