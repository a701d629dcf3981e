"""Filtered requests on a large catalogue, beside unfiltered ones. No filter is used twice."""

import functools
import gc
import random
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import psutil

from benchmarks.harness import Measurement, Options, main
from yoda_stream.demo.shop import Shop
from yoda_stream.domain.click_frame import to_clicks
from yoda_stream.domain.types import Item
from yoda_stream.engine.catalog.attribute_index import AttributeIndex
from yoda_stream.engine.engine import Engine
from yoda_stream.engine.requests import RecommendRequest
from yoda_stream.engine.warm_up import warm_up_engine
from yoda_stream.models.history import History
from yoda_stream.models.item_batch import ItemBatch
from yoda_stream.models.registry import fit_model
from yoda_stream.settings import Settings
from yoda_stream.worker.allocator import configure_mmap_threshold

_REQUEST_COUNT = 300
_RUN_COUNT = 3
_LOT_COUNT = 1000
_SIZES = ("XS", "S", "M", "L", "XL")
_MARKETS = ("de", "fr", "it", "uk")

type FieldFactory = Callable[[], dict[str, Any]]


def build_catalog(shop: Shop) -> list[Item]:
    """Return the catalogue of `shop`, with attributes that are independent of its traffic."""
    generator = random.Random(0)
    catalog = shop.build_catalog()
    for item in catalog:
        item.attributes["lot"] = f"lot {generator.randrange(_LOT_COUNT)}"
        item.attributes["fit"] = generator.choice(_SIZES)
        item.attributes["markets"] = generator.sample(_MARKETS, 2)
    return catalog


def list_cases(catalog: Sequence[Item]) -> dict[str, FieldFactory]:
    """Return, by label, a function that draws the fields of a request on `catalog`."""
    generator = random.Random(1)

    def draw_value(name: str) -> Any:
        return generator.choice(catalog).attributes[name]

    filters: dict[str, FieldFactory] = {
        "a market (1 item in 2)": lambda: {"markets": generator.choice(_MARKETS)},
        "not a brand": lambda: {"brand": {"not": draw_value("brand")}},
        "a price limit": lambda: {"price": {"max": draw_value("price")}},
        "a size (1 in 5)": lambda: {"fit": draw_value("fit")},
        "a category": lambda: {"category": draw_value("category")},
        "a lot (1 in 1,000)": lambda: {"lot": draw_value("lot")},
        "size, market and price": lambda: {
            "fit": generator.sample(_SIZES, 2),
            "markets": generator.choice(_MARKETS),
            "price": {"max": draw_value("price")},
        },
        "no match": lambda: {"lot": "none"},
    }
    cases: dict[str, FieldFactory] = {
        label: functools.partial(lambda draw: {"filter": draw()}, draw)
        for label, draw in filters.items()
    }
    cases["20 excluded ids"] = lambda: {
        "exclude_items": [item.item_id for item in generator.sample(catalog, 20)]
    }
    return cases


def measure_requests(engine: Engine, pages: Sequence[list[str]], draw: FieldFactory) -> float:
    """Return the CPU microseconds of a request for each of `pages`, with the fields of `draw`."""
    requests = [RecommendRequest(viewed=viewed, **draw()) for viewed in pages]
    started = time.thread_time()
    for request in requests:
        engine.serve_request(request)
    return 1e6 * (time.thread_time() - started) / len(requests)


def measure_index_mb(catalog: Sequence[Item], engine: Engine) -> float:
    """Return the resident memory of a second attribute index of `catalog`, as `engine` codes it."""
    codes = engine.catalog.items.find_codes([item.item_id for item in catalog])
    before = psutil.Process().memory_info().rss
    index = AttributeIndex()
    for start in range(0, len(catalog), 1000):
        rows = np.array(ItemBatch.from_items(catalog[start : start + 1000]).rows, object)
        index.update_items(codes[start : start + 1000], np.zeros_like(rows), rows)
    for column in index.columns.values():
        column.merge_log()
    return float(psutil.Process().memory_info().rss - before) / 1e6


def measure_filters(engine: Engine, shop: Shop, catalog: Sequence[Item]) -> list[Measurement]:
    """Return a row for each case, with sessions of `shop` on `engine`, which serves `catalog`."""
    sessions: dict[str, list[str]] = {}
    for click in to_clicks(shop.generate_history(_REQUEST_COUNT, seed=1)):
        sessions.setdefault(click.session_id, []).append(click.item_id)
    pages = [item_ids[:3] for item_ids in sessions.values()]
    rows = []
    for label, draw in list_cases(catalog).items():
        runs = [
            (measure_requests(engine, pages, draw), measure_requests(engine, pages, dict))
            for _ in range(_RUN_COUNT)
        ]
        filtered, unfiltered = map(min, zip(*runs, strict=True))
        rows.append(Measurement(f"Filter: {label}", filtered, "µs", "none", unfiltered, at_most=2))
    return rows


def run_benchmark(options: Options) -> list[Measurement]:
    configure_mmap_threshold()  # As the worker does.
    shop = Shop(1_000_000 if options.full else 200_000)
    history = History.from_clicks(shop.generate_history(100_000), shop.build_catalog())
    engine = Engine(Settings(), fit_model(history, Settings().model))
    catalog = build_catalog(shop)
    engine.update_catalog([(item.item_id, item) for item in catalog])
    warm_up_engine(engine)
    gc.freeze()
    label = f"The index of {len(catalog[0].attributes)} attributes"
    memory = Measurement(label, measure_index_mb(catalog, engine), "MB")
    return [*measure_filters(engine, shop, catalog), memory]


if __name__ == "__main__":
    main(run_benchmark)
