"""The engine compared with a plain-Python reference implementation, on generated traffic."""

import bisect
import collections
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.engine import (
    START_MS,
    EngineFixture,
    get_item_ids,
    make_item,
    make_popular_model,
)
from yoda_stream.common.clock import MINUTE_MS
from yoda_stream.domain import feature_matrix
from yoda_stream.domain.types import EVENT_TYPES, Click
from yoda_stream.engine.sessions import frames
from yoda_stream.engine.sessions.late_clicks import MIN_SKEW_MS
from yoda_stream.limits import MAX_SESSION_EVENTS
from yoda_stream.models.popular import PopularScorer

IDLE_MS = 30 * MINUTE_MS
RANKED = ["a", "b", 'c "é"\n', "d", "e" * 200, "f"]
UNTRAINED = ["n1", "n2", "n3"]
SESSION_IDS = ["s", "t\\\U0001f600", "u" * 256]
MODELS = [make_popular_model(RANKED), make_popular_model(RANKED[::-1][:4])]

item_ids = st.sampled_from(RANKED + UNTRAINED)
clicks = st.builds(
    Click,
    session_id=st.sampled_from(SESSION_IDS),
    item_id=item_ids,
    ts=st.sampled_from([0, 1, 2, 20, 30, 31, 61, 200]).map(lambda m: START_MS + m * MINUTE_MS),
    type=st.sampled_from(EVENT_TYPES),
    user_id=st.sampled_from([None, None, "u1", "u2"]),
    event_id=st.none() | st.sampled_from("0123456"),
    view_ms=st.sampled_from([None, 0, 7000]),
    consent=st.sampled_from([True] * 5 + [False]),
)
rows = st.builds(
    lambda item_id, available, group, attributes: make_item(
        item_id, available, group, **attributes
    ),
    item_ids,
    st.sampled_from([True, True, False]),
    st.sampled_from([None, None, "g", "h"]),
    st.dictionaries(
        st.sampled_from(["brand", "kind"]),
        st.sampled_from("xy") | st.lists(st.sampled_from("wxyz"), max_size=4),
    ),
)
changes = st.lists(rows.map(lambda r: (r.item_id, r)) | st.tuples(item_ids, st.none()), max_size=9)
options = st.fixed_dictionaries(
    {
        "top": st.sampled_from([1, 3, 10]),
        "exclude": st.sampled_from(["none", "current", "seen"]),
        "rules": st.fixed_dictionaries(
            {},
            optional={
                "block_items": st.just(["b", "h"]),
                "block": st.just({"kind": ["y"]}),
                "cap": st.sampled_from([{"brand": 1}, {"brand": 2, "kind": 1}]),
                "same": st.sampled_from([["kind"], ["brand", "kind"]]),
            },
        ),
    }
)
steps = st.one_of(
    st.tuples(st.just("clicks"), st.lists(clicks, max_size=12)),
    st.tuples(st.just("clicks"), st.lists(clicks, min_size=1, max_size=4)),
    st.tuples(st.just("catalog"), changes),
    st.tuples(st.just("model"), st.sampled_from(MODELS)),
    st.tuples(st.just("options"), options),
    st.tuples(st.just("restart"), st.none()),
)


class ReferenceEngine:
    def __init__(self, model, options):
        self.model = model
        self.options = options
        self.catalog = {}
        self.live = {}
        self.first_ts = {}
        self.users = {}
        self.ended = []
        self.earlier_visits = collections.defaultdict(list)
        self.late_views = collections.Counter()

    def apply_click(self, click):
        """Return the clicks that the list is made from, or None for a duplicate."""
        key = click.session_id
        session = self.live.get(click.session_id, [])
        if not click.consent:
            return [click]
        if click.event_id and click.event_id in [other.event_id for other in session]:
            return None
        if session and self.first_ts[key] - click.ts > IDLE_MS:
            return self.apply_to_earlier_visit(click)
        self.count_late_view(click)
        user_id = self.users.get(key)
        is_other_user = click.user_id and user_id and click.user_id != user_id
        lead_ms = click.ts - session[-1].ts if session else -1
        if lead_ms > IDLE_MS or (is_other_user and lead_ms >= 0):
            self.ended.append(session)
            session = []
            user_id = None
        self.users[key] = click.user_id or user_id
        self.first_ts[key] = min(self.first_ts[key], click.ts) if session else click.ts
        self.live[key] = sorted([*session, click], key=lambda c: c.ts)[-MAX_SESSION_EVENTS:]
        return self.live[key]

    def apply_to_earlier_visit(self, click):
        visits = self.earlier_visits[click.session_id]
        nearby_visits = (
            v for v in visits[::-1] if v[0].ts - IDLE_MS <= click.ts <= v[-1].ts + IDLE_MS
        )
        if (visit := next(nearby_visits, None)) is None:
            visits.append([click])
        elif click.event_id and click.event_id in [other.event_id for other in visit]:
            return None
        else:
            bisect.insort(visit, click, key=lambda c: c.ts)
        self.count_late_view(click)
        return self.live[click.session_id]

    def count_late_view(self, click):
        session = self.live.get(click.session_id)
        if session and click.type == "view" and session[-1].ts - click.ts > MIN_SKEW_MS:
            self.late_views[click.session_id] += 1

    def get_variants(self, item_id):
        """Return the variants of `item_id`, by popularity and then by id."""
        group = getattr(self.catalog.get(item_id), "group_id", None)
        members = [name for name, row in self.catalog.items() if row and row.group_id == group]
        return sorted(members if group else [item_id], key=lambda name: (self.get_rank(name), name))

    def get_rank(self, item_id):
        known = self.model.items.item_ids
        return known.index(item_id) if item_id in known else len(known)

    def get_values(self, item_id, name):
        row = self.catalog.get(item_id)
        value = row.attributes.get(name, []) if row else []
        return set(value) if isinstance(value, list) else {value}

    def catalog_covers_traffic(self):
        popularity = self.model.items.popularity
        is_covered = [item_id in self.catalog for item_id in self.model.items.item_ids]
        return popularity[is_covered].sum() >= 0.8 * popularity.sum()

    def is_allowed(self, item_id):
        rules = self.options["rules"]
        row = self.catalog.get(item_id, make_item(item_id))
        return (
            row is not None
            and row.available
            and (item_id in self.catalog or not self.catalog_covers_traffic())
            and not {item_id, row.group_id} & set(rules.get("block_items", []))
            and not any(
                self.get_values(item_id, n) & set(v) for n, v in rules.get("block", {}).items()
            )
        )

    def satisfies_rules(self, item_id, trigger, chosen):
        rules = self.options["rules"]
        same = [
            (self.get_values(trigger, n), self.get_values(item_id, n))
            for n in rules.get("same", [])
        ]
        return all(not expected or expected & actual for expected, actual in same) and all(
            sum(value in self.get_values(other, name) for other in chosen) < max_count
            for name, max_count in rules.get("cap", {}).items()
            for value in self.get_values(item_id, name)
        )

    def choose_variant(self, product, session, chosen):
        """Return the variant of a product that may come next in a list, if any."""
        variants = self.get_variants(product)
        trigger = session[-1].item_id
        excluded = {
            "none": [],
            "current": [trigger] + [c.item_id for c in session if c.type == "purchase"],
            "seen": [c.item_id for c in session],
        }[self.options["exclude"]]
        if set(variants) & {*excluded, *chosen}:
            return None
        allowed = list(filter(self.is_allowed, variants))
        viewed = [c.item_id for c in session if c.item_id in allowed][-1:]
        return next((v for v in viewed + allowed if self.satisfies_rules(v, trigger, chosen)), None)

    def check_list(self, session, actual_ids):
        """The model's rows come in order. The order of other products is the engine's own."""
        chosen = []
        for product in self.model.items.item_ids:
            if len(chosen) < self.options["top"] and (
                variant := self.choose_variant(product, session, chosen)
            ):
                chosen.append(variant)
        assert actual_ids[: len(chosen)] == chosen
        for item_id in actual_ids[len(chosen) :]:
            assert self.catalog.get(item_id)
            assert self.choose_variant(item_id, session, chosen) == item_id
            chosen.append(item_id)
        if len(actual_ids) != self.options["top"]:
            assert len(actual_ids) < self.options["top"]
            assert not any(self.choose_variant(name, session, chosen) for name in self.catalog)


def to_tuples(session):
    return [(c.session_id, c.item_id, c.ts, c.type, c.view_ms) for c in session]


def decode_record(record):
    frame = frames.decode_sessions([record])
    return frame.select("session_id", "item_id", "ts", "type", "view_ms").rows()


@settings(max_examples=150, report_multiple_bugs=False)
@given(options, changes, st.lists(steps, min_size=3, max_size=12))
def test_engine_output_equals_the_reference(first_options, catalog, steps):
    engine = EngineFixture(MODELS[0], **first_options)
    reference = ReferenceEngine(MODELS[0], first_options)
    changelog = []
    history = []
    for kind, argument in [("catalog", catalog), *steps, ("restart", None)]:
        if kind == "clicks":
            for click, message in zip(argument, engine.send_clicks(argument), strict=True):
                session = reference.apply_click(click)
                assert (message is None) == (session is None)
                # Two late views may be a slow clock, which test_late_clicks.py covers.
                if session and reference.late_views[click.session_id] < 2:
                    assert message["session_id"] == click.session_id
                    assert (message["ts"], message["trigger"]) == (
                        session[-1].ts,
                        session[-1].item_id,
                    )
                    reference.check_list(session, get_item_ids(message))
        elif kind == "catalog":
            engine.update_catalog(argument)
            reference.catalog.update(argument)
        elif kind == "model":
            engine.swap_model(PopularScorer(argument))
            reference.model = argument
        elif kind == "options":
            engine.apply_settings(**argument)
            reference.options = argument
        else:
            drained = engine.sessions.drain_changes(0)
            changelog += drained.sessions
            history += drained.ended
            engine.sessions.drop_partition(0)
            engine.restore_changelog(0, changelog)
    live = [decode_record(record) for record in dict(changelog).items() if record[1]]
    earlier = [visit for visits in reference.earlier_visits.values() for visit in visits]
    assert collections.Counter(map(tuple, live)) == collections.Counter(
        tuple(to_tuples(visit)) for visit in [*reference.live.values(), *earlier]
    )
    assert engine.sessions.session_count == len(live)
    ended = collections.Counter(tuple(to_tuples(session)) for session in reference.ended)
    assert collections.Counter(tuple(decode_record(record)) for record in history) == ended


@given(options, changes, st.lists(clicks, max_size=30), st.randoms(use_true_random=False))
def test_messages_are_independent_of_batching_partitioning_or_interning_order(
    options, catalog, traffic, random
):
    batched = EngineFixture(MODELS[1], **options)
    incremental = EngineFixture(**options)
    batched.update_catalog(catalog)
    incremental.recommend(viewed=random.sample(RANKED + UNTRAINED, 5))
    for change in random.sample(list(dict(catalog).items()), len(dict(catalog))):
        incremental.update_catalog([change])
    incremental.swap_model(PopularScorer(MODELS[1]))
    one_by_one = [incremental.send_clicks([c], SESSION_IDS.index(c.session_id))[0] for c in traffic]
    assert batched.send_clicks(traffic) == one_by_one
    assert batched.get_counters() == incremental.get_counters()
    assert (
        batched.get_online_metrics()[MODELS[1].version]
        == incremental.get_online_metrics()[MODELS[1].version]
    )


class RecordingScorer(PopularScorer):
    def score_queries(self, queries, out):
        self.cells = queries.cells[queries.ptr[-2] :].tolist()
        super().score_queries(queries, out)


@pytest.mark.parametrize("order", [1, 2])
@settings(max_examples=12)
@given(seed=st.integers(0, 2**32), length=st.sampled_from([3, 40, 260]), late=st.booleans())
def test_the_feature_matrix_equals_one_built_from_the_last_events(order, seed, length, late):
    random = np.random.default_rng(seed)
    catalog = [make_item("a", group_id="g"), make_item("d", group_id="g")]
    engine = EngineFixture(MODELS[0], catalog)
    reference = ReferenceEngine(MODELS[0], {})
    reference.catalog = {row.item_id: row for row in catalog}
    scorer = RecordingScorer(MODELS[0])
    scorer.order = order
    for index in range(length):
        ts = (
            START_MS + 1000 * index - (int(random.integers(9000)) if late and index % 7 == 0 else 0)
        )
        view_ms = [None, 40][random.integers(2)]
        click = Click("s", RANKED[random.integers(6)], ts, EVENT_TYPES[index % 3], view_ms=view_ms)
        engine.send_clicks([Click(f"other {index // 9}", "b", ts), click])
        session = reference.apply_click(click)
        if index == 1:
            engine.swap_model(scorer)
        elif index > 1:
            products = [reference.get_rank(reference.get_variants(c.item_id)[0]) for c in session]
            events = [
                (c.ts, product, c.view_ms or -1, EVENT_TYPES.index(c.type))
                for c, product in zip(session, products, strict=True)
            ]
            cells = np.empty(2 * len(events), feature_matrix.CELL)
            size = feature_matrix.build_matrix(cells, np.array(events, feature_matrix.EVENT), order)
            assert scorer.cells == cells[:size].tolist()


@given(st.text(min_size=1, max_size=256), st.text(min_size=1, max_size=256), st.integers(0, 2**62))
def test_message_fields_round_trip_through_json(session_id, item_id, number):
    engine = EngineFixture(catalog=[make_item(item_id)], exclude="none")
    numbers = np.array([number])
    click = Click(session_id, item_id, number)
    (message,) = engine.process_clicks([click], numbers * 0, numbers, numbers, numbers)
    fields = json.loads(message)
    assert [fields[name] for name in ("session_id", "trigger", "seq", "ts")] == [
        session_id,
        item_id,
        number,
        number,
    ]
    assert get_item_ids(fields) == [item_id]
