"""Replays a clickstream with returning visitors, and ranks each target in the engine's lists."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import polars as pl

from benchmarks.datasets import DataSet
from yoda_stream.common.clock import DAY_MS
from yoda_stream.domain.click_frame import to_clicks
from yoda_stream.domain.types import Click
from yoda_stream.engine.engine import Engine
from yoda_stream.engine.profiles.tracker import ProfileMode
from yoda_stream.engine.requests import RecommendRequest
from yoda_stream.settings import Settings

TOP = 10
OBJECTIVES = ("click", "purchase", "revenue")

_TEST_MS = 14 * DAY_MS
_VISITOR_EVENT_BOUNDS = (2, 500)
_MAX_CASE_POSITION = 30
_SETTINGS = Settings.model_validate(
    {
        "top": TOP,
        "profiles": {"days": 1000},
        "placements": {name: {"objective": name, "exclude": "none"} for name in OBJECTIVES},
    }
)


def split_clickstream(data: DataSet, is_validation: bool = False) -> DataSet:
    """Test on the sessions of `data` that start in its last 14 days, or in the 14 before those."""
    clicks = pl.concat([data.training, data.test]).sort("ts", maintain_order=True)
    clicks = clicks.filter(pl.len().over("user_id").is_between(*_VISITOR_EVENT_BOUNDS))
    end_ms = clicks["ts"].max() - (_TEST_MS if is_validation else 0)
    start_ms = pl.col("ts").min().over("session_id")
    clicks = clicks.filter(start_ms <= end_ms)
    is_test = start_ms >= end_ms - _TEST_MS
    return DataSet(clicks.remove(is_test), clicks.filter(is_test), data.catalog)


def replay_clickstream(data: DataSet) -> pl.DataFrame:
    """Train on `data`, replay its test sessions, and return a row for each case and list.

    `task` is `home` before a returning visitor's first click, `click` for the next item that is not
    on screen, and `purchase` for the session's next purchase that it has not yet carted. `list`
    names the placement. `is_new` marks a target that the visitor never touched before.
    """
    model = data.fit(_SETTINGS)
    engine = Engine(_SETTINGS, model, durable=False)
    engine.update_catalog([(item.item_id, item) for item in data.catalog])
    engine.profiles.enable_mode(ProfileMode.REPLAY)
    engine.profiles.add_history(data.training)
    replay = _Replay(engine, data)
    rows = [row for click in to_clicks(data.test) for row in replay.score_click(click)]
    columns = ["task", "list", "target", "is_hit", "is_returning", "is_new"]
    prices = {item.item_id: item.attributes["price"] for item in data.catalog}
    cases = pl.DataFrame(rows, columns, orient="row")
    return cases.with_columns(price=pl.col("target").replace_strict(prices))


class _Replay:
    def __init__(self, engine: Engine, data: DataSet) -> None:
        self._engine = engine
        self._best_sellers = engine.model.items.item_ids[:TOP]
        self._position = np.zeros(1, np.int64)
        self._items_by_user = defaultdict(list)
        for user_id, item_id in data.training.select("user_id", "item_id").iter_rows():
            self._items_by_user[user_id].append(item_id)
        self._sessions = defaultdict(list)
        for click in to_clicks(data.test):
            self._sessions[click.session_id].append(click)
        self._served_counts = defaultdict(int)

    def score_click(self, click: Click) -> list[tuple]:
        """Return the cases that precede `click`, and then apply it."""
        engine = self._engine
        index = self._served_counts[click.session_id]
        past_items = self._items_by_user[click.user_id]
        is_returning = len(past_items) > index
        if index == 0:
            engine.profiles.now_ms = click.ts
            engine.profiles.expire_sessions(0, click.ts)
            lists = self._request_home_lists(click) if is_returning else ()
        else:
            lists = self._request_session_lists(click, index) if index <= _MAX_CASE_POSITION else ()
        rows = [
            (task, name, target, target in item_ids[:TOP], is_returning, target not in past_items)
            for task, name, target, item_ids in lists
        ]
        self._position += 1
        partition = np.zeros(1, np.int64)
        engine.recommend_item_ids([click], partition, self._position, np.array([click.ts]))
        self._served_counts[click.session_id] += 1
        past_items.append(click.item_id)
        return rows

    def _request_list(self, **parameters: object) -> list[str]:
        response = self._engine.serve_request(RecommendRequest(**parameters))
        return [item["item_id"] for item in response["items"]]

    def _request_home_lists(self, click: Click) -> Iterator[tuple]:
        home = self._request_list(placement="home", user_id=click.user_id)
        yield "home", "home", click.item_id, home
        recent = [*reversed(self._items_by_user[click.user_id]), *self._best_sellers]
        yield "home", "recently_viewed", click.item_id, list(dict.fromkeys(recent))

    def _request_session_lists(self, click: Click, index: int) -> Iterator[tuple]:
        session = self._sessions[click.session_id]
        on_screen = session[index - 1].item_id
        decided = {earlier.item_id for earlier in session[:index] if earlier.type != "view"}
        purchases = [
            later.item_id
            for later in session[index:]
            if later.type == "purchase" and later.item_id not in {on_screen, *decided}
        ]
        if click.item_id == on_screen and not purchases:
            return
        for name in OBJECTIVES:
            top = TOP + 1 + len(decided)
            listed = self._request_list(session_id=click.session_id, placement=name, top=top)
            item_ids = [item_id for item_id in listed if item_id != on_screen]
            if click.item_id != on_screen:
                yield "click", name, click.item_id, item_ids
            if purchases:
                undecided = [item_id for item_id in item_ids if item_id not in decided]
                yield "purchase", name, purchases[0], undecided
