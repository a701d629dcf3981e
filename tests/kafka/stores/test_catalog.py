"""`yoda-stream catalog push`, on real Kafka."""

import json

import msgspec
import pytest
from confluent_kafka.admin import AdminClient

from tests.support.formats import FORMATS, read_objects, select_common_fields
from tests.support.kafka import read_latest_values, read_topic
from yoda_stream.domain.types import Item
from yoda_stream.inputs.records.catalog import CatalogReader

pytestmark = pytest.mark.kafka
HEADER = "item_id,price\n"


@pytest.fixture
def push(invoke, save, broker, namespace):
    def run(feed, *options):
        path = save(HEADER + feed.replace(" ", "\n")) if isinstance(feed, str) else feed
        where = "--broker", broker.address, "--namespace", namespace
        return invoke("catalog", "push", path, *where, *options)

    return run


@pytest.fixture
def live(broker, namespace):
    def read():
        values = read_latest_values(broker.address, f"{namespace}.catalog")
        return {key.decode(): json.loads(value) for key, value in values.items()}

    return read


def test_a_feed_is_published_once(push, live, broker, namespace):
    feed = FORMATS / "catalog/shopify-products.csv", "--format", "shopify"
    assert push(*feed).stdout == "9 published, 0 unchanged, 0 retired\n"
    assert push(*feed).stdout == "0 published, 9 unchanged, 0 retired\n"
    assert list(map(select_common_fields, live().values())) == read_objects(
        "expected-catalog.jsonl"
    )
    assert len(read_topic(broker.address, f"{namespace}.catalog")) == 9


def test_unlisted_items_are_retired_up_to_a_fifth_of_the_available_items(push, live):
    push("a,1 b,1 c,1 d,1 e,1")
    assert push("a,2 b,1 c,1 d,1").stdout == "1 published, 3 unchanged, 1 retired\n"
    assert "1 of the 4 available items off sale" in str(push("a,3 b,1 c,1").exception)
    assert "nothing was accepted" in str(push("", "--force").exception)
    assert {key: item["price"] for key, item in live().items()} == {"a": 2, "b": 1, "c": 1, "d": 1}
    assert push("e,1", "--no-retire").stdout == "1 published, 0 unchanged, 0 retired\n"
    assert push("a,3", "--force").stdout == "1 published, 0 unchanged, 4 retired\n"
    assert list(live()) == ["a"]


def test_an_item_whose_row_is_unreadable_is_not_retired(push, live):
    push("a,1 b,1 c,1 d,1 e,1")
    assert push("a,1 b,free c,1 d,1").stdout == "0 published, 3 unchanged, 1 retired\n"
    assert push('a,1 b,1 "c,1').stdout == "0 published, 2 unchanged, 0 retired\n"
    assert list(live()) == ["a", "b", "c", "d"]


def make_rows(item_ids, **fields):
    return [{"item_id": item_id, **fields} for item_id in item_ids]


def test_every_route_off_sale_counts_towards_the_limit(push, live, save):
    config = "--config", save('[rules]\nblock = { brand = ["Acme"] }\n', "yoda.toml")
    sold_out = make_rows("klmnopqrst", available=False)
    push(save(make_rows("abcdefghij") + sold_out), *config)
    published = live()
    rest = make_rows("defghij") + sold_out
    deletions = [{"key": item_id, "value": None} for item_id in "abc"]
    mixed = make_rows("a", available=False) + make_rows("b", brand="Acme")
    for rows, *options in [
        (rest,),
        (rest + make_rows("xyz"),),
        (rest + make_rows("abc", available=False),),
        (rest + make_rows("abc", brand="ACME"),),
        (rest + deletions,),
        (rest + mixed,),
        (make_rows("abc", available=False), "--no-retire"),
    ]:
        error = push(save(rows), *config, *options).exception
        assert "3 of the 10 available items off sale" in str(error)
    assert live() == published
    assert push(save(make_rows("abcdefgh")), *config).stdout.endswith("12 retired\n")


def test_a_first_feed_with_no_available_item_is_refused(push, live, save):
    feed = save(make_rows("abc", available=False))
    assert "no available item" in str(push(feed).exception)
    assert push(feed, "--force").exit_code == 0
    assert len(live()) == 3


@pytest.mark.parametrize(
    ("rules", "field"),
    [
        ('[rules]\nblock = { audience = ["adult"] }', "audience"),
        ('[rules]\nblock = { audience = ["other"] }', "audience"),
        ('[placements.home.rules]\nblock = { audience = ["adult"] }', "audience"),
        ('[rules]\nblock_items = ["adult"]', "group_id"),
        ("[rules]\nblock = { age = { min = 18 } }", "age"),
        ('[[rules.conditional]]\nwhen.item_id = "b"\nblock.audience = ["adult"]', "audience"),
        ('[[rules.conditional]]\nwhen.audience = "all"\nblock_items = ["a"]', "audience"),
        ('[placements.home]\nfilter.audience = "all"', "audience"),
    ],
)
def test_renaming_a_column_that_a_block_rule_reads_is_refused(push, live, save, rules, field):
    config = "--config", save(rules, "yoda.toml")
    push(save(f"item_id,{field}\na,adult\nb,all\n"), *config)
    renamed = save("item_id,renamed\na,adult\nb,all\n")
    assert f"drops '{field}'" in str(push(renamed, *config).exception)
    assert live()["a"][field] == "adult"
    assert push(renamed, *config, "--no-retire").exit_code == 0
    assert push(renamed, *config, "--force").exit_code == 0
    assert field not in live()["a"]


def test_a_blocked_item_may_change_its_value_but_not_lose_it(push, save):
    config = "--config", save('[rules]\nblock = { audience = ["adult"] }', "yoda.toml")
    push(save("item_id,audience\na,adult\nb,all\nc,all\n"), *config)
    emptied = save("item_id,audience\na,\nb,all\nc,all\n")
    assert "drops 'audience'" in str(push(emptied, *config).exception)
    assert push(save("item_id,audience\na,all\nb,\nc,all\n"), *config).exit_code == 0


def test_dry_run_reports_without_writing(push, live, broker, namespace):
    assert push("a,1", "--dry-run").stdout.startswith("dry run: 1 published, 0 unchanged")
    topics = AdminClient({"bootstrap.servers": broker.address}).list_topics(timeout=60).topics
    assert f"{namespace}.catalog" not in topics

    push("a,1 b,1 c,1 d,1 e,1")
    published = live()
    assert push("a,2 b,1 c,1 d,1", "--dry-run").stdout == (
        "dry run: 1 published, 3 unchanged, 1 retired; 1 of 5 available items go off sale\n"
    )
    assert "4 of the 5 available items" in str(push("a,1", "--dry-run").exception)
    assert push("a,1", "--dry-run", "--force").exit_code == 0
    assert live() == published


@pytest.mark.parametrize(
    ("column", "cell"),
    [("price", "1.2e+17"), ("price", "9" * 18), ("text", "\\" * 131_070), ("Price (€)", "ask")],
    ids=["exponent", "digits", "oversized", "price-alias"],
)
def test_a_worker_reads_every_published_row(push, live, save, column, cell):
    push(save(make_rows("abcde", title="old")))
    rows = [f"a,false,new,,{cell}", f"b,true,new,,{cell}", *(f"{i},true,old,," for i in "cde")]
    unused = "note" if column == "price" else "price"
    result = push(save("\n".join([f"item_id,available,title,{unused},{column}", *rows])))
    assert result.stdout == "1 published, 3 unchanged, 0 retired\n"
    items = dict(
        CatalogReader().read_message(None, msgspec.json.encode(row)) for row in live().values()
    )
    assert items["a"] == Item("a", False, attributes={"title": "new"})
    assert items["b"] == Item("b", True, attributes={"title": "old"})


def test_a_merge_that_exceeds_the_record_limit_is_refused(push, live, save):
    push(save(make_rows("a", first="x" * 200_000)))
    error = push(save(make_rows("a", second="x" * 200_000)), "--no-retire").exception
    assert "item 'a'" in str(error)
    assert "262,144 bytes" in str(error)
    assert "second" not in live()["a"]


def test_an_id_that_looks_like_a_json_key_is_retired(push, broker, namespace, save):
    push(save(make_rows(['{"a', *"bcde"])))
    assert push(save(make_rows("bcde"))).stdout.endswith("1 retired\n")
    assert push(save(make_rows("bcde"))).stdout.endswith("0 retired\n")
    last = read_topic(broker.address, f"{namespace}.catalog")[-1]
    assert CatalogReader().read_message(last.key(), last.value()) == ('{"a', Item('{"a', False))


def test_feed_larger_than_one_batch_is_published(push, live):
    feed = " ".join(f"{number:0200},1" for number in range(5000))
    assert push(feed).stdout == "5,000 published, 0 unchanged, 0 retired\n"
    assert len(live()) == 5000


def test_a_partial_feed_keeps_the_fields_that_it_does_not_have(push, live, save):
    push(save("item_id,available,group_id,brand,price\na,true,g,Kinto,1\nb,false,g,Kinto,1\n"))
    push(save("item_id,available\na,0\n"), "--no-retire", "--force")
    push("b,2", "--no-retire")

    same = {"available": False, "group_id": "g", "brand": "Kinto"}
    assert live() == {key: {"item_id": key, "price": n, **same} for key, n in (("a", 1), ("b", 2))}
    assert push("b,2", "--no-retire").stdout == "0 published, 1 unchanged, 0 retired\n"
