"""Recall and speed of FLSH against an exact scan, by catalog size.

Many items match equally well, so recall counts any item as good as the scan's last result.
"""

import functools
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from yoda_stream.common.progress import log_step
from yoda_stream.kernels.accumulators import pack_key, sort_top_keys, unpack_id
from yoda_stream.kernels.array_types import (
    Array,
    Float32Array,
    Int8Array,
    Int64Array,
)
from yoda_stream.kernels.jit import lean_kernel
from yoda_stream.models.content.embedding import compute_match, project_tokens
from yoda_stream.models.content.search import build_content_index, build_content_lists
from yoda_stream.models.content.tokenizer import Tokens, hash_names
from yoda_stream.models.yoda_paper.wish_lists import BucketIndex, build_wish_list
from yoda_stream.reproduction.study import Study
from yoda_stream.reproduction.synthetic import N_TERMS, SyntheticBenchmark
from yoda_stream.settings.papers import YodaPaperOptions

SIZES = (5000, 20_000, 100_000, 300_000, 1_000_000)
_N_QUERIES = 100
_N_NEAREST = 10
_N_PRICE_BANDS = 8
# Category, brand, price band and two words: (items for each value, weight of the value).
_ATTRIBUTES = ((40, 2.0), (400, 1.0), (None, 0.7), (20, 0.5), (20, 0.5))


class SearchMeasurement(NamedTuple):
    """The recall of FLSH, and the CPU time for one query with FLSH and with a scan."""

    recall: float
    flsh_us: float
    scan_us: float


def run_flsh_studies(seeds: Sequence[int]) -> list[Study]:
    """Return the recall study and the speed study, measured for each of `seeds`."""
    recall = Study("FLSH against an exact scan", "items", "recall in %", log_x=True)
    speed = Study("Time for one wish-list", "items", "µs", log_x=True, log_y=True)
    for seed in seeds:
        with log_step(f"FLSH, seed {seed}"):
            for n_items in SIZES:
                for name, measure_search in SEARCHES.items():
                    measurement = measure_search(n_items, seed)
                    recall.add_measurement(name, n_items, 100 * measurement.recall)
                    speed.add_measurement(name, n_items, measurement.flsh_us)
                    speed.add_measurement(f"{name}, exact scan", n_items, measurement.scan_us)
    return [recall, speed]


def measure_paper_search(n_items: int, seed: int) -> SearchMeasurement:
    """Measure wish-list search on the paper's benchmark of `n_items`, generated with `seed`."""
    benchmark = SyntheticBenchmark(n_items, n_properties=10, seed=seed)
    options = YodaPaperOptions()
    terms = benchmark.terms
    cut_off = options.cut_off
    buckets = BucketIndex.build(terms, N_TERMS, seed)
    queries = benchmark.favorites.astype(np.int64)

    def search(batch: Array) -> list[Array]:
        n_fetched = options.fetch * cut_off
        return [
            build_wish_list(terms, buckets, favorites, N_TERMS, cut_off, n_fetched)[0]
            for favorites in batch
        ]

    return _compare_with_scan(search, _scan_preferences, terms, queries, cut_off)


def measure_yoda_search(n_items: int, seed: int) -> SearchMeasurement:
    """Measure nearest-item search among `n_items` generated with `seed`, on training's budget."""
    properties, queries = _generate_properties(n_items, seed)
    tables = build_content_index(properties, np.arange(n_items))
    popularity_prior = np.ones(n_items, np.float32)

    def search(batch: Array) -> list[Array]:
        lists = build_content_lists(tables, properties, popularity_prior, batch, _N_NEAREST)
        return np.split(lists.items, lists.ptr[1:-1])

    return _compare_with_scan(search, _scan_matches, properties, queries, _N_NEAREST)


SEARCHES = {
    "yoda": measure_yoda_search,
    "yoda-paper": measure_paper_search,
}


@functools.lru_cache(1)
def _generate_properties(n_items: int, seed: int) -> tuple[Array, Array]:
    """Return the properties of items with random attributes, and those of a few as queries."""
    random = np.random.default_rng(seed)
    counts = [
        n_items // items_per_value if items_per_value else _N_PRICE_BANDS
        for items_per_value, _ in _ATTRIBUTES
    ]
    values = random.integers(counts, size=(n_items, len(counts))) + np.cumsum([0, *counts[:-1]])
    names = [f"{seed} {token}" for token in range(sum(counts))]
    tokens = Tokens(
        np.arange(0, values.size + 1, len(counts)),
        values.ravel().astype(np.int32),
        np.ones(values.size, np.float32),
        names,
        hash_names(names),
    )
    weights = np.repeat([weight for _, weight in _ATTRIBUTES], counts).astype(np.float32)
    properties = project_tokens(tokens, weights)
    return properties, properties[random.integers(n_items, size=_N_QUERIES)]


def _compare_with_scan(
    search: Callable[[Array], list[Array]],
    scan: Callable[[Array, Array, Array, Array], None],
    items: Array,
    queries: Array,
    limit: int,
) -> SearchMeasurement:
    grades = np.zeros(len(items), np.float32)
    keys = np.zeros(len(items), np.int64)
    search(queries[:1])  # Compiling is not timed.
    scan(items, queries[0], grades, keys)
    sort_top_keys(keys, len(keys), limit)
    started = time.thread_time()
    results = search(queries)
    flsh_s = time.thread_time() - started
    scan_s = 0.0
    n_relevant = 0
    for query, result in zip(queries, results, strict=True):
        started = time.thread_time()
        scan(items, query, grades, keys)
        sort_top_keys(keys, len(keys), limit)
        scan_s += time.thread_time() - started
        n_relevant += int((grades[result[:limit]] >= grades[unpack_id(keys[limit - 1])]).sum())
    us_per_query = 1e6 / len(queries)
    return SearchMeasurement(
        n_relevant / limit / len(queries), flsh_s * us_per_query, scan_s * us_per_query
    )


@lean_kernel
def _scan_preferences(
    terms: Int8Array, favorites: Int64Array, grades: Float32Array, keys: Int64Array
) -> None:
    for item in range(len(terms)):
        best = 0
        for index in range(len(favorites)):
            best = max(best, favorites[index] * terms[item, index])
        grades[item] = best
        keys[item] = pack_key(best, item)


@lean_kernel
def _scan_matches(
    properties: Int8Array, query_vector: Int8Array, grades: Float32Array, keys: Int64Array
) -> None:
    for item in range(len(properties)):
        grades[item] = compute_match(properties, item, query_vector)
        keys[item] = pack_key(grades[item], item)
