import bisect
import math
import re
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from yoda_stream.domain.types import Item
from yoda_stream.models.content.tokenizer import hash_names, tokenize_items
from yoda_stream.models.content.words import find_words
from yoda_stream.models.item_batch import ItemBatch
from yoda_stream.models.yoda.item_attributes import hash_categories, read_prices

WORD = re.compile(r"[^\W\d_]{2,}|\w*\d\w+")
QUANTILES = {"price": [-1.0, 2.5, 1e6, 1e6 + 1], "category": [3.0]}
SHORT_TEXT = st.text("aB1_ ß²٣,漢\0😀", max_size=12)
TEXT = SHORT_TEXT | st.sampled_from(
    [
        "yes",
        "https://a.test/b",
        " ".join(f"w{n}x" for n in range(40)),
        " " * 398 + "word",
        "x" * 70_000,
    ]
)
VALUE = st.one_of(
    TEXT,
    st.booleans(),
    st.floats(-1e15, 1e15),
    st.integers(-(2**40), 2**40),
    st.lists(SHORT_TEXT, max_size=3),
    st.just(list("abcdefghijklmnopqrstuvwxyz")),
)
ATTRIBUTES = st.dictionaries(st.sampled_from(["title", "price", "category", "é"]), VALUE)
ITEMS = st.lists(st.builds(Item, SHORT_TEXT, st.booleans(), st.none() | SHORT_TEXT, ATTRIBUTES))


def tokenize_value(field, value):
    if isinstance(value, bool):
        return [(f"{field}: {'yes' if value else 'no'}", 1)]
    if isinstance(value, list):
        return [(f"{field}: {tag}", len(value[:24]) ** -0.25) for tag in value[:24]]
    if isinstance(value, str):
        if value.startswith("https://"):
            return []
        words = dict.fromkeys(WORD.findall(value[:400].casefold())[:24])
        whole = [(f"{field}: {value}", 1)] if len(value) <= 120 else []
        if whole and len(words) < 2 and field != "title":
            return whole
        return whole + [(f"{field} has: {word}", len(words) ** -0.25) for word in words]
    if not (quantiles := QUANTILES.get(field)):
        return []
    index = bisect.bisect_left(quantiles, value)
    lower = quantiles[max(index - 1, 0)]
    upper = quantiles[min(index, len(quantiles) - 1)]
    fraction = (value - lower) / (upper - lower) if upper > lower else 1
    parts = (lower, 1 - fraction), (upper, fraction)
    return [(f"{field}: about {bound:g}", math.sqrt(part)) for bound, part in parts if part > 0]


@given(ITEMS)
def test_tokens_equal_those_of_a_plain_tokenizer(items):
    expected = [
        [pair for entry in sorted(item.attributes.items()) for pair in tokenize_value(*entry)]
        for item in items
    ]
    pairs = [pair for item_pairs in expected for pair in item_pairs]

    tokens = tokenize_items(items, QUANTILES)

    assert np.diff(tokens.ptr).tolist() == list(map(len, expected))
    assert [tokens.names[token] for token in tokens.tokens] == [name for name, _ in pairs]
    assert tokens.degrees.tolist() == [np.float32(degree) for _, degree in pairs]
    assert tokens.names == list(dict.fromkeys(name for name, _ in pairs))
    assert tokens.hashes.tolist() == hash_names(tokens.names).tolist()


def test_words_equal_the_pattern_for_every_character():
    codes = [code for code in range(sys.maxunicode + 1) if chr(code).isprintable()]
    texts = [f"{chr(code)}a {chr(code) * 2}1" for code in codes]

    words = find_words(texts, np.zeros(len(texts), np.int32), 24)

    expected = [word for text in texts for word in dict.fromkeys(WORD.findall(text))]
    assert [words.names[code] for code in words.codes] == expected


@given(ITEMS)
def test_batch_has_the_ids_prices_and_categories_of_its_items(items):
    batch = ItemBatch.from_items(items)
    prices = [item.attributes.get("price") for item in items]
    categories = [item.attributes.get("category") for item in items]

    assert list(batch) == items
    assert batch.encode_ids() == [item.item_id.encode() for item in items]
    assert batch.is_available.tolist() == [item.available for item in items]
    assert read_prices(batch).tolist() == [
        np.float32(price) if isinstance(price, int | float) and 0 < price < 1e12 else 0
        for price in prices
    ]
    assert hash_categories(batch).tolist() == [
        int(hash_names([str(name)])[0]) if name else 0 for name in categories
    ]


@pytest.mark.parametrize("attributes", [{"a": None}, {"a": {"b": 1}}, {"a": [1]}, {1: "a"}])
def test_unsupported_attribute_value_names_its_item(attributes):
    with pytest.raises(TypeError, match="'item_id': 'bad'"):
        tokenize_items([Item("good"), Item("bad", attributes=attributes)], {})
