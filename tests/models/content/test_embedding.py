import numpy as np
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from yoda_stream.domain.types import Item
from yoda_stream.models.content.embedding import (
    HIGHEST_TERM,
    SQUARED_NORM,
    fit_token_weights,
    project_tokens,
    select_top_tokens,
)
from yoda_stream.models.content.tokenizer import compute_quantiles, tokenize_items
from yoda_stream.models.item_batch import ItemBatch

WORD = st.sampled_from(["red", "Steel", "mug", "x", "Größe", "42cm", ""])
ATTRIBUTES = st.fixed_dictionaries(
    {},
    optional={
        "title": st.lists(WORD, max_size=4).map(" ".join),
        "category": WORD,
        "tags": st.lists(WORD, max_size=3, unique=True),
        "price": st.floats(-1e15, 1e15) | st.integers(0, 9),
        "organic": st.booleans(),
    },
)
CATALOG = st.lists(
    st.none() | ATTRIBUTES.map(lambda values: Item("i", attributes=values)), min_size=1
)


def compute_degrees(quantiles=None, **attributes):
    tokens = tokenize_items([Item("i", attributes=attributes)], quantiles or {})
    return dict(zip(tokens.names, tokens.degrees.tolist(), strict=True))


def make_weighted_tokens(catalog):
    """Return tokens, a weight for each, and each item's (token, strength) pairs."""
    tokens = tokenize_items(catalog, compute_quantiles([ItemBatch.from_items(catalog)]))
    weights = (np.arange(1, len(tokens.names) + 1) % 4 / 2).astype(np.float32)
    pairs = list(zip(tokens.tokens.tolist(), tokens.degrees * weights[tokens.tokens], strict=True))
    return tokens, weights, [pairs[a:b] for a, b in zip(tokens.ptr, tokens.ptr[1:], strict=False)]


def test_each_attribute_type_is_tokenized():
    actual = compute_degrees(
        title="Red MUG, red", brand="Altavo", tags=["gift"], organic=False, image="https://a.test/b"
    )

    assert set(actual) == {
        *("title: Red MUG, red", "title has: red", "title has: mug"),
        *("brand: Altavo", "tags: gift", "organic: no"),
    }


@pytest.mark.parametrize(
    ("price", "expected"),
    [(1, {10: 1}), (10, {10: 1}), (12.5, {10: 0.75, 20: 0.25}), (20, {20: 1}), (999, {20: 1})],
)
def test_number_is_interpolated_between_adjacent_quantiles(price, expected):
    degrees = {f"price: about {quantile}": fraction**0.5 for quantile, fraction in expected.items()}

    assert compute_degrees({"price": [10, 20]}, price=price) == pytest.approx(degrees)


@given(CATALOG)
def test_terms_are_the_scaled_sum_of_each_tokens_signs(catalog):
    tokens, weights, strengths = make_weighted_tokens(catalog)
    hashes = [xxhash.xxh3_64_digest(name.encode())[::-1] for name in tokens.names]
    signs = [2.0 * np.unpackbits(np.frombuffer(digest, np.uint8)) - 1 for digest in hashes]

    for terms, pairs in zip(project_tokens(tokens, weights), strengths, strict=True):
        sums = sum((signs[token] * strength for token, strength in pairs), np.zeros(len(terms)))
        expected = sums * np.sqrt(SQUARED_NORM / (sums @ sums + 1e-12))
        assert abs(terms - expected.clip(-HIGHEST_TERM, HIGHEST_TERM)).max() < 0.501


@given(CATALOG, st.integers(1, 5))
def test_top_tokens_are_ordered_by_strength(catalog, limit):
    tokens, weights, strengths = make_weighted_tokens(catalog)

    for actual, pairs in zip(select_top_tokens(tokens, weights, limit), strengths, strict=True):
        expected = [
            token for token, strength in sorted(pairs, key=lambda pair: -pair[1]) if strength
        ]
        assert actual.tolist() == (expected + [-1] * limit)[:limit]


def test_only_tokens_retained_across_transitions_get_weight():
    fields = [{"category": f"s{n // 10}", "parity": f"b{n % 2}"} for n in range(100)]
    tokens = tokenize_items(
        [Item(str(n), attributes=values) for n, values in enumerate(fields)], {}
    )
    rng = np.random.default_rng(0)
    sources = rng.integers(100, size=5000, dtype=np.int32)
    targets = sources // 10 * 10 + (sources + rng.integers(1, 10, 5000, np.int32)) % 10
    weights = fit_token_weights(tokens, sources, targets, np.bincount(tokens.tokens), 100)

    def get_weights(field):
        return weights[[name.startswith(field) for name in tokens.names]]

    assert get_weights("category").min() > 1
    assert get_weights("parity").max() == 0
