"""Warnings about a catalog that parses correctly but is probably misconfigured."""

from collections import Counter
from collections.abc import Sequence

import polars as pl

from yoda_stream.domain.types import Item
from yoda_stream.inputs.records.availability import AvailabilityParser
from yoda_stream.inputs.records.outcomes import format_value
from yoda_stream.inputs.records.values import normalize_name
from yoda_stream.inputs.report import InputReport
from yoda_stream.inputs.validation import SAMPLE_ROWS, validate_ids

_STOCK_NAMES = ("stock", "stock_status", "quantity", "qty", "inventory", "active", "is_available")
_STATUS_NAMES = ("status", "published", "is_published", "enabled", "is_active", "visibility")
_FORMAT_BY_ATTRIBUTE = {
    "visibility_in_catalog": "woocommerce",
    "backorders_allowed?": "woocommerce",
    "variant_inventory_policy": "shopify",
    "quantity_to_sell_on_facebook": "meta",
    "fb_product_category": "meta",
}
_MAX_GROUP_SIZE = 250
_MIN_DOMINANT_GROUP_SIZE = 10
_MAX_GROUP_FRACTION = 0.5
_AVAILABILITY = AvailabilityParser({})


def validate_items(items: Sequence[Item], report: InputReport) -> None:
    """Warn in `report` of suspicious availability, ids, groups and spellings in `items`."""
    _validate_availability(items, report)
    sample = items[:SAMPLE_ROWS]
    for name in ("item_id", "group_id"):
        validate_ids(pl.Series(name, [getattr(item, name) for item in sample], pl.String), report)
    group_sizes = Counter(item.group_id for item in items if item.group_id)
    for group_id, size in group_sizes.most_common(1):
        is_dominant = size >= _MIN_DOMINANT_GROUP_SIZE and size > _MAX_GROUP_FRACTION * len(items)
        if is_dominant or size > _MAX_GROUP_SIZE:
            report.warnings.append(
                f"group_id {format_value(group_id)} makes {size:,} of {len(items):,} items one "
                "product, of which a list shows one; check inputs.catalog.group_id"
            )
    for name in ("category", "brand"):
        first_by_normalized: dict[str, str] = {}
        for value in dict.fromkeys(str(item.attributes.get(name)) for item in items):
            first_value = first_by_normalized.setdefault(normalize_name(value) or value, value)
            if first_value != value:
                both = f"{format_value(first_value)} and {format_value(value)}"
                report.warnings.append(f"{name} {both} are treated as different values")
                break


def _validate_availability(items: Sequence[Item], report: InputReport) -> None:
    available_items = [item for item in items if item.available]
    if items and not available_items:
        report.warnings.append(f"none of {len(items):,} items is available, so no list shows one")
    names = {name for item in items[:SAMPLE_ROWS] for name in item.attributes}
    formats = [format for name, format in _FORMAT_BY_ATTRIBUTE.items() if name in names]
    if formats and formats[0] != report.format:
        report.warnings.append(
            f'the input looks like the format "{formats[0]}", without which drafts and hidden '
            "products count as available; set inputs.catalog_format"
        )
        return
    stock_names = [name for name in _STOCK_NAMES if name in names]
    if stock_names and len(available_items) == len(items):
        report.warnings.append(
            f"every item is available; if {format_value(stock_names[0])} holds availability, "
            "name it in inputs.catalog.available"
        )
    for name in sorted(names.intersection(_STATUS_NAMES)):
        for item in available_items:
            value = item.attributes.get(name)
            if _AVAILABILITY.try_parse(str(value)) is False:
                report.warnings.append(
                    f"item {format_value(item.item_id)} is available though its {name} is "
                    f"{format_value(value)}; name that field in inputs.catalog.available, "
                    "or block the value in rules.block"
                )
                break
