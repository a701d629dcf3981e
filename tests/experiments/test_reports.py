"""Experiment and attribution reports, from frames of events."""

import itertools

import pytest

from tests.support.experiments import assign_by_formula
from tests.support.list_ids import encode_list_id
from yoda_stream.common.clock import DAY_MS
from yoda_stream.domain.click_frame import from_clicks
from yoda_stream.domain.types import Click, Item
from yoda_stream.experiments import outcomes
from yoda_stream.experiments.analysis import OutcomeCollector
from yoda_stream.experiments.attribution import AttributionCollector
from yoda_stream.experiments.display import print_report
from yoda_stream.experiments.phases import ArmDefinition, Definition, Phase
from yoda_stream.experiments.plots import plot_lift

PRICES = outcomes.build_price_table(
    [
        Item("mug", attributes={"price": 8.5}),
        Item("shirt-s", group_id="shirt", attributes={"price": 20.0}),
        Item("shirt-m", group_id="shirt", attributes={"price": 22.0}),
    ]
)
DEFINITION = Definition((ArmDefinition("old", 1), ArmDefinition("new", 1)))
PHASE = Phase("trial", 1, DEFINITION, start_ms=1000, stop_ms=9000, pauses=((5000, 6000),))


def find_visitors(arm, count):
    visitor_ids = (f"v{number}" for number in itertools.count())
    matching = (key for key in visitor_ids if assign_by_formula("trial", [1, 1], key) == arm)
    return list(itertools.islice(matching, count))


def build_report(clicks):
    """Count `clicks` twice, as history and as stored outcomes that overlap it."""
    selected = outcomes.select_phase_outcomes(from_clicks(clicks), PRICES, PHASE)
    collector = OutcomeCollector(PHASE)
    collector.add_outcomes(outcomes.decode_outcomes(outcomes.encode_outcomes(selected, {})))
    collector.add_outcomes(selected)
    return collector.build_report(10_000, [])


def simulate_arms(visitor_counts, buyer_counts, item_id="mug"):
    return [
        Click(key, item_id, 1000 + index, "purchase" if index < buyer_counts[arm] else "view")
        for arm, count in enumerate(visitor_counts)
        for index, key in enumerate(find_visitors(arm, count))
    ]


def test_totals_count_each_visitor_and_line_of_the_phase_once():
    buyer, viewer, early, paused, late, only_shown = find_visitors(1, 6)
    list_id = encode_list_id("home.trial.new.", "s", 1)
    report = build_report(
        [
            Click(early, "mug", 999, "purchase"),
            Click(viewer, "", 1000, "impression", list_id=list_id),
            Click(only_shown, "", 1000, "impression", list_id=list_id),
            Click(viewer, "mug", 1001, list_id=list_id),
            Click(viewer, "mug", 1002, "cart", list_id=list_id),
            Click(viewer, "mug", 1003, list_id=encode_list_id("cart.", "s", 2)),
            *[Click("s1", "mug", 2000, "purchase", visitor_id=buyer, quantity=2)] * 2,
            Click("s2", "mug", 3000, "purchase", visitor_id=buyer, price=0.1),
            Click("s2", "gift", 3000, "purchase", visitor_id=buyer),
            Click(paused, "mug", 5000),
            Click(late, "mug", 9000, "purchase"),
        ]
    )
    totals = [(a.visitors, a.buyers, a.revenue, a.impressions, a.clicks) for a in report.arms]
    assert totals == [(0, 0, 0, 0, 0), (2, 1, 34.1, 1, 1)]
    assert report.warnings[0].startswith("1 of 4 purchase lines have no price")


@pytest.mark.parametrize(
    ("clicks", "winner", "conclusion"),
    [
        (([0, 0], [0, 0]), None, "Nothing can be concluded yet"),
        (([900, 900], [90, 200]), "new", "new beats old: its revenue per visitor is "),
        (([900, 900], [0, 200]), "new", "new beats old: its revenue per visitor is at least"),
        (([900, 900], [200, 90], "gift"), "old", "old has the highest conversion rate"),
        (([900, 900], [90, 99]), None, "No arm has been shown to beat old"),
        (([900, 500], [90, 200]), None, "sample ratio mismatch"),
    ],
)
def test_the_conclusion_follows_the_evidence(clicks, winner, conclusion, tmp_path, capsys):
    report = build_report(simulate_arms(*clicks))
    assert report.winner == winner
    assert bool(report.more_visitors_needed) == conclusion.startswith("No arm")
    print_report(report)
    assert conclusion in capsys.readouterr().out
    plot_lift(report, tmp_path / "lift.svg")
    assert "new against old" in (tmp_path / "lift.svg").read_text()


def test_a_purchase_goes_to_the_last_click_on_its_product_within_the_window():
    home, cart = (encode_list_id(prefix, "s", 1) for prefix in ("home.trial.new.", "cart."))
    clicks = [
        Click("before any list", "mug", 0, "purchase"),
        Click("a", "", 1, "impression", list_id=home),
        Click("b", "", 1, "impression", list_id=home),
        Click("a", "shirt-s", 1, list_id=cart),
        Click("a", "shirt-s", 2, list_id=home),
        Click("b", "mug", 2, list_id=cart),
        Click("c", "mug", 3, "purchase", list_id="search_results"),
        Click("a2", "shirt-m", DAY_MS, "purchase", visitor_id="a"),
        Click("a2", "mug", DAY_MS + 5, "purchase", visitor_id="a"),
        Click("b", "mug", 8 * DAY_MS, "purchase"),
    ]
    collector = AttributionCollector(PRICES)
    for _ in range(2):
        collector.add_outcomes(outcomes.select_outcomes(from_clicks(clicks), PRICES))
    report = collector.build_report(window_days=7)
    assert [
        (p.placement, p.impressions, p.clicks, p.orders, p.revenue) for p in report.placements
    ] == [
        ("(other)", 0, 1, 1, 8.5),
        ("cart", 0, 2, 0, 0),
        ("home", 2, 1, 1, 22),
    ]
    assert (report.total_orders, report.total_revenue) == (3, 47.5)
