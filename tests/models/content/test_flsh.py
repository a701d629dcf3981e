import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.support.arrays import SEED, assert_coded, unpack_lists
from yoda_stream.kernels.sparse_lists import SparseAccumulator
from yoda_stream.models.content.embedding import (
    N_PROPERTIES,
    SQUARED_NORM,
    project_tokens,
)
from yoda_stream.models.content.flsh import NO_BUCKET, index_items, probe_buckets, sample_bits
from yoda_stream.models.content.search import build_content_index, build_content_lists
from yoda_stream.models.content.tokenizer import Tokens, hash_names
from yoda_stream.reproduction.flsh_recall import measure_yoda_search

N_TABLES = 3
N_BITS = 4


def build_random_index(item_count, seed):
    """Return tables over shuffled items, their terms plus a query row, and their bits."""
    rng = np.random.default_rng(seed)
    terms = rng.integers(-4, 5, (item_count + 1, 6), np.int8)
    bits = sample_bits(N_TABLES, N_BITS, 6, range(-1, 1), seed)
    items = rng.permutation(item_count).astype(np.int32)
    return index_items(bits, terms, items), items, terms, terms[:, bits[..., 0]] > bits[..., 1]


def probe_items(tables, query_terms, limit, depth=1000):
    accumulator = SparseAccumulator.allocate(1000, 1000)
    buckets = np.full(len(tables.bits), NO_BUCKET, np.int32)
    slot_count = probe_buckets(tables, query_terms, limit, depth, buckets, accumulator, 1)
    return accumulator.items[1:slot_count].tolist()


def embed_attributes(values):
    """Each column of `values` is an attribute."""
    item_count, field_count = values.shape
    names, tokens = np.unique(values * field_count + np.arange(field_count), return_inverse=True)
    ptr = np.arange(item_count + 1) * field_count
    degrees = np.ones(values.size, np.float32)
    names = list(map(str, names))
    item_tokens = Tokens(ptr, tokens.ravel().astype(np.int32), degrees, names, hash_names(names))
    return project_tokens(item_tokens, np.ones(len(names), np.float32))


@given(st.integers(0, 60), SEED)
def test_bucket_holds_matching_items_in_insertion_order(item_count, seed):
    tables, items, _, bits = build_random_index(item_count, seed)
    buckets = bits @ 2 ** np.arange(N_BITS)[::-1]

    assert [members.tolist() for members in np.split(tables.members, tables.ptr[1:-1])] == [
        items[buckets[items, table] == bucket].tolist()
        for table, bucket in np.ndindex(N_TABLES, 2**N_BITS)
    ]


@given(st.integers(0, 60), st.integers(1, 70), SEED)
def test_buckets_are_probed_by_ascending_margin(item_count, limit, seed):
    tables, _, terms, bits = build_random_index(item_count, seed)
    margins = abs(terms[-1][tables.bits[..., 0]] - tables.bits[..., 1] - 0.5) + 0.5
    differs = bits[:-1] != bits[-1]
    costs = np.where(differs.sum(axis=2) > 1, np.inf, (differs * margins).sum(axis=2)).min(axis=1)
    actual = probe_items(tables, terms[-1], limit)

    assert len(set(actual)) == len(actual)
    assert costs[actual].tolist() == sorted(costs[costs <= 3])[: max(limit, (costs == 0).sum())]


def test_probe_reads_at_most_depth_items_of_a_bucket():
    terms = np.ones((500, 6), np.int8)
    bits = sample_bits(N_TABLES, N_BITS, 6, range(-1, 1), 0)
    tables = index_items(bits, terms, np.arange(500, dtype=np.int32))

    assert probe_items(tables, terms[0], limit=100, depth=5) == [0, 1, 2, 3, 4]


@given(st.integers(1, 40), st.integers(1, 12), SEED)
def test_content_list_is_ranked_by_match_times_prior(item_count, limit, seed):
    rng = np.random.default_rng(seed)
    properties = embed_attributes(rng.integers(3, size=(item_count, 3)))
    prior = rng.uniform(0.5, 9, item_count).astype(np.float32)
    tables = build_content_index(properties, np.arange(item_count))
    query_terms = properties[:1]
    (actual,) = unpack_lists(build_content_lists(tables, properties, prior, query_terms, limit))

    match = 1 - ((properties - query_terms) ** 2.0).sum(axis=1) / (2 * SQUARED_NORM)
    expected = (np.maximum(match - 0.3, 0) / 0.7) ** 3 * prior
    first_round = expected[probe_items(tables, query_terms[0], item_count)]
    scores = expected[list(actual)]
    assert (np.diff(scores) < 1e-4).all()
    # Relevance feedback can only add candidates.
    lower_bounds = sorted(first_round[first_round > 1e-6])[::-1][:limit]
    assert (scores[: len(lower_bounds)] > np.array(lower_bounds) - 1e-4).all()
    if limit >= item_count:
        assert_coded(list(actual.values()), scores / (scores.sum() + 1))


def test_items_without_properties_are_not_hashed():
    properties = np.zeros((9, N_PROPERTIES), np.int8)
    properties[4] = 3

    assert set(build_content_index(properties, np.arange(9)).members) == {4}


def test_recall_exceeds_four_fifths_in_a_large_catalog():
    assert measure_yoda_search(50_000, seed=0).recall > 0.8
