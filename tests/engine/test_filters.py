"""`filter` and `exclude_items`, on requests and in placements."""

import copy
import functools
import math
import random

import pytest

from tests.support.engine import EngineFixture, get_item_ids, make_item, make_popular_model
from yoda_stream.demo.shop import Shop
from yoda_stream.domain.attributes import ClauseMatcher
from yoda_stream.engine import filtering
from yoda_stream.engine.catalog import attribute_column
from yoda_stream.engine.requests import RecommendRequest
from yoda_stream.errors import InputError
from yoda_stream.limits import MAX_TOP
from yoda_stream.models.history import History
from yoda_stream.models.registry import fit_model, open_scorer
from yoda_stream.settings.filters import parse_filter
from yoda_stream.settings.model import ModelSettings

CATALOG = [
    make_item(
        "shirt-s", group_id="shirt", size="S", price=20.0, brand="Acme", markets=["de", "fr"]
    ),
    make_item("shirt-m", group_id="shirt", size="M", price=35.0, brand="Acme", markets=["de"]),
    make_item("shirt-l", False, group_id="shirt", size="L", price=20.0, brand="Acme"),
    make_item("hat", size="M", price=30.0, brand="Bolt", markets=["fr"], organic=True),
    make_item("shoe", size=["42", "43"], price=80.0, code="007"),
    make_item("mug", price=5.0, brand="Café"),
]
MODEL = make_popular_model(["shirt-s", "hat", "shoe", "mug"], CATALOG)


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        ({}, ["shirt-s", "hat", "shoe", "mug"]),
        ({"size": "M"}, ["shirt-m", "hat"]),
        ({"Size": ["m", "L"]}, ["shirt-m", "hat"]),
        ({"size": "L"}, []),
        ({"size": "M", "price": {"max": 30}}, ["hat"]),
        ({"price": {"min": 30, "max": 35}}, ["shirt-m", "hat"]),
        ({"price": {"not": {"min": 20, "max": 35}}}, ["shoe", "mug"]),
        ({"price": {"min": 20, "not": [20, 30]}}, ["shirt-m", "shoe"]),
        ({"price": {"max": 10**400}}, ["shirt-s", "hat", "shoe", "mug"]),
        ({"price": "5"}, ["mug"]),
        ({"brand": {"not": ["Acme"]}}, ["hat", "shoe", "mug"]),
        ({"brand": "CAFE\u0301"}, ["mug"]),
        ({"markets": "fr"}, ["shirt-s", "hat"]),
        ({"markets": {"not": "fr"}}, ["shirt-m", "shoe", "mug"]),
        ({"size": 42}, ["shoe"]),
        ({"size": {"min": 42, "max": 43}}, ["shoe"]),
        ({"code": 7}, []),
        ({"code": {"min": 7, "max": 7}}, ["shoe"]),
        ({"organic": True}, ["hat"]),
    ],
)
def test_a_filter_lists_the_matching_variants(conditions, expected):
    engine = EngineFixture(MODEL, CATALOG, placements={"filtered": {"filter": conditions}})

    assert get_item_ids(engine.recommend(filter=conditions)) == expected
    assert get_item_ids(engine.recommend(placement="filtered")) == expected


def test_a_request_adds_to_the_filter_and_exclusions_of_its_placement():
    placement = {"filter": {"price": {"min": 10}}, "exclude_items": ["shoe"]}
    engine = EngineFixture(MODEL, CATALOG, placements={"filtered": placement})

    assert get_item_ids(engine.recommend(None, "filtered", filter={"price": {"max": 25}})) == [
        "shirt-s"
    ]
    assert get_item_ids(engine.recommend(None, "filtered", exclude_items=["hat"])) == ["shirt-s"]
    assert len(engine.recommend()["items"]) == 4


@pytest.mark.parametrize("item_id", ["shirt", "shirt-m"])
def test_an_excluded_id_excludes_its_variants(item_id):
    response = EngineFixture(MODEL, CATALOG).recommend(exclude_items=[item_id, "unknown"])

    assert get_item_ids(response) == ["hat", "shoe", "mug"]


def test_recently_viewed_is_not_backfilled_under_a_filter():
    response = EngineFixture(MODEL, CATALOG).recommend(
        placement="recently_viewed", viewed=["mug", "shoe"], filter={"price": {"min": 10}}
    )

    assert get_item_ids(response) == ["shoe"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"filter": {"sizes": "M"}}, "attribute 'sizes'; did you mean 'size'?"),
        ({"filter": {"size": []}}, "'size': an empty list"),
        ({"filter": {"size": None}}, "not None"),
        ({"filter": {"size": [["M"]]}}, "not ['M']"),
        ({"filter": {"price": {"lt": 3}}}, "got ['lt']"),
        ({"filter": {"price": {"max": "3"}}}, "max must be a number, not '3'"),
        ({"filter": {"price": {"max": math.nan}}}, "not nan"),
        ({"filter": {"price": {"min": 4, "max": 3}}}, "min 4 is above max 3"),
        ({"filter": {"size": list(range(1001))}}, "not 1,001"),
        ({"filter": "size=M"}, "not 'size=M'"),
        ({"exclude_items": "hat"}, "not a string"),
        ({"exclude_items": ["hat"] * 1001}, "not 1,001"),
    ],
)
def test_an_invalid_request_names_its_cause(fields, message):
    with pytest.raises(InputError) as error:
        EngineFixture(MODEL, CATALOG).recommend(**fields)

    assert message in str(error.value)


def test_an_attribute_is_known_while_an_item_has_it():
    engine = EngineFixture(MODEL, CATALOG)
    engine.upsert_items(make_item("hat", color="red"))

    assert get_item_ids(engine.recommend(filter={"color": "red"})) == ["hat"]
    with pytest.raises(InputError, match="'organic'"):
        engine.recommend(filter={"organic": True})


@pytest.mark.parametrize("rules", [{"cap": {"brand": 1}}, {"same": ["brand"]}])
def test_rules_that_reject_the_popular_matches_leave_the_list_full(rules, monkeypatch):
    monkeypatch.setattr(filtering, "_MAX_MASKED_MATCHES", 10)
    common = [make_item(f"common {index}", brand="A", size="M") for index in range(300)]
    rare = [make_item(f"rare {index}", brand=f"B{index % 2}", size="M") for index in range(6)]
    model = make_popular_model([row.item_id for row in common])
    engine = EngineFixture(model, common + rare, rules=rules, exclude="none")

    assert len(engine.recommend(on_screen=["rare 0"], filter={"size": "M"}, top=3)["items"]) == 3


def generate_row(generator, item_id):
    attributes = {
        "size": generator.choice("SSSSML"),
        "price": float(generator.randrange(200)),
        "tags": generator.sample(["a", "b", "1", "2", "03"], generator.randint(1, 3)),
        "brand": f"brand {generator.randrange(300)}",
    }
    attributes.pop(generator.choice([*attributes, *[None] * 8]), None)
    group_id = f"group {generator.randrange(600)}" if generator.random() < 0.3 else None
    return make_item(item_id, generator.random() < 0.9, group_id, **attributes)


def generate_filter(generator):
    minimum = generator.randrange(200)
    conditions = [
        ("size", generator.sample("SML", generator.randint(1, 2))),
        ("price", {"min": minimum, "max": minimum + generator.choice([0, 10, 150])}),
        ("tags", generator.choice([["a", 2], "03", {"min": 1, "max": 3}])),
        ("brand", [f"brand {generator.randrange(300)}" for _ in range(3)]),
    ]
    return {
        name: {"not": condition} if generator.random() < 0.25 else condition
        for name, condition in generator.sample(conditions, generator.randint(1, 3))
    }


@pytest.mark.parametrize("seed", range(2))
def test_filtered_lists_equal_a_scan_through_catalog_updates(seed, monkeypatch):
    monkeypatch.setattr(attribute_column, "_MAX_REPLAYED_ENTRIES", 300)
    monkeypatch.setattr(filtering, "_MAX_MASKED_MATCHES", 200)
    generator = random.Random(seed)
    item_ids = [f"item {index}" for index in range(4000)]
    rows = {item_id: generate_row(generator, item_id) for item_id in item_ids[:3000]}
    engine = EngineFixture(catalog=rows.values(), rules={"catalog_only": True})
    engine.swap_model(open_scorer(make_popular_model(item_ids[:300])))
    for _ in range(40):
        changes = {
            item_id: generate_row(generator, item_id) if generator.random() < 0.8 else None
            for item_id in generator.sample(item_ids, generator.choice([1, 100]))
        }
        engine.update_catalog(list(changes.items()))
        rows |= changes
        conditions = generate_filter(generator)
        matchers = list(map(ClauseMatcher, parse_filter(conditions)))
        matching_ids = [
            item_id
            for item_id, row in rows.items()
            if row and row.available and all(matcher.matches_item(row) for matcher in matchers)
        ]
        links = engine.view.products.links

        listed_ids = get_item_ids(engine.recommend(filter=conditions, top=MAX_TOP))

        expected_ranks = sorted(set(links["rank"][engine.catalog.items.find_codes(matching_ids)]))
        listed_ranks = links["rank"][engine.catalog.items.find_codes(listed_ids)]
        assert set(listed_ids) <= set(matching_ids)
        assert sorted(listed_ranks) == expected_ranks[:MAX_TOP]


@functools.cache
def build_shop_engine():
    shop = Shop(6000)
    catalog = shop.build_catalog()
    model = fit_model(History.from_clicks(shop.generate_history(1500), catalog), ModelSettings())
    for index, row in enumerate(catalog):
        row.attributes["lot"] = float(index * 7919 % 1000)
    return EngineFixture(model, catalog), {row.item_id: row for row in catalog}


@pytest.mark.parametrize("placement", ["product", "home", "similar", "cart", "trending"])
@pytest.mark.parametrize("max_lot", [0, 30, 200, 600])
def test_a_filtered_list_is_full_and_a_prefix_of_a_longer_one(placement, max_lot):
    engine, rows = build_shop_engine()
    matches = [row for row in rows.values() if row.available and row.attributes["lot"] <= max_lot]
    product_count = len({row.group_id or row.item_id for row in matches})
    trigger = next(row for row in rows.values() if row.attributes["lot"] > 600 and not row.group_id)
    request = {"placement": placement, "on_screen": [trigger.item_id]}
    request["filter"] = {"lot": {"max": max_lot}}

    longest = engine.recommend(**request, top=MAX_TOP)["items"]

    assert len(longest) == min(MAX_TOP, product_count)
    assert {entry["item_id"] for entry in longest} <= {row.item_id for row in matches}
    for top in 1, 10, 49:
        assert engine.recommend(**request, top=top)["items"] == longest[:top]


def test_a_selective_filter_lists_items_related_to_the_session():
    engine, rows = build_shop_engine()
    conditions = {"lot": {"max": 20}}
    categories = {
        row.attributes["category"]
        for row in rows.values()
        if row.available and row.attributes["lot"] <= 20
    }
    triggers = [row for row in rows.values() if row.attributes["category"] in categories][::100]

    def count_related(uses_trigger):
        count = 0
        for trigger in triggers:
            on_screen = [trigger.item_id] if uses_trigger else []
            (item_id,) = get_item_ids(
                engine.recommend(on_screen=on_screen, filter=conditions, top=1)
            )
            count += rows[item_id].attributes["category"] == trigger.attributes["category"]
        return count

    assert count_related(uses_trigger=False) < 0.2 * len(triggers)
    assert count_related(uses_trigger=True) > 0.6 * len(triggers)


@pytest.mark.parametrize("max_lot", [10, 100, 600])
def test_a_batch_of_filtered_lists_equals_single_requests(max_lot):
    engine, rows = build_shop_engine()
    item_ids = list(rows)[::600]
    request = RecommendRequest(placement="similar", filter={"lot": {"max": max_lot}}, top=30)

    counts, entries = engine.rank_item_pages(item_ids, request)

    names = engine.catalog.items.names
    lists = [names[entries["code"][row, : counts[row]]].tolist() for row in range(len(item_ids))]
    requests = [copy.replace(request, on_screen=[item_id]) for item_id in item_ids]
    assert lists == [get_item_ids(engine.serve_request(each)) for each in requests]


@pytest.mark.parametrize("max_lot", [100, 600])
def test_trending_keeps_its_order_within_a_filter(max_lot):
    engine, rows = build_shop_engine()
    unfiltered = get_item_ids(engine.recommend(placement="trending", top=48))
    single_ids = [item_id for item_id in unfiltered if not rows[item_id].group_id]
    expected = [item_id for item_id in single_ids if rows[item_id].attributes["lot"] <= max_lot]

    response = engine.recommend(placement="trending", top=48, filter={"lot": {"max": max_lot}})

    assert expected
    assert [item_id for item_id in get_item_ids(response) if item_id in single_ids] == expected


def test_the_largest_boost_by_id_ranks_an_unclicked_item_first_on_every_page():
    engine, rows = build_shop_engine()
    promoted_id = engine.model.items.item_ids[engine.model.items.n_rows - 1]
    boosted = EngineFixture(engine.model, rows.values(), rules={"boost_items": {promoted_id: 1000}})
    pages = [[item_id] for item_id in engine.model.items.item_ids[:100]]

    assert {get_item_ids(boosted.recommend(on_screen=page))[0] for page in pages} == {promoted_id}
