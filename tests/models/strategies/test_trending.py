from tests.support.engine import MINUTE_MS, START_MS, EngineFixture, get_item_ids, make_item
from yoda_stream.common.clock import DAY_MS
from yoda_stream.domain.click_frame import from_clicks
from yoda_stream.domain.types import Click
from yoda_stream.models.history import History
from yoda_stream.models.registry import fit_model
from yoda_stream.models.trends import fit_trends
from yoda_stream.settings.model import ModelSettings

CATALOG = [
    *(make_item(name, category="Kitchen") for name in ("kettle", "pan", "whisk")),
    *(make_item(name, category="Garden") for name in ("hose", "rake")),
]
END_MS = START_MS + 60 * DAY_MS


def generate_sessions(name, item_ids, count, start_ms, interval_ms):
    return [
        Click(f"{name}{session}", item_id, start_ms + session * interval_ms + index)
        for session in range(count)
        for index, item_id in enumerate(item_ids)
    ]


def build_history(clicks):
    return History.from_clicks(from_clicks(sorted(clicks, key=lambda click: click.ts)), CATALOG)


STEADY = generate_sessions("steady", ["kettle", "hose"], 600, START_MS, DAY_MS // 10)


def test_item_that_rose_in_the_last_days_precedes_the_best_sellers():
    rising = generate_sessions("rising", ["pan"], 20, END_MS - DAY_MS, MINUTE_MS)
    model = fit_model(build_history(STEADY + rising), ModelSettings(algorithm="popular"))
    first = EngineFixture(model, CATALOG).recommend(placement="trending")["items"][0]
    assert model.items.item_ids[2] == "pan"
    assert (first["item_id"], first["source"]) == ("pan", "trending")


def test_trends_since_training_lead_within_the_eligible_items():
    model = fit_model(build_history(STEADY), ModelSettings(algorithm="popular"))
    kitchen = {"strategy": "trending", "rules": {"block": {"category": ["Garden"]}}}
    engine = EngineFixture(model, CATALOG, placements={"kitchen": kitchen})
    latest = generate_sessions("steady", ["kettle", "hose"], 30, END_MS, 1000)
    latest += generate_sessions("burst", ["whisk", "rake"], 20, END_MS, 1000)
    engine.set_trends(fit_trends(build_history(latest), END_MS))
    assert get_item_ids(engine.recommend(placement="kitchen")) == ["whisk", "kettle", "pan"]
    engine.set_trends(None)
    assert get_item_ids(engine.recommend(placement="kitchen"))[0] == "kettle"
