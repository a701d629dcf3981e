"""Attributes clicks, orders and revenue to placements, from the `list_id` of events."""

import msgspec
import polars as pl

from yoda_stream.common.clock import DAY_MS, MINUTE_MS
from yoda_stream.domain.click_frame import IS_IMPRESSION
from yoda_stream.domain.list_ids import decode_list_ids
from yoda_stream.experiments.outcomes import IS_PURCHASE, LINE_HASH, OUTCOME_SCHEMA

OTHER_PLACEMENT = "(other)"
"""Stands for list ids that are not ours, such as a tracker's own."""
_ORDER_GAP_MS = MINUTE_MS
_REVENUE_DECIMALS = 6
_RULE = (
    "A purchase line goes to the list that it names, or else to the last list from which the same"
    " visitor clicked that product in the {:g} days before. A visitor's lines at most a minute"
    " apart are one order."
)


class PlacementTotals(msgspec.Struct, frozen=True):
    """What the lists of one placement led to."""

    placement: str
    impressions: int
    """The distinct lists shown to each visitor."""
    clicks: int
    """The distinct products that each visitor chose from each list."""
    click_through: float | None
    orders: int
    """Those with an attributed line. One order can count for several placements."""
    revenue: float


class AttributionReport(msgspec.Struct, frozen=True):
    """The totals by placement, beside those of the whole shop."""

    start_ms: int
    """The totals are from this time on: no earlier than the first event that names a list."""
    window_days: float
    rule: str
    placements: list[PlacementTotals]
    total_orders: int
    total_revenue: float
    unpriced_lines: int


class AttributionCollector:
    """Collects outcomes a chunk at a time. `prices` maps each variant to its product."""

    def __init__(self, prices: pl.DataFrame) -> None:
        self._products = prices.select("item_id", "product_id")
        self._chunks: list[pl.DataFrame] = []
        self.add_outcomes(OUTCOME_SCHEMA.to_frame())

    def add_outcomes(self, outcomes: pl.DataFrame) -> None:
        """Add `outcomes`, from `select_outcomes`."""
        list_id = pl.col("list_id")
        placement = decode_list_ids(list_id).struct.field("placement").fill_null(OTHER_PLACEMENT)
        self._chunks.append(
            outcomes.join(self._products, "item_id", "left").select(
                "ts",
                "revenue",
                visitor=pl.col("visitor_id").hash(),
                product=pl.coalesce("product_id", "item_id").hash(),
                list=list_id.hash(),
                placement=pl.when(list_id.is_not_null()).then(placement).cast(pl.Categorical),
                is_impression=IS_IMPRESSION,
                line=pl.when(IS_PURCHASE).then(LINE_HASH),
            )
        )

    def build_report(self, window_days: float, since_ms: int = 0) -> AttributionReport:
        """Return the totals from `since_ms` on, crediting clicks for `window_days`."""
        events = pl.concat(self._chunks)
        list_events = events.filter(pl.col("placement").is_not_null())
        start_ms = max(since_ms, list_events.select(pl.col("ts").min()).item() or 0)
        is_counted = pl.col("ts") >= start_ms
        impressions = list_events.filter("is_impression", is_counted).unique(["visitor", "list"])
        clicks = list_events.filter(~pl.col("is_impression"))
        distinct_clicks = clicks.filter(is_counted).unique(["visitor", "list", "product"])
        lines = _attribute_lines(
            events.filter(pl.col("line").is_not_null(), is_counted).unique("line"),
            clicks,
            round(window_days * DAY_MS),
        )
        impression_counts = dict(impressions.group_by("placement").len().iter_rows())
        click_counts = dict(distinct_clicks.group_by("placement").len().iter_rows())
        placements = []
        for name in sorted(
            {*impression_counts, *click_counts, *lines["placement"].drop_nulls().unique()}
        ):
            impression_count = impression_counts.get(name, 0)
            click_count = click_counts.get(name, 0)
            click_through = click_count / impression_count if impression_count else None
            sales = _total_sales(lines.filter(placement=name))
            placements.append(
                PlacementTotals(name, impression_count, click_count, click_through, *sales)
            )
        return AttributionReport(
            start_ms,
            window_days,
            _RULE.format(window_days),
            placements,
            *_total_sales(lines),
            unpriced_lines=lines["revenue"].null_count(),
        )


def _attribute_lines(lines: pl.DataFrame, clicks: pl.DataFrame, window_ms: int) -> pl.DataFrame:
    """Return `lines` with an `order` number, and the `placement` of their last click if any."""
    is_new_order = (pl.col("visitor") != pl.col("visitor").shift()) | (
        pl.col("ts").diff() > _ORDER_GAP_MS
    )
    return (
        lines.sort("visitor", "ts")
        .with_columns(order=is_new_order.fill_null(True).cum_sum())
        .join_asof(
            clicks.select("visitor", "product", "ts", clicked=pl.col("placement")).sort(
                "ts", "clicked"
            ),
            on="ts",
            by=["visitor", "product"],
            tolerance=window_ms,
            check_sortedness=False,
        )
        .with_columns(placement=pl.coalesce("placement", "clicked"))
    )


def _total_sales(lines: pl.DataFrame) -> tuple[int, float]:
    return lines["order"].n_unique(), round(float(lines["revenue"].sum()), _REVENUE_DECIMALS)
