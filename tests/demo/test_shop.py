import polars as pl
import pytest

from yoda_stream.demo.shop import Shop
from yoda_stream.domain.types import Click


@pytest.mark.parametrize("n_items", [1, 5, 40, 3000])
def test_shoppers_click_only_what_the_catalogue_lists(n_items):
    shop = Shop(n_items, seed=1)
    catalog = shop.build_catalog()
    clicks = shop.generate_history(300, end_ms=10**12)

    assert len({item.item_id for item in catalog}) == n_items
    assert set(clicks["item_id"]) <= {item.item_id for item in catalog}
    assert clicks.columns == list(Click.__struct_fields__)
    assert clicks["session_id"].n_unique() == 300
    assert clicks["ts"].is_sorted()
    assert clicks["ts"].max() == 10**12
    assert not clicks.is_duplicated().any()


def test_seed_determines_the_sessions():
    first, again, other = (Shop(200).generate_history(50, seed=seed) for seed in (0, 0, 1))

    assert first.equals(again)
    assert not set(first["session_id"]) & set(other["session_id"])
    assert Shop(200).generate_history(0).is_empty()


def test_engagement_signals_predict_the_next_category():
    shop = Shop(2000)
    category = {item.item_id: item.attributes["category"] for item in shop.build_catalog()}
    category_now = pl.col("item_id").replace_strict(category)
    steps = (
        shop.generate_history(5000)
        .with_columns(
            stays=category_now == category_now.shift(-1).over("session_id"),
            next_type=pl.col("type").shift(-1).over("session_id"),
        )
        .filter(pl.col("next_type") == "view")
    )

    def compute_stay_rate(*conditions, **equal):
        return steps.filter(*conditions, **equal)["stays"].mean()

    assert (
        compute_stay_rate(pl.col("view_ms") > 15_000)
        > compute_stay_rate(pl.col("view_ms") < 5_000) + 0.1
    )
    assert (
        max(compute_stay_rate(type="cart"), compute_stay_rate(type="purchase"))
        < 0.3
        < 0.6
        < compute_stay_rate(type="view")
    )


def test_live_sessions_are_interleaved():
    live = Shop(200).create_live_shoppers(n_shoppers=20)
    clicks = [click for second in range(100) for click in live.generate_clicks(150, 1000 * second)]

    assert len({click.event_id for click in clicks}) == 15_000
    assert clicks[-1].ts == 99_000
    assert 10 < len({click.session_id for click in clicks[-100:]}) < 60
