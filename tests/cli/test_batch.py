import csv

import polars as pl
import pytest

import yoda_stream
from yoda_stream.common.clock import DAY_MS
from yoda_stream.common.table_files import write_table
from yoda_stream.demo.shop import Shop
from yoda_stream.errors import YodaError

SHOP = Shop(100)
_PERSON = pl.col("session_id").rank("dense") % 300
CLICKS = SHOP.generate_history(900, span_ms=5 * DAY_MS).with_columns(
    visitor_id="device-" + _PERSON.cast(pl.String),
    user_id=pl.when(_PERSON < 200).then("00" + _PERSON.cast(pl.String)),
)
ITEMS = pl.DataFrame(
    [{"item_id": item.item_id, **item.attributes} for item in SHOP.build_catalog()]
)
OFFLINE = "--model model --history events.parquet --catalog items.parquet"


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("batch")
    CLICKS.write_parquet(directory / "events.parquet")
    ITEMS.write_parquet(directory / "items.parquet")
    yoda_stream.train(CLICKS, ITEMS).save(directory / "model")
    return directory


@pytest.fixture
def run_batch(command, data_directory, monkeypatch):
    monkeypatch.chdir(data_directory)

    def run_batch(arguments, **flags):
        command("batch", "--out", "lists.parquet", *arguments.split(), **flags)
        return pl.read_parquet("lists.parquet")

    return run_batch


def group_lists(table, key):
    return dict(table.group_by(key).agg("item_id").iter_rows())


def list_item_ids(response):
    return [item["item_id"] for item in response["items"]]


def test_each_persons_list_equals_their_request(run_batch):
    table = run_batch(f"{OFFLINE} --top 5", include='["price", "title"]')
    recommender = yoda_stream.load("model", ITEMS, history=CLICKS)
    lists = group_lists(table, "user_id")

    assert table.columns == ["user_id", "rank", "item_id", "score", "price", "title"]
    assert table["rank"].to_list() == [1, 2, 3, 4, 5] * 300
    assert len(table.join(ITEMS, ["item_id", "price", "title"])) == len(table)
    for name, item_ids in lists.items():
        person = {"visitor_id" if name.startswith("device") else "user_id": name}
        assert item_ids == list_item_ids(recommender.recommend(placement="home", top=5, **person))


def test_exclude_seen_lists_only_new_items_for_the_named_users(run_batch, data_directory):
    (data_directory / "users.txt").write_text("\ufeff007\r\n0012\r\nstranger\r\n")
    table = run_batch(f"{OFFLINE} --exclude seen --users-file users.txt")

    assert dict(table["user_id"].value_counts().rows()) == {"007": 10, "0012": 10, "stranger": 10}
    assert table.join(CLICKS, ["user_id", "item_id"]).is_empty()
    assert not run_batch(OFFLINE).join(CLICKS, ["user_id", "item_id"]).is_empty()


@pytest.mark.parametrize("placement", ["similar", "bought_together", "trending"])
def test_an_item_strategy_lists_each_items_page(run_batch, placement):
    table = run_batch(f"--model model --catalog items.parquet --placement {placement}")
    recommender = yoda_stream.load("model", ITEMS)

    assert group_lists(table, "trigger") == {
        item_id: list_item_ids(recommender.recommend(placement=placement, on_screen=[item_id]))
        for item_id in ITEMS["item_id"]
    }


@pytest.mark.kafka
def test_lists_from_kafka_omit_erased_users(run_batch, yoda, broker):
    yoda("import", "events.parquet", "--catalog", "items.parquet")
    with pytest.raises(YodaError, match="no model is live"):
        run_batch("", broker=broker.address)
    yoda("models", "publish", "model")
    yoda("forget", "--user", "007")
    arguments = "--placement recently_viewed"
    live = run_batch(arguments, broker=broker.address)

    assert live.equals(run_batch(f"{OFFLINE} {arguments}").remove(user_id="007"))
    assert live["user_id"].n_unique() == 299


def test_csv_text_is_never_a_formula(tmp_path):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1", "\r=1"]
    plain = ["007", "-5", 'a;=1,"b"\nc', "é"]
    chunks = [pl.DataFrame({"text": texts, "score": -0.5}) for texts in (formulas, plain)]
    write_table(chunks, tmp_path / "table.csv")
    write_table(chunks, tmp_path / "table.parquet")

    with (tmp_path / "table.csv").open(newline="") as file:
        expected = [[text, "-0.5"] for text in [*(f"'{text}" for text in formulas), *plain]]
        assert list(csv.reader(file)) == [["text", "score"], *expected]
    assert pl.read_parquet(tmp_path / "table.parquet")["text"].to_list() == formulas + plain


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model model", "needs --history"),
        ("--history events.parquet", "need --model"),
        ("--placement nowhere", "unknown placement 'nowhere'"),
        ("--exclude all", "exclude"),
        ("--placement similar --users-file users.txt", "a list for each item"),
        (f"{OFFLINE} --out lists.xlsx", "must end in .csv or .parquet"),
        (f"{OFFLINE} --out missing/lists.csv", "a directory that exists"),
        (f"{OFFLINE} --out events.parquet", "would overwrite an input"),
    ],
)
def test_invalid_option_raises_a_clear_error(run_batch, arguments, message):
    with pytest.raises(YodaError, match=message):
        run_batch(arguments)
