"""Samplers that make training reproducible and validation independent of the batch."""

from collections.abc import Iterator
from itertools import groupby

from mmengine.dataset import DefaultSampler
from mmengine.logging import MessageHub
from mmyolo.registry import DATA_SAMPLERS
from torch.utils.data import BatchSampler

from tomatodet.structures.letterbox import get_input_shape


class SampleKey(int):
    """A dataset index that also carries what seeds its augmentation. Other datasets see a plain integer.

    Args:
        index: The dataset index.
        epoch: The epoch, from 0.
        seed: The run's seed.
        max_epochs: The run's length, or None outside a run.
    """

    epoch: int
    seed: int
    max_epochs: int | None

    def __new__(cls, index: int, epoch: int = 0, seed: int = 0, max_epochs: int | None = None) -> "SampleKey":
        key = super().__new__(cls, index)
        key.epoch, key.seed, key.max_epochs = epoch, seed, max_epochs
        return key


@DATA_SAMPLERS.register_module()
class SeededSampler(DefaultSampler):
    """`DefaultSampler`, with its arguments, yielding `SampleKey`s, which reach persistent workers too."""

    def __iter__(self) -> Iterator[SampleKey]:
        max_epochs = MessageHub.get_current_instance().get_info("max_epochs")
        return (SampleKey(index, self.epoch, self.seed, max_epochs) for index in super().__iter__())


@DATA_SAMPLERS.register_module()
class ShapeGroupedBatchSampler(BatchSampler):
    """Batches of one input shape, so that no image is padded to fit the others in its batch.

    The order differs from the dataset's, so a metric must identify results by `img_id`.

    Args:
        sampler: A sampler of a `TomatoDataset` that does not shuffle.
        batch_size: The maximum number of images in a batch.
    """

    def __init__(self, sampler: DefaultSampler, batch_size: int) -> None:
        super().__init__(sampler, batch_size, drop_last=False)

    def _build_batches(self) -> list[list[int]]:
        store = self.sampler.dataset.image_store  # type: ignore[union-attr]

        def get_shape(index: int) -> tuple[int, int]:
            return get_input_shape(store.samples[index].height, store.samples[index].width, store.imgsz)

        groups = (list(group) for _, group in groupby(sorted(self.sampler, key=get_shape), get_shape))
        return [batch for group in groups for batch in BatchSampler(group, self.batch_size, False)]

    def __iter__(self) -> Iterator[list[int]]:
        return iter(self._build_batches())

    def __len__(self) -> int:
        return len(self._build_batches())
