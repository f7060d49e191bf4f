"""Parsing annotation files within size limits, with errors that name the file and the line."""

import re
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from tomatodet.data.image_io import MAX_JSON_BYTES
from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.text import read_text

MAX_BYTES = {".json": MAX_JSON_BYTES, ".xml": 500_000_000, ".txt": 50_000_000}
MAX_OTHER_BYTES = 1_000_000
_DIFFICULTIES: dict[object, int] = {1: 1, 2: 2, "1": 1, "2": 2, "1.0": 1, "true": 1}

Schema = TypeVar("Schema")


def read_annotation_text(path: Path) -> str:
    """Return the text of `path`, within the size limit of its file type."""
    return read_text(path, MAX_BYTES.get(path.suffix.lower(), MAX_OTHER_BYTES))


def parse_json(path: Path, text: str, schema: type[Schema]) -> Schema:
    """Decode the JSON `text` of the file `path` as `schema`. Numbers may be written as strings."""
    try:
        return msgspec.json.decode(text, type=schema, strict=False)
    except msgspec.ValidationError as error:
        raise TomatodetError(f"{path}: {error}") from error
    except msgspec.DecodeError as error:
        offset = re.search(r"byte (\d+)", str(error))
        line_number = text.encode().count(b"\n", 0, int(offset[1]) if offset else None) + 1
        raise TomatodetError(f"{path}, line {line_number}: {error}") from error
    except RecursionError as error:
        raise TomatodetError(f"{path} is nested too deeply to be an annotation file") from error


def parse_xml(path: Path) -> Any:
    """Return the root element of the XML file `path`. libxml2 refuses nesting past 256 levels."""
    from lxml import etree  # absent from the light install, whose demo imports the COCO writer

    text = read_annotation_text(path).lstrip()
    if "<!ENTITY" in text:
        raise TomatodetError(f"{path} declares XML entities, which are not supported: remove its DOCTYPE")
    parser = etree.XMLParser(
        encoding="utf-8", resolve_entities=False, no_network=True, remove_comments=True, remove_pis=True
    )
    try:
        return etree.fromstring(text.encode(), parser)
    except etree.XMLSyntaxError as error:
        cause = " ".join(error.msg.rpartition(", line")[0].split())
        raise TomatodetError(f"{path}, line {error.lineno}: damaged XML: {cause}") from error


def parse_number(text: str | None) -> float:
    """Parse a number with a decimal point or a decimal comma, or raise `ValueError`."""
    try:
        return float((text or "").replace(",", "."))
    except ValueError:
        raise ValueError(f"expected a number, found {(text or '')[:40]!r}") from None


def parse_difficulty(value: str | float | None) -> int:
    """Return a `difficult` flag as 0, 1 or DOTA's 2. Anything else, such as `Unspecified`, is 0."""
    return _DIFFICULTIES.get(value.strip().lower() if isinstance(value, str) else value, 0)
