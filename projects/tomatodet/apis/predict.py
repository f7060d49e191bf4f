"""`tomatodet predict`: a detector over images, directories and videos."""

import json
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tomatodet.checkpoint import zoo
from tomatodet.data.image_io import write_image
from tomatodet.harvest.drawing import draw_harvest
from tomatodet.harvest.image_assessor import ImageAssessor
from tomatodet.inference.detector import Detector
from tomatodet.inference.input_files import LABELS_DIRECTORY, find_inputs, is_video
from tomatodet.structures.detections import Detections
from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.fileio import LineWriter
from tomatodet.utils.logging import logger
from tomatodet.utils.output_directory import open_output_directory
from tomatodet.utils.progress import track_progress

PREDICTIONS = "predictions.jsonl"

# A line of predictions.jsonl.
Record = dict[str, Any]


@dataclass
class PredictionSummary:
    """The outcome of `predict`."""

    out: Path
    images: int = 0  # images and video frames
    detections: int = 0
    failures: list[str] = field(default_factory=list)  # one message per input that was not fully processed


def predict(
    sources: str | Path | Sequence[str | Path],
    weights: str | Path = zoo.DEFAULT_MODEL,
    *,
    out: str | Path | None = None,
    conf: float | None = None,
    imgsz: int | None = None,
    tile: int | None = None,
    backend: str | None = None,
    config: str | Path | None = None,
    class_roles: Mapping[str, str] | None = None,
    pictures: bool = True,
    video: bool = True,
    save_labels: str | None = None,
    depth: str | Path | None = None,
    intrinsics: str | Path | None = None,
    depth_scale: float | None = None,
    max_distance: float | None = None,
    ready: str | None = None,
    rectified: bool = False,
    diameter_range: tuple[float, float] | None = None,
) -> PredictionSummary:
    """Write predictions.jsonl, and annotated images and videos.

    An unreadable input is logged and listed in `failures`, and the others are processed. After Ctrl-C or a
    write error, the complete lines and the partial video stay.

    Args:
        sources: Images, videos, and directories of them.
        out: The output directory; by default a new one in runs/.
        weights, conf, imgsz, tile, backend, config, class_roles: See `Detector`.
        pictures: Write annotated images and videos.
        video: Write annotated videos, if `pictures` is set.
        save_labels: Also write label files in this format: `labelme`, `rolabelimg`, `voc` or `yolo`.
        depth, intrinsics, depth_scale, max_distance, ready, rectified, diameter_range: See `ImageAssessor`.
    """
    paths = [Path(sources)] if isinstance(sources, str | Path) else [Path(source) for source in sources]
    output_names = find_inputs(paths, exclude=Path(depth) if depth else None)
    image_paths, video_paths = list[Path](), list[Path]()
    for path in output_names:
        (video_paths if is_video(path) else image_paths).append(path)
    if video_paths and (depth or save_labels):
        raise TomatodetError(f"`depth` and `save_labels` need images, but {video_paths[0]} is a video")
    if save_labels:
        _check_label_format(save_labels)
    assessor = ImageAssessor(
        image_paths,
        depth,
        intrinsics,
        depth_scale,
        max_distance,
        ready,
        rectified=rectified,
        diameter_range=diameter_range,
    )
    detector = Detector(weights, conf, imgsz, backend, tile, config, class_roles=class_roles)

    visualized = [*image_paths, *(video_paths if video else ())] if pictures else []
    outputs = [Path(PREDICTIONS), *(output_names[path] for path in visualized)]
    with open_output_directory(out, "predict", outputs, inputs=output_names) as directory:
        visualization_paths = {path: directory / output_names[path] for path in visualized}
        predictor = _Predictor(
            detector, assessor, visualization_paths, save_labels, directory / LABELS_DIRECTORY
        )
        summary = PredictionSummary(directory)
        try:
            # Closing the generator finalizes its video and joins its threads before the lock is released.
            with (
                LineWriter(directory / PREDICTIONS) as writer,
                closing(predictor.run(image_paths, video_paths)) as results,
            ):
                for result in results:
                    _record_result(result, writer, summary)
        except (KeyboardInterrupt, OSError):
            if summary.images:
                logger.warning(f"Stopped after {summary.images} images, whose results are in {directory}")
            raise
    return summary


def _check_label_format(save_labels: str) -> None:
    from tomatodet.data.prelabel import PRELABEL_FORMATS  # imports the label parsers

    if save_labels.lower() not in PRELABEL_FORMATS:
        raise TomatodetError(
            f"`save_labels` must be one of {', '.join(PRELABEL_FORMATS)}, not {save_labels!r}"
        )


def _record_result(result: Record | TomatodetError, writer: LineWriter, summary: PredictionSummary) -> None:
    if isinstance(result, TomatodetError):
        logger.error(f"error: {result}")
        summary.failures.append(str(result))
        return
    writer.write_line(json.dumps(result, ensure_ascii=False))
    summary.images += 1
    summary.detections += len(result["detections"])


@dataclass
class _Predictor:
    """Detects, assesses and visualizes the inputs of one run."""

    detector: Detector
    assessor: ImageAssessor
    visualization_paths: dict[Path, Path]  # by input, for those that are visualized
    label_format: str | None
    labels_directory: Path

    def run(
        self, image_paths: list[Path], video_paths: list[Path]
    ) -> Generator[Record | TomatodetError, None, None]:
        """Yield the record of each image and frame, and the error of each input that fails."""
        results = self.detector.map_images(image_paths, self._process_image)
        for path, result in zip(
            image_paths, track_progress(results, "Images", len(image_paths)), strict=True
        ):
            if isinstance(result, TomatodetError):
                yield result
                continue
            yield result.to_json(path)
            if self.label_format:
                from tomatodet.data.prelabel import write_prelabel

                write_prelabel(self.label_format, path, result, self.labels_directory)
        for path in video_paths:
            try:
                yield from self._process_video(path)
            except TomatodetError as error:
                yield error

    def _process_image(self, path: Any, image: np.ndarray, detections: Detections) -> Detections:
        detections = self.assessor(detections, path)
        if path in self.visualization_paths:
            write_image(self.visualization_paths[path], draw_harvest(image, detections))
        return detections

    def _process_video(self, path: Path) -> Iterator[Record]:
        # PyAV is slow to import, and images do not need it.
        from tomatodet.data.video_writer import VideoWriter
        from tomatodet.inference.video import VideoReader

        output_path = self.visualization_paths.get(path)

        def process_frame(
            _: object, frame: np.ndarray, detections: Detections
        ) -> tuple[Record, np.ndarray | None]:
            detections = self.assessor(detections)
            return detections.to_json(path), draw_harvest(frame, detections) if output_path else None

        reader = VideoReader(path)
        results = self.detector.map_images(reader, process_frame)
        with VideoWriter(output_path, reader.fps) if output_path else nullcontext() as writer:
            for index, result in enumerate(track_progress(results, path.name, reader.frame_count)):
                if isinstance(result, TomatodetError):
                    raise TomatodetError(f"{path}, frame {index}: {result}")
                record, annotated_frame = result
                yield {**record, "frame": index}
                if writer and annotated_frame is not None:
                    writer.write(annotated_frame)
        if reader.truncated:
            raise TomatodetError(reader.describe_damage())
