"""The two catalog attributes that ranking reads by name: `price` and `category`."""

from collections.abc import Sequence

import numpy as np

from yoda_stream.domain.types import Item
from yoda_stream.kernels.array_types import Float32Array, UInt64Array
from yoda_stream.models.content.tokenizer import hash_names
from yoda_stream.models.item_batch import FLAG, NUMBER, TAG, ItemBatch

NO_PRICE = 0
MAX_PRICE = 10**12
NO_CATEGORY = np.uint64(0)


def read_prices(items: Sequence[Item | None]) -> Float32Array:
    """Return the price of each of `items`; NO_PRICE unless it is a number below MAX_PRICE."""
    table = ItemBatch.from_items(items).attributes
    is_price = table.find_values("price") & np.isin(table.value_kinds, (NUMBER, FLAG))
    numbers = np.zeros(len(table.values))
    numbers[is_price] = table.values[is_price]
    is_valid = ((numbers > 0) & (numbers < MAX_PRICE))[table.entry_values]
    prices = np.full(len(items), NO_PRICE, np.float32)
    prices[table.entry_items[is_valid]] = numbers[table.entry_values[is_valid]]
    return prices


def hash_categories(items: Sequence[Item | None]) -> UInt64Array:
    """Return the hash of the category of each of `items`, or NO_CATEGORY."""
    table = ItemBatch.from_items(items).attributes
    is_category = table.find_values("category")
    is_tag = table.value_kinds == TAG
    values = np.flatnonzero(is_category & ~is_tag)
    values = values[table.values[values].astype(bool)]
    hashes = np.full(len(table.values), NO_CATEGORY)
    hashes[values] = hash_names(list(map(str, table.values[values])))
    entries = np.flatnonzero(is_category[table.entry_values] & (table.tag_indexes == 0))
    codes = np.full(len(items), NO_CATEGORY)
    codes[table.entry_items[entries]] = hashes[table.entry_values[entries]]
    starts = entries[is_tag[table.entry_values[entries]]]
    if len(starts):  # A list of categories is one category.
        tags = table.values[table.entry_values].tolist()
        spans = zip(starts.tolist(), table.tag_counts[starts].tolist(), strict=True)
        names = [str(tags[start : start + count]) for start, count in spans]
        codes[table.entry_items[starts]] = hash_names(names)
    return codes


def select_one_off_categories(categories: UInt64Array, repurchased: UInt64Array) -> UInt64Array:
    """Return the codes `categories`, with NO_CATEGORY in place of those in `repurchased`."""
    return np.where(np.isin(categories, repurchased), NO_CATEGORY, categories)
