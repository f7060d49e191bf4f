"""`Detector`: images in, detections out."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar, overload

import numpy as np
from PIL import Image

from tomatodet.backends import Anchors, Backend
from tomatodet.checkpoint.zoo import DEFAULT_MODEL
from tomatodet.inference.backend_selection import open_backend
from tomatodet.inference.image_source import ImageSource, check_channel_order, is_huge_file, load_image
from tomatodet.inference.live import latest, read_camera_frames
from tomatodet.inference.postprocess import postprocess_anchors
from tomatodet.inference.tiling import MIN_TILE, MIN_TILED_IMAGE_SIZE, Tiler, View
from tomatodet.structures.class_names import get_class_roles
from tomatodet.structures.detections import Detections
from tomatodet.structures.letterbox import check_input_size, letterbox
from tomatodet.structures.nms import nms
from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.logging import logger
from tomatodet.utils.parallel import iterate_batches, parallel_map

Result = TypeVar("Result")

# After this many unreadable frames in a row, `stream` concludes that the source has failed.
MAX_CONSECUTIVE_ERRORS = 30

_huge_file_lock = threading.Lock()


class _BatchedImage(NamedTuple):
    """An image whose first pass ran in a batch."""

    image: np.ndarray
    anchors: Anchors


class Detector:
    """Detects fruit with a zoo model, a checkpoint or an exported file. It is thread-safe and picklable.

    Args:
        weights: A zoo name, a file, or an open back end.
        conf: The score threshold; by default the one stored with the weights.
        imgsz: The long side of the network's input in pixels; by default the one stored with the weights.
        backend: `openvino`, `onnxruntime` or `torch`; by default the fastest on this machine.
        tile: Also run tiles of this size in pixels at full resolution. By default a large image is tiled
            only if its fruit would otherwise be missed; 0 never tiles.
        config: The config of a checkpoint that has third-party modules.
        all_classes: Return a detection for every stage of a fruit, with that stage's score, as mAP requires.
        class_roles: `fruit`, `cluster` or `other` by class name, overriding the stored or inferred roles.
        channel_order: `bgr` or `rgb`, the order of an array's channels. Files and PIL images state their own.
    """

    def __init__(
        self,
        weights: str | Path | Backend = DEFAULT_MODEL,
        conf: float | None = None,
        imgsz: int | None = None,
        backend: str | None = None,
        tile: int | None = None,
        config: str | Path | None = None,
        all_classes: bool = False,
        *,
        class_roles: Mapping[str, str] | None = None,
        channel_order: str = "bgr",
    ) -> None:
        if conf is not None and not 0 <= conf <= 1:
            raise TomatodetError(f"`conf` must be from 0 to 1, not {conf}")
        check_input_size("`imgsz`", imgsz)
        if tile:
            check_input_size("`tile`", tile, MIN_TILE)
        if not isinstance(weights, str | Path) and (backend or config):
            raise TomatodetError("`backend` and `config` do not apply when `weights` is an open back end")
        self.channel_order = check_channel_order(channel_order)
        self.backend = open_backend(weights, backend, config) if isinstance(weights, str | Path) else weights
        self.card = self.backend.card
        self.conf = self.card.conf if conf is None else conf
        self.imgsz = self.card.imgsz if imgsz is None else imgsz
        check_input_size("the imgsz stored with the weights", self.imgsz)
        self.tile = tile
        self.all_classes = all_classes
        overrides = {**self.card.class_roles, **(class_roles or {})}
        self.roles = get_class_roles(self.card.classes, overrides)

    @overload
    def __call__(self, image: ImageSource) -> Detections: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, image: Sequence[ImageSource]) -> list[Detections]: ...
    def __call__(self, image: ImageSource | Sequence[ImageSource]) -> Detections | list[Detections]:
        """Detect in a file, a uint8 array or a PIL image, or in each of a list of them.

        A list runs in batches on a GPU, and on all cores on a CPU.
        """
        if isinstance(image, list | tuple):
            return list(self._stream_detections(image, self.channel_order, strict=True))
        return self._detect(load_image(image, self.channel_order))  # type: ignore[arg-type]

    def stream(
        self,
        frames: Iterable[ImageSource] | int,
        drop_stale: bool = False,
        *,
        strict: bool = False,
        channel_order: str | None = None,
    ) -> Iterator[Detections]:
        """Yield the detections of each frame in order, working ahead on all cores or in GPU batches.

        Args:
            frames: Images, or the index of a local camera, which implies `drop_stale`.
            drop_stale: Always process the newest frame, and skip those that arrived in the meantime.
            strict: Raise on an unreadable frame. By default it is logged, and yields empty detections whose
                `error` has the cause; only `MAX_CONSECUTIVE_ERRORS` in a row raise.
            channel_order: The order of the arrays' channels; by default that of a camera or a `VideoReader`,
                and otherwise the detector's.
        """
        if isinstance(frames, str | os.PathLike):
            raise TomatodetError(
                f"`frames` must be an iterable of images, not the path {frames}: pass a list or a VideoReader"
            )
        if isinstance(frames, int):
            return self._stream_detections(latest(read_camera_frames(frames)), "bgr", strict, prefetch=False)
        order = check_channel_order(channel_order or getattr(frames, "channel_order", self.channel_order))
        # A camera library may reuse one buffer for every frame.
        copies = (frame.copy() if isinstance(frame, np.ndarray | Image.Image) else frame for frame in frames)
        if drop_stale:
            return self._stream_detections(latest(copies), order, strict, prefetch=False)
        return self._stream_detections(copies, order, strict)

    def map_images(
        self,
        sources: Iterable[ImageSource],
        callback: Callable[[ImageSource, np.ndarray, Detections], Result],
        *,
        channel_order: str = "bgr",
        prefetch: bool = True,
    ) -> Iterator[Result | TomatodetError]:
        """Yield `callback(source, bgr_image, detections)` for each source in order, or the error it caused.

        Args:
            sources: Images.
            callback: Runs on a worker thread, so that drawing and writing use every core too.
            channel_order: The order of the arrays' channels.
            prefetch: Read ahead in `sources`, to fill all cores or a GPU's batches.
        """

        def process(item: tuple[ImageSource, _BatchedImage | None]) -> Result | TomatodetError:
            source, batched = item
            try:
                if batched:
                    return callback(source, batched.image, self._detect(*batched))
                with _huge_file_lock if is_huge_file(source) else nullcontext():
                    image = load_image(source, channel_order)
                    return callback(source, image, self._detect(image))
            except TomatodetError as error:
                return error

        if prefetch and self.backend.batch_size > 1:
            return parallel_map(process, self._run_first_passes(sources, channel_order))
        items = ((source, None) for source in sources)
        return parallel_map(process, items) if prefetch else map(process, items)

    def postprocess(self, anchors: Anchors, image: np.ndarray, imgsz: int, conf: float) -> Detections:
        """Convert the back end's output for `letterbox(image, imgsz)` to detections above `conf`."""
        height, width = image.shape[:2]
        return postprocess_anchors(
            *anchors,
            classes=self.card.classes,
            roles=self.roles,
            image_size=(width, height),
            scale=imgsz / max(width, height),
            conf=conf,
            all_classes=self.all_classes,
            nms_function=self.backend.nms or nms,
        )

    def _stream_detections(
        self, sources: Iterable[ImageSource], channel_order: str, strict: bool, prefetch: bool = True
    ) -> Iterator[Detections]:
        results = self.map_images(
            sources,
            lambda _source, _image, detections: detections,
            channel_order=channel_order,
            prefetch=prefetch,
        )
        error_count = 0
        for index, result in enumerate(results):
            if isinstance(result, Detections):
                error_count = 0
                yield result
                continue
            error_count += 1
            if strict or error_count >= MAX_CONSECUTIVE_ERRORS:
                raise result
            logger.warning(f"Frame {index} is unreadable: {result}")
            empty = np.empty(0)
            rboxes = empty if self.card.oriented else None
            yield Detections(
                self.card.classes, 0, 0, empty, empty, empty, rboxes, roles=self.roles, error=str(result)
            )

    def _get_search_conf(self, image: np.ndarray) -> float:
        """Return the threshold of an image's passes: tiling decides at the stored one, whatever `conf` is."""
        may_tile = self.tile or (self.tile is None and max(image.shape[:2]) > MIN_TILED_IMAGE_SIZE)
        return min(self.conf, self.card.conf) if may_tile else self.conf

    def _detect(self, image: np.ndarray, anchors: Anchors | None = None) -> Detections:
        """Detect in a BGR image. `anchors` is the output of its first pass, if that has already run."""
        conf = self._get_search_conf(image)
        if anchors is None:
            anchors = self.backend(letterbox(image, self.imgsz)[0], conf)
        detections = self.postprocess(anchors, image, self.imgsz, conf)
        if self.tile == 0:
            return detections
        tiler = Tiler(
            lambda views: self._detect_views(views, conf), self.imgsz, self.card.conf, self.all_classes
        )
        if self.tile:
            detections = tiler.add_tiles(detections, image, self.tile)
        else:
            detections = tiler.add_tiles_if_needed(detections, image)
        return detections if conf == self.conf else detections[detections.scores > self.conf]

    def _detect_views(self, views: Sequence[View], conf: float) -> list[Detections]:
        def detect_batch(batch: Sequence[View]) -> list[Detections]:
            outputs = self.backend.run_batch([letterbox(*view)[0] for view in batch], conf)
            return [
                self.postprocess(anchors, *view, conf) for anchors, view in zip(outputs, batch, strict=True)
            ]

        batches = parallel_map(detect_batch, iterate_batches(views, self.backend.batch_size))
        return [detections for batch in batches for detections in batch]

    def _run_first_passes(
        self, sources: Iterable[ImageSource], channel_order: str
    ) -> Iterator[tuple[ImageSource, _BatchedImage | None]]:
        """Decode on worker threads, and run the network in batches. Huge or unreadable sources get None."""

        def preprocess(source: ImageSource) -> tuple[ImageSource, tuple[np.ndarray, np.ndarray] | None]:
            with suppress(TomatodetError):  # `map_images` retries the source, and reports the error
                if not is_huge_file(source):
                    image = load_image(source, channel_order)
                    return source, (image, letterbox(image, self.imgsz)[0])
            return source, None

        min_score = min(self.conf, self.card.conf)
        for batch in iterate_batches(parallel_map(preprocess, sources), self.backend.batch_size):
            outputs = iter(self.backend.run_batch([arrays[1] for _, arrays in batch if arrays], min_score))
            for source, arrays in batch:
                yield source, _BatchedImage(arrays[0], next(outputs)) if arrays else None
