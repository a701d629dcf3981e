"""The warnings of `yoda-stream check` about rules that match nothing, or that are missing."""

import json
import re
from collections.abc import Sequence

import polars as pl

from yoda_stream.domain.attributes import normalize_value
from yoda_stream.domain.types import Item
from yoda_stream.engine.catalog.blocklist import Blocklist
from yoda_stream.engine.catalog.rule_terms import RuleTerm, TermMatcher, extract_terms
from yoda_stream.inputs.records.outcomes import format_value
from yoda_stream.settings import Settings

_MAX_WARNINGS = 10
_MIN_ORDER_COUNT = 20
_MIN_UBIQUITOUS_FRACTION = 0.5
_MIN_NAMED_FEE_FRACTION = 0.01
_LIST_SEPARATOR = re.compile("[,;/]")
_FEE_NAME = re.compile(
    r"(?:[a-z]+[ _-]){0,2}(?:postage|shipping|delivery|carriage|freight|fee|charge|surcharge)s?"
    r"(?:[ _-](?:costs?|protection|insurance))?"
    # After another word, these also name products, such as "sun protection" and "red gift wrap".
    r"|post|handling|insurance|donation|gift[ _-]?wrap(?:ping)?|(?:package|order)[ _-]protection",
    re.IGNORECASE,
)


def validate_rules(items: Sequence[Item], settings: Settings) -> list[str]:
    """Return a warning for each id, attribute or value in `settings` that none of `items` has."""
    terms = extract_terms(settings)
    terms += [RuleTerm("include", name) for name in settings.include if name != "group_id"]
    matcher = TermMatcher(terms)
    matched = {term for item in items for term in matcher.find_terms(item.item_id, item)}
    unmatched = [term for term in terms if term not in matched]
    names = {name for item in items for name in item.attributes} if unmatched else set()
    labels = list(dict.fromkeys(_format_term(term, term.name in names) for term in unmatched))
    warnings = [f"the settings name {label}, which no item has" for label in labels]
    for clause in settings.rules.get_block_clauses():
        if not clause.is_negated:
            warnings += _find_unsplit_cell(
                items, clause.name, set(map(normalize_value, clause.values))
            )
    return warnings[:_MAX_WARNINGS]


def find_unblocked_fees(
    clicks: pl.DataFrame, items: Sequence[Item], settings: Settings
) -> list[str]:
    """Return a warning if the orders in `clicks` hold likely fees that `settings` do not block.

    An item is one if it is in most multi-item orders, or in 1% of them and its id, or its title in
    `items`, names a fee. An order is the purchases of a session at one time, or else in a session.
    """
    purchases = clicks.filter(pl.col("type") == "purchase")
    for keys in (["session_id", "ts"], ["session_id"]):
        lines = purchases.select(*keys, "item_id").unique().filter(pl.len().over(keys) > 1)
        if (order_count := lines.select(keys).n_unique()) >= _MIN_ORDER_COUNT:
            break
    else:
        return []
    counts = lines["item_id"].value_counts().sort("count", "item_id", descending=[True, False])
    frequent = counts.filter(pl.col("count") >= _MIN_NAMED_FEE_FRACTION * order_count)
    rows = {item.item_id: item for item in items}
    blocklist = Blocklist(settings.rules.block_items, settings.rules.get_block_clauses())
    labels: dict[str, str] = {}
    for item_id, count in frequent.iter_rows():
        row = rows.get(item_id)
        title = str(row.attributes.get("title", "")) if row else ""
        is_fee = (
            _FEE_NAME.fullmatch(title or item_id) or count > _MIN_UBIQUITOUS_FRACTION * order_count
        )
        is_listed = (row is None or row.available) and not blocklist.find_blocking_fields(
            item_id, row
        )
        if is_fee and is_listed and len(labels) < _MAX_WARNINGS:
            name = format_value(item_id) + (f" ({format_value(title)})" if title else "")
            labels[item_id] = f"{name} is in {count / order_count:.0%}"
    if not labels:
        return []
    ids = ", ".join(json.dumps(item_id) for item_id in labels)
    return [
        f"of {order_count:,} orders with several items, {', '.join(labels.values())}; a fee or a "
        f"service would be recommended like a product, so add under [rules]: block_items = [{ids}]"
    ]


def _find_unsplit_cell(items: Sequence[Item], name: str, blocked_values: set[str]) -> list[str]:
    """Return a warning if one of `blocked_values` is only part of a value of `name` in `items`."""
    cells = dict.fromkeys(cell for item in items if type(cell := item.attributes.get(name)) is str)
    for cell in cells:
        parts = set(map(normalize_value, _LIST_SEPARATOR.split(cell)))
        if parts & blocked_values and normalize_value(cell) not in blocked_values:
            return [
                f"{name} {format_value(cell)} is one value, and is not blocked; if it is several, "
                "name their separator in inputs.catalog.separators"
            ]
    return []


def _format_term(term: RuleTerm, is_attribute_known: bool) -> str:
    if term.is_id:
        return f"the id {format_value(term.name)}"
    if not is_attribute_known:
        return f"the attribute {format_value(term.name)}"
    return f"{term.name} {term.format_bounds() if term.bounds else format_value(term.value)}"
