"""Parsing of Google Merchant Center and Meta feeds in XML."""

import io
from collections.abc import Iterator
from xml.etree import ElementTree

from yoda_stream.errors import InputError
from yoda_stream.inputs.records.decoder import Record

_GOOGLE_NAMESPACE = "{http://base.google.com/ns/1.0}"
_SINGLE_VALUED = frozenset(
    {"id", "item_group_id", "availability", "price", "title", "link", "image_link"}
)


def read_xml_rows(data: bytes, file_name: str) -> Iterator[Record]:
    """Yield each RSS item or Atom entry in `data`. Errors name `file_name`."""
    try:
        for _, element in ElementTree.iterparse(io.BytesIO(data)):
            if _get_local_name(element.tag) in ("item", "entry"):
                row = _convert_element(element)
                element.clear()
                yield row
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise InputError(f"{file_name}: not valid XML: {error}") from None


def _convert_element(element: ElementTree.Element) -> Record:
    texts_by_tag: dict[str, list[str]] = {}
    # Atom also defines `id`, so elements in Google's namespace take precedence.
    for child in sorted(element, key=lambda child: not child.tag.startswith(_GOOGLE_NAMESPACE)):
        if text := (child.text or child.get("href") or "").strip():
            texts_by_tag.setdefault(child.tag, []).append(text)
    row: Record = {}
    for tag, texts in texts_by_tag.items():
        name = _get_local_name(tag)
        row.setdefault(name, texts if len(texts) > 1 and name not in _SINGLE_VALUED else texts[0])
    return row


def _get_local_name(tag: str) -> str:
    return tag.rpartition("}")[2]
