"""The test pipeline's steps, which give the network the same input as `Detector` does."""

from mmcv.transforms import BaseTransform
from mmyolo.registry import TRANSFORMS

from tomatodet.data.image_io import read_image
from tomatodet.structures.letterbox import letterbox
from tomatodet.training.transforms.results import Results
from tomatodet.utils.errors import TomatodetError


class LoadImageFromFile(BaseTransform):
    """Loads `img`. From a `TomatoDataset` it comes cached and scaled to `imgsz`, so `Letterbox` must follow.

    `DetInferencer` looks for this class name. Registering it would replace mmcv's class of that name in
    every mmyolo config, so configs give its module path: `tomatodet.training.transforms.LoadImageFromFile`.
    """

    reads_image_store = True

    def transform(self, results: Results) -> Results:
        store = getattr(results.get("dataset"), "image_store", None)
        if store is None:
            image = read_image(results["img_path"])
            original_shape = image.shape[:2]
        else:
            image = store.get_image(results["sample_idx"]).copy()
            original_shape = results["height"], results["width"]
            results["scale_factor"] = (store.get_scale(results["sample_idx"]),) * 2
        results.update(img=image, img_shape=image.shape[:2], ori_shape=original_shape)
        return results


@TRANSFORMS.register_module()
class Letterbox(BaseTransform):
    """Scales the long side to `imgsz`, and pads the right and the bottom to the stride.

    It is for test pipelines: annotations stay in pixels of the original image, where metrics expect them.

    Args:
        imgsz: The long side, in pixels. After tomatodet's `LoadImageFromFile`, it equals the dataset's.
    """

    def __init__(self, imgsz: int = 640) -> None:
        self.imgsz = imgsz

    def transform(self, results: Results) -> Results:
        dataset_imgsz = getattr(results.get("dataset"), "imgsz", self.imgsz)
        if dataset_imgsz != self.imgsz:
            raise TomatodetError(
                f"Letterbox has imgsz={self.imgsz} and its dataset {dataset_imgsz}: set both"
            )
        image, scale = letterbox(results["img"], self.imgsz)
        previous_x, previous_y = results.get("scale_factor", (1, 1))
        results.update(
            img=image, img_shape=image.shape[:2], scale_factor=(previous_x * scale, previous_y * scale)
        )
        return results
