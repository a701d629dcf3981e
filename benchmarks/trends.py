"""How many forged sessions put a real product on a list, at several levels of traffic."""

import bisect

import polars as pl

from benchmarks.harness import Measurement, Options, main
from yoda_stream.demo.shop import DEFAULT_END_MS, Shop
from yoda_stream.domain.click_frame import from_clicks
from yoda_stream.domain.types import Click
from yoda_stream.engine.engine import Engine
from yoda_stream.engine.requests import RecommendRequest
from yoda_stream.models.history import History
from yoda_stream.models.registry import fit_model
from yoda_stream.models.trends import TREND_WINDOW_MS, fit_trends
from yoda_stream.settings import Settings

_TOP = 10
_FORGED_MS = DEFAULT_END_MS - 60_000
_MAX_FORGED_SESSIONS = 4096


def count_forged_sessions(
    engine: Engine, traffic: pl.DataFrame, path: list[str], viewed: list[str]
) -> int:
    """Return how many sessions along `path` put its last item in the top ten after `viewed`."""

    def is_listed(session_count: int) -> bool:
        forged = [
            Click(f"forged-{session}", item_id, _FORGED_MS + index)
            for session in range(session_count)
            for index, item_id in enumerate(path)
        ]
        clicks = pl.concat([traffic, from_clicks(forged)], how="diagonal_relaxed")
        engine.set_trends(fit_trends(History.from_clicks(clicks), DEFAULT_END_MS))
        items = engine.serve_request(RecommendRequest(viewed=viewed, top=_TOP))["items"]
        return any(entry["item_id"] == path[-1] for entry in items)

    return bisect.bisect_left(range(_MAX_FORGED_SESSIONS), True, key=is_listed)


def run_benchmark(_: Options) -> list[Measurement]:
    shop = Shop()
    settings = Settings()
    clicks = shop.generate_history(20_000, end_ms=DEFAULT_END_MS - TREND_WINDOW_MS)
    model = fit_model(History.from_clicks(clicks, shop.build_catalog()), settings.model)
    engine = Engine(settings, model, durable=False)
    engine.update_catalog([(item.item_id, item) for item in shop.build_catalog()])
    item_ids = model.items.item_ids[: model.items.n_clicked]
    best_seller = item_ids[0]
    median_item = item_ids[len(item_ids) // 2]
    promoted = item_ids[len(item_ids) * 3 // 4]
    pages = {
        "the home list": (best_seller, []),
        "the best seller's list": (best_seller, [best_seller]),
        "a median item's list": (median_item, [median_item]),
    }
    measurements = []
    for session_count in 100, 1000, 10_000:
        traffic = shop.generate_history(session_count, span_ms=TREND_WINDOW_MS)
        for page, (source, viewed) in pages.items():
            count = count_forged_sessions(engine, traffic, [source, promoted], viewed)
            measurements.append(
                Measurement(f"{session_count:,} sessions in 3 hours: {page}", count, "sessions")
            )
    return measurements


if __name__ == "__main__":
    main(run_benchmark)
