"""Detection of the likely format of an input in which no record was accepted."""

from collections.abc import Callable, Iterable

import polars as pl

from yoda_stream.domain.types import Item
from yoda_stream.errors import InputError
from yoda_stream.inputs.formats.presets import CATALOG_PRESETS, EVENT_PRESETS
from yoda_stream.inputs.records.catalog import CatalogReader
from yoda_stream.inputs.records.decoder import Decoder
from yoda_stream.inputs.records.events import EventReader
from yoda_stream.inputs.report import InputReport

_SIGNATURE_ATTRIBUTES = {
    "google-merchant": {"link"},
    "meta": {"quantity_to_sell_on_facebook", "fb_product_category", "status"},
    "shopify": {"handle"},
    "woocommerce": {"visibility"},
}
"""Any table may have an `id` or a `sku`, so a vendor's format also needs one of these."""
_META_ATTRIBUTES = {"link", "quantity_to_sell_on_facebook", "fb_product_category"}
"""`status` alone is too common a column to indicate Meta's format."""


def detect_event_format(
    read_clicks: Callable[[EventReader, InputReport], pl.DataFrame],
    framed_decoder: Decoder | None = None,
) -> str | None:
    """Return the format with whose reader `read_clicks` accepts the most clicks, if any.

    `framed_decoder` is that of the readers.
    """

    def score_format(format: str) -> tuple[int, int]:
        reader = EventReader(format=format, framed_decoder=framed_decoder)
        clicks = read_clicks(reader, InputReport("", format))
        # RudderStack events are also valid Segment events; only its session ids are longer.
        return clicks.height, int(clicks["session_id"].str.len_bytes().sum())

    return _find_best_format(EVENT_PRESETS, score_format)


def detect_catalog_format(
    read_items: Callable[[CatalogReader, InputReport], Iterable[Item]],
    framed_decoder: Decoder | None = None,
) -> str | None:
    """Return the format with whose reader `read_items` accepts the most items, if any.

    `framed_decoder` is that of the readers.
    """

    def score_format(format: str) -> tuple[int, int]:
        reader = CatalogReader(format=format, framed_decoder=framed_decoder)
        items = read_items(reader, InputReport("", format))
        signature = _SIGNATURE_ATTRIBUTES.get(format)
        matches = [item for item in items if not signature or signature & item.attributes.keys()]
        if format == "meta":  # Its feed is Google's with more fields.
            return sum(not _META_ATTRIBUTES.isdisjoint(item.attributes) for item in matches), 1
        # A flattened change event is also a canonical row, which comes first in a tie.
        return len(matches), 0

    return _find_best_format(CATALOG_PRESETS, score_format)


def _find_best_format(
    formats: Iterable[str], score_format: Callable[[str], tuple[int, int]]
) -> str | None:
    """Return the first of `formats` with the highest (accepted count, tie-breaker) score."""
    scores = {}
    for format in formats:
        try:
            n_accepted, tie_breaker = score_format(format)
        except InputError:
            continue
        if n_accepted:
            scores[format] = (n_accepted, tie_breaker)
    return max(scores, key=scores.__getitem__, default=None)
