"""Fixtures of one fictional shop in every input format, with the expected canonical records."""

import json
from pathlib import Path

FORMATS = Path(__file__).parents[1] / "inputs" / "formats"
EVENT_FILES = {
    "canonical.csv": ("canonical", 3),
    "canonical.jsonl": ("canonical", 3),
    "segment.jsonl": ("segment", 6),
    "rudderstack.jsonl": ("rudderstack", 6),
    "snowplow.tsv": ("snowplow", 6),
    "snowplow.jsonl": ("snowplow", 6),
    "ga4-bigquery.jsonl": ("ga4", 6),
    "personalize.jsonl": ("personalize", 1),
    "personalize-interactions.csv": ("personalize", 1),
    "shopify-pixel.jsonl": ("shopify", 6),
}
"""Each file's format, and how many of its events are skipped."""
CATALOG_FILES = {
    "canonical.csv": ("canonical", 0),
    "canonical.jsonl": ("canonical", 0),
    "google-merchant.xml": ("google-merchant", 0),
    "google-merchant.tsv": ("google-merchant", 0),
    "meta.csv": ("meta", 0),
    "woocommerce-products.csv": ("woocommerce", 0),
    "shopify-products.csv": ("shopify", 1),
    "debezium.jsonl": ("debezium", 0),
}


def read_lines(name):
    """Return the lines of the fixture file `name` as bytes."""
    return (FORMATS / name).read_bytes().splitlines()


def read_objects(name):
    """Return the decoded lines of the JSON Lines fixture `name`."""
    return [json.loads(line) for line in read_lines(name)]


def read_debezium_records():
    """Return the shop's change events as Kafka keys and values."""
    return [
        (json.dumps(line["key"]).encode(), line["value"] and json.dumps(line["value"]).encode())
        for line in read_objects("catalog/debezium.jsonl")
    ]


def select_common_fields(item):
    """Return the fields of `item`, a flat JSON object, that every format has."""
    names = ("item_id", "title", "category", "brand", "price", "available", "group_id")
    return {name: item.get(name) for name in names}
