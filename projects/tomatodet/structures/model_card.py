"""The metadata that every weights file carries, as plain data."""

from dataclasses import asdict, dataclass, field
from typing import Any

import msgspec

from tomatodet.structures.class_names import get_class_roles
from tomatodet.utils.errors import TomatodetError

FORMAT_VERSION = 2


@dataclass(frozen=True)
class ModelCard:
    """A model's classes, architecture, default settings and provenance.

    Args:
        name: The name of the training run or zoo model.
        classes: Class names, in the order of the network's outputs. Empty only for an imported
            checkpoint that stores none.
        imgsz: The long side of the network's input, in pixels.
        oriented: Whether the model predicts oriented boxes.
        architecture: The config's `model`. Empty only for an imported checkpoint that stores no config.
        conf: The default score threshold.
        split: Image paths within the data root by split name, if training created the split.
        trained_on: Perceptual hashes of the training images, those of ancestor weights included.
        class_roles: Roles by class name, overriding the roles that the names imply.
        licenses: The licenses of these weights and of every ancestor.
    """

    name: str
    classes: tuple[str, ...]
    imgsz: int
    oriented: bool
    architecture: dict[str, Any]
    conf: float = 0.25
    split: dict[str, list[str]] | None = None
    trained_on: list[str] = field(default_factory=list)
    class_roles: dict[str, str] = field(default_factory=dict)
    licenses: list[str] = field(default_factory=list)

    @property
    def roles(self) -> tuple[str, ...]:
        """The role of each class."""
        return get_class_roles(self.classes, self.class_roles)

    def to_dict(self) -> dict[str, Any]:
        """The card as it is stored, with its `format_version`."""
        return {**asdict(self), "classes": list(self.classes), "format_version": FORMAT_VERSION}

    @classmethod
    def from_dict(cls, fields: Any, source: object) -> "ModelCard":
        """Validate the result of `to_dict`. `checkpoint.migration.read_card` also reads earlier formats.

        Args:
            fields: The stored card.
            source: The file to name in error messages.
        """
        if not isinstance(fields, dict) or "format_version" not in fields:
            raise TomatodetError(f"{source} is not a tomatodet weights file")
        if (version := fields["format_version"]) != FORMAT_VERSION:
            raise TomatodetError(f"{source} has weights format {version!r}: upgrade tomatodet to read it")
        try:
            card = msgspec.convert(fields, cls)
        except msgspec.ValidationError as error:
            raise TomatodetError(f"{source} is damaged: its model card is invalid ({error})") from error
        if not card.classes:
            raise TomatodetError(f"{source} is damaged: its model card has no `classes`")
        return card
