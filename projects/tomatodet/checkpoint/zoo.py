"""Published models. A zoo is a directory of weights files and the `metafile.yml` that lists them."""

import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from tomatodet.stack.configs import get_resource_directory
from tomatodet.utils.cache import get_cache_directory
from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.fileio import atomic_path
from tomatodet.utils.tables import format_markdown_table

DEFAULT_MODEL = "afbf-yolo"
METAFILE = "metafile.yml"
_MODEL_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")


@dataclass(frozen=True)
class ZooModel:
    """A zoo's directory, and one entry of its metafile."""

    directory: Path
    entry: dict[str, Any]

    @property
    def checkpoint(self) -> Path:
        """The verified checkpoint."""
        return self._verify_file(self.entry["Weights"])

    @property
    def runnable(self) -> Path:
        """The verified ONNX file, which runs without torch."""
        return self._verify_file(self.entry["ONNX"])

    def _verify_file(self, name: str) -> Path:
        path = self.directory / name
        if not path.is_file() or compute_file_digest(path) != self.entry["SHA256"].get(name):
            raise TomatodetError(
                f"{path} is missing or does not match its checksum: install or publish it again"
            )
        return path


def compute_file_digest(path: Path) -> str:
    """Return a file's SHA-256 in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_metafile(directory: Path) -> dict[str, ZooModel]:
    """Return the models of one zoo by name; none if it has no metafile."""
    path = directory / METAFILE
    if not path.is_file():
        return {}
    try:
        entries = yaml.safe_load(path.read_bytes())["Models"]
        if not all({entry["Weights"], entry["ONNX"]} <= entry["SHA256"].keys() for entry in entries):
            raise KeyError("SHA256")
        return {entry["Name"]: ZooModel(directory, entry) for entry in entries}
    except (yaml.YAMLError, AttributeError, KeyError, TypeError) as error:
        raise TomatodetError(f"{path} is not a metafile as tools/publish_model.py writes them") from error


def list_models() -> dict[str, ZooModel]:
    """Return the shipped models, and those in the zoo that `TOMATODET_ZOO` names, which take precedence."""
    models = read_metafile(get_resource_directory() / "zoo")
    if user_directory := os.environ.get("TOMATODET_ZOO"):
        models |= read_metafile(Path(user_directory))
    return models


def find_model(weights: str | Path) -> ZooModel | None:
    """Return the zoo model of this name, or None if `weights` is a file, which takes precedence."""
    if Path(weights).is_file():
        return None
    models = list_models()
    if str(weights) in models:
        return models[str(weights)]
    problem = "is a directory, not" if Path(weights).is_dir() else "does not exist as"
    raise TomatodetError(
        f"{weights} {problem} a weights file, and the zoo has: {', '.join(models) or 'no model'}"
    )


def resolve_checkpoint(weights: str | Path) -> Path:
    """Return the checkpoint of a zoo name, or the path of an existing file unchanged."""
    model = find_model(weights)
    return model.checkpoint if model else Path(weights)


def check_model_name(name: str) -> None:
    """Refuse a name that cannot be part of a file name."""
    if not _MODEL_NAME.fullmatch(name):
        raise TomatodetError(f"`name` may have only letters, digits, dots, hyphens and underscores: {name!r}")


def add_model(directory: Path, entry: dict[str, Any], checkpoint: bytes, onnx: bytes, keep: Path) -> ZooModel:
    """Write a model's files, named by their hashes, and list them in place of any model of the same name.

    Args:
        directory: The zoo, which is created if necessary.
        entry: The metafile's entry, without the keys that name the files.
        checkpoint: The content of the checkpoint.
        onnx: The content of the ONNX file.
        keep: A file not to delete, even if it belongs to the replaced model.
    """
    from filelock import FileLock  # imports asyncio, which looking a model up does not need

    entry, digests = dict(entry), {}
    for key, suffix, content in (("Weights", ".pth", checkpoint), ("ONNX", ".onnx", onnx)):
        digest = hashlib.sha256(content).hexdigest()
        entry[key] = f"{entry['Name']}-{digest[:8]}{suffix}"
        digests[entry[key]] = digest
        with atomic_path(directory / entry[key]) as temporary_path:
            temporary_path.write_bytes(content)
    entry["SHA256"] = digests

    # The metafile is read only now, and under a lock, so that several models can be published at once.
    lock_name = hashlib.sha256(os.fsencode(directory.resolve())).hexdigest()
    with FileLock(get_cache_directory("locks") / lock_name):
        entries = {name: model.entry for name, model in read_metafile(directory).items()}
        replaced_files = entries.get(entry["Name"], {}).get("SHA256", ())
        entries[entry["Name"]] = entry
        text = yaml.safe_dump({"Models": list(entries.values())}, sort_keys=False, allow_unicode=True)
        with atomic_path(directory / METAFILE) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8")
    for path in (directory / Path(name).name for name in replaced_files):
        if path.name not in digests and path.resolve() != keep.resolve():
            path.unlink(missing_ok=True)
    return ZooModel(directory, entry)


def describe_models() -> str:
    """Return a table of the models, followed by each one's data, license and files."""
    models = list_models()
    if not models:
        return "The zoo is empty: tools/publish_model.py adds to it."
    rows, details = [], []
    for name, model in models.items():
        metadata, results = model.entry["Metadata"], model.entry["Results"]
        scores = "; ".join(f"{result['Metrics']['mAP50']:.3f} on {result['Dataset']}" for result in results)
        classes, parameters = ", ".join(metadata["Classes"]), f"{metadata['Parameters'] / 1e6:.2f}M"
        rows.append([name, metadata["Boxes"], classes, metadata["Input Size"], parameters, scores])
        details.append(f"\n{name}")
        details += [
            f"  {key}: {metadata[key]}" for key in ("Training Data", "Licence", "Notes") if metadata.get(key)
        ]
        details += [
            f"  {model.directory / file}, SHA-256 {digest}" for file, digest in model.entry["SHA256"].items()
        ]
    table = format_markdown_table(["name", "boxes", "classes", "input", "parameters", "val mAP50"], rows)
    return "\n".join([table, *details])
