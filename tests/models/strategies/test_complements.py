import numpy as np
import pytest
from hypothesis import given
from scipy import sparse

from tests.support.arrays import SEED
from tests.support.engine import EngineFixture, get_item_ids, make_item
from tests.support.printer_shop import CATALOG, PRINTER_COUNT, generate_clicks, train_model
from yoda_stream.domain.feature_matrix import CART, EVENT, NO_ITEM, PURCHASE, build_matrices
from yoda_stream.kernels.sparse_lists import DECODED, encode_weights
from yoda_stream.models.history import History
from yoda_stream.models.registry import fit_model
from yoda_stream.models.strategies.complements import training
from yoda_stream.models.strategies.context import keep_context_cells
from yoda_stream.models.strategies.statistics import select_row_tops
from yoda_stream.settings.model import ModelSettings


@pytest.mark.parametrize("basket_type", ["purchase", "cart"])
def test_printer_gets_its_ink_rather_than_the_printers_it_is_compared_with(basket_type):
    engine = EngineFixture(train_model(basket_type=basket_type), CATALOG)
    for number in range(PRINTER_COUNT):
        response = engine.recommend(placement="cart", basket=[f"printer-{number}"], top=2)
        assert get_item_ids(response) == [f"ink-{number}", "paper"]
        assert response["items"][0]["source"] == "bought_together"


def test_every_basket_item_contributes_and_is_named_as_a_reason():
    engine = EngineFixture(train_model(), CATALOG)
    basket = ["printer-1", "printer-2", "paper"]
    items = engine.recommend(placement="cart", basket=basket, top=2, explain=True)["items"]
    reasons = {item["item_id"]: item["reason"]["clicks"][0]["item_id"] for item in items}
    assert reasons == {"ink-1": "printer-1", "ink-2": "printer-2"}


def test_item_without_orders_gets_the_complements_of_its_category():
    engine = EngineFixture(train_model(), CATALOG)
    response = engine.recommend(placement="bought_together", on_screen=["printer-unclicked"])
    assert set(get_item_ids(response)[:7]) == {"paper", *(f"ink-{n}" for n in range(6))}
    assert {item["source"] for item in response["items"]} == {"popular"}


def test_item_in_no_list_is_ranked_by_its_category():
    catalog = [*CATALOG, make_item("ink-unclicked", category="Ink")]
    history = History.from_clicks(generate_clicks(), catalog)
    engine = EngineFixture(fit_model(history, ModelSettings(algorithm="popular")), catalog)
    items = ["mug-0", "printer-1", "ink-unclicked", "ink-0"]
    response = engine.recommend(placement="cart", basket=["printer-0"], items=items)
    assert get_item_ids(response)[:2] == ["ink-0", "ink-unclicked"]


def test_revenue_objective_weighs_by_price():
    engine = EngineFixture(train_model(), CATALOG, placements={"cart": {"objective": "revenue"}})
    assert get_item_ids(engine.recommend(placement="cart", basket=["printer-0"]))[0] == "paper"


def test_tables_do_not_depend_on_the_chunk_size(monkeypatch):
    expected = train_model().arrays
    monkeypatch.setattr(training, "_PAIRS_PER_CHUNK", 100)
    history = History.from_clicks(generate_clicks(), CATALOG)
    for name, array in fit_model(history, ModelSettings(algorithm="popular")).arrays.items():
        np.testing.assert_array_equal(array, expected[name], err_msg=name)


@given(SEED)
def test_scores_equal_the_reference_sum_of_lists(seed):
    model = train_model()
    arrays = model.arrays
    row_count = model.items.n_rows

    def read_dense(name):
        weights, items, ptr = (arrays[f"{name}.{part}"] for part in ("weights", "items", "ptr"))
        return sparse.csr_array((DECODED[weights], items, ptr), (len(ptr) - 1, row_count)).toarray()

    rows = np.random.default_rng(seed).permutation(row_count)[:3]
    prior = read_dense("complements.by_category")[arrays["categories.rows"]]
    prior *= arrays["complements.prior_weights"][:, None]
    expected = (read_dense("complements.by_item") ** 1.75 + prior**1.75)[rows].sum(axis=0)
    expected /= expected.sum() or 1
    expected[rows] = 0
    basket = [model.items.item_ids[row] for row in rows]
    items = EngineFixture(model, CATALOG).recommend(placement="cart", basket=basket)["items"]
    scores = [item["score"] for item in items]
    np.testing.assert_allclose(scores, np.sort(expected)[::-1][:10], atol=2e-4)


@given(SEED)
def test_row_tops_equal_a_stable_sort(seed):
    dense = np.random.default_rng(seed).integers(0, 5, (6, 9)) / 4
    matrix = sparse.csr_array(dense)
    lists = select_row_tops(matrix.indptr, matrix.indices, matrix.data, 4)
    for row, weights in enumerate(dense):
        expected = np.argsort(-weights, kind="stable")[: min(4, np.count_nonzero(weights))]
        span = slice(lists.ptr[row], lists.ptr[row + 1])
        np.testing.assert_array_equal(lists.items[span], expected)
        np.testing.assert_array_equal(lists.weights[span], encode_weights(weights[expected]))


@given(SEED)
def test_context_is_the_cart_or_the_purchases_or_the_trigger(seed):
    random = np.random.default_rng(seed)
    event_ptr = np.append(0, np.cumsum(random.integers(0, 6, 8)))
    events = np.zeros(event_ptr[-1], EVENT)
    events["ts"] = np.arange(len(events))
    events["item"] = random.integers(0, 6, len(events))
    events["kind"] = random.choice(3, len(events), p=[0.6, 0.2, 0.2])
    offsets, cells = build_matrices(event_ptr, events, 2)

    cell_count = keep_context_cells(offsets, cells, True)

    assert (cells["previous"][:cell_count] == NO_ITEM).all()
    for query, session in enumerate(np.split(events, event_ptr[1:-1])):
        carted, bought = (set(session["item"][session["kind"] == k]) for k in (CART, PURCHASE))
        expected = sorted(carted or bought or session["item"][-1:])
        assert cells["item"][offsets[query] : offsets[query + 1]].tolist() == expected
