from typing import get_args

import pytest

from tests.support.engine import EngineFixture, get_item_ids, make_item
from tests.support.printer_shop import CATALOG, train_model
from yoda_stream.models.registry import create_blank_model
from yoda_stream.settings.model import Algorithm


@pytest.mark.parametrize("algorithm", get_args(Algorithm))
@pytest.mark.parametrize("item_id", ["printer-0", "printer-unclicked"])
def test_substitutes_of_a_printer_are_printers_rather_than_its_ink(algorithm, item_id):
    engine = EngineFixture(train_model(algorithm), CATALOG)
    listed_ids = get_item_ids(engine.recommend(placement="similar", on_screen=[item_id], top=5))
    assert [name.partition("-")[0] for name in listed_ids] == ["printer"] * 5
    assert item_id not in listed_ids


@pytest.mark.parametrize("algorithm", ["yoda", "popular"])
def test_item_added_after_training_is_related_by_its_category(algorithm):
    engine = EngineFixture(train_model(algorithm), CATALOG)
    engine.upsert_items(make_item("printer-new", category="Printers", price=100.0))
    substitutes = engine.recommend(placement="similar", on_screen=["printer-new"], top=7)
    complements = engine.recommend(placement="cart", basket=["printer-new"], top=7)
    assert {name.partition("-")[0] for name in get_item_ids(substitutes)} == {"printer"}
    assert {name.partition("-")[0] for name in get_item_ids(complements)} == {"ink", "paper"}


def test_titles_match_before_any_training_despite_a_shared_flag():
    titles = [f"{color} hot water bottle" for color in ("red", "green", "blue", "pink")]
    catalog = [make_item(title, title=title, is_product=True) for title in titles]
    catalog += [make_item(f"untitled-{number}", is_product=True) for number in range(20)]
    engine = EngineFixture(create_blank_model(), catalog)
    response = engine.recommend(placement="similar", on_screen=titles[:1], top=3)
    assert set(get_item_ids(response)) == set(titles[1:])
