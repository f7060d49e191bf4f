"""Detecting the format of each annotation file, and reading it."""

from functools import cache, partial
from pathlib import Path

import msgspec
import numpy as np

from tomatodet.data.discovery.classes import get_text_schema
from tomatodet.data.discovery.layout import Layout, is_auxiliary_file
from tomatodet.data.discovery.listing import rebase_path
from tomatodet.data.discovery.path_names import find_split_word, get_stem_key, parse_split_name
from tomatodet.data.formats import coco, cvat, labelme, text_rows, voc
from tomatodet.data.formats.parsing import parse_json, parse_xml, read_annotation_text
from tomatodet.data.formats.raw_annotation import RawAnnotation
from tomatodet.data.validation.issues import SKIPPED_FILES, UNREADABLE_FILES, ValidationIssue
from tomatodet.utils.errors import TomatodetError


class _TopLevelKeys(msgspec.Struct):
    images: msgspec.Raw = msgspec.Raw()
    annotations: msgspec.Raw = msgspec.Raw()
    categories: msgspec.Raw = msgspec.Raw()
    shapes: msgspec.Raw = msgspec.Raw()
    fx: msgspec.Raw = msgspec.Raw()


def _read_json(path: Path) -> list[RawAnnotation] | None:
    """Return None if the format is unknown."""
    text = read_annotation_text(path)
    keys = parse_json(path, text, _TopLevelKeys | list[msgspec.Raw])  # type: ignore[arg-type, var-annotated]
    if isinstance(keys, list):
        return None
    if keys.shapes:
        return [labelme.read_labelme(path, parse_json(path, text, labelme.Document))]
    if keys.images and (keys.annotations or keys.categories):
        return coco.read_coco(path, parse_json(path, text, coco.Document))
    is_metadata = keys.fx or (keys.categories and not keys.annotations)  # intrinsics; Label Studio's notes
    return [] if is_metadata else None


def _read_xml(path: Path) -> list[RawAnnotation] | None:
    """Return None if the format is unknown."""
    root = parse_xml(path)
    if root.tag == "annotation":
        return [voc.read_voc(path, root)]
    return cvat.read_cvat(path, root) if root.tag == "annotations" else None


_READERS = {".json": _read_json, ".xml": _read_xml}


@np.errstate(all="ignore")  # non-finite coordinates are refused once the image is known
def read_annotation_files(layout: Layout, issues: list[ValidationIssue]) -> list[RawAnnotation]:
    """Return the annotations in all of the layout's annotation files; unreadable files join `issues`."""
    get_schema = cache(partial(get_text_schema, layout))
    all_annotations = []
    for path in layout.annotation_files:
        read = _READERS.get(path.suffix.lower())
        schema = text_rows.TextSchema() if read else get_schema(layout.get_parts(path))
        try:
            annotations = read(path) if read else [text_rows.read_text_rows(path, schema)]
        except TomatodetError as error:
            if read or get_stem_key(path.stem) in layout.images_by_stem:
                issues.append(ValidationIssue(UNREADABLE_FILES, path, str(error), is_error=True))
                continue
            annotations = None  # a text file that is named after no image
        if annotations is None:
            is_image_list = any(
                entry.path and rebase_path(entry.path, layout.root) == path
                for resolved in layout.data_yamls
                for entry in resolved.entries
            )
            if not is_image_list and not is_auxiliary_file(path.name):
                issues.append(
                    ValidationIssue(SKIPPED_FILES, path, f"{path} is in no known annotation format")
                )
            continue
        if annotations and annotations[0].is_multi_image:
            file_split = find_split_word(path.stem)
            for annotation in annotations:
                annotation.split = parse_split_name(annotation.split) if annotation.split else file_split
        all_annotations += annotations
    return all_annotations
