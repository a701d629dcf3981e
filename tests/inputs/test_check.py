"""`yoda-stream check`."""

import json
import subprocess
import sys

import pytest

from tests.support.formats import (
    FORMATS,
    read_debezium_records,
    read_lines,
    read_objects,
    select_common_fields,
)
from tests.support.kafka import produce
from yoda_stream.errors import BrokerError, InputError

START_MS = 1_741_078_800_000
CATALOG = FORMATS / "catalog/canonical.csv"


def build_events_csv(*rows):
    return "session_id,item_id,type,ts\n" + "".join(f"{row},{START_MS}\n" for row in rows)


def test_print_writes_only_canonical_lines(invoke, save):
    result = invoke("check", "events", FORMATS / "events/canonical.csv", "--print")
    defaults = dict.fromkeys(["view_ms", "visitor_id", "price", "quantity", "list_id"])
    defaults |= {"consent": True, "user_trusted": True}
    expected = [defaults | event for event in read_objects("expected-events.jsonl")]
    assert list(map(json.loads, result.stdout.splitlines())) == expected
    assert "16 read, 13 accepted, 3 skipped, 0 rejected" in result.stderr
    assert invoke("check", "events", save(result.stdout), "--print").stdout == result.stdout


def test_check_events_counts_impressions(invoke, save):
    rows = ["s,,impression,x", "s,,impression,y", "s,,impression,", "s,a,view,x", "s,b,view,"]
    lines = "".join(f"{row},{START_MS + index}\n" for index, row in enumerate(rows))
    path = save("session_id,item_id,type,list_id,ts\n" + lines)
    result = invoke("check", "events", path)
    assert result.exit_code == 0
    assert "5 read, 4 accepted, 1 skipped, 0 rejected" in result.stdout
    assert "accepted 2: impression" in result.stdout
    assert "skipped 1: impression without a list_id" in result.stdout


def test_print_writes_canonical_items(invoke):
    feed = FORMATS / "catalog/google-merchant.xml"
    result = invoke("check", "catalog", feed, "--format", "google-merchant", "--print")
    items = [select_common_fields(json.loads(line)) for line in result.stdout.splitlines()]
    assert items == read_objects("expected-catalog.jsonl")
    assert "items: 9; available: 8; variant groups: 1" in result.stderr


def test_header_with_trailing_dot_can_be_mapped(invoke, save, tmp_path):
    config = tmp_path / "dotted.toml"
    config.write_text(
        '[inputs.catalog]\nitem_id = "Item No."\n[inputs.events]\nitem_id = "Item No."\n'
    )
    items = invoke(
        "check", "catalog", save("Item No.;Bestand\n007;0\n"), "--print", "--config", config
    )
    assert json.loads(items.stdout)["item_id"] == "007"
    assert "no row says whether its item is in stock" in items.stderr
    clicks = invoke(
        "check",
        "events",
        save("session_id;item no.\ns;007\n"),
        "--print",
        "--config",
        config,
    )
    assert json.loads(clicks.stdout)["item_id"] == "007"


def test_wrong_format_fails_with_diagnosis():
    command = [sys.executable, "-m", "yoda_stream", "check", "events"]
    result = subprocess.run([*command, FORMATS / "events/segment.jsonl"], capture_output=True)
    assert result.returncode == 1
    assert b"18 read, 0 accepted, 0 skipped, 18 rejected" in result.stdout
    (error,) = result.stderr.decode().splitlines()
    assert "session_id and item_id are missing" in error
    assert 'the input looks like the format "segment"' in error


def test_input_without_known_event_type_fails(invoke, save):
    result = invoke("check", "events", save(build_events_csv("s,a,click", "s,b,click")))
    assert "warning: no known event type in 2 events, such as type 'click'" in result.stdout
    assert isinstance(result.exception, InputError)


@pytest.mark.parametrize(
    ("rows", "warning"),
    [
        (["s1,007,", "s2,007,"], "2 sessions for 2 events: one-click sessions, such as 's1'"),
        (
            ["s,7,", "s,7,", "s,1042,"],
            "2 of 3 events name 1 item ids that match no catalogue row, such as '7'",
        ),
        (["s,007,cart"] * 2 + ["s,007,click"] * 3, "no event is a view, and 3 were skipped"),
        (["1.2E+17,007,"] * 2, "session_id '1.2E+17' is kept unchanged"),
        (["s,007,"] * 2 + ["s,007,AddToCart"], "1 skipped events look like product events"),
        (["undefined,007,"] * 2, "session_id 'undefined' counts as one id"),
    ],
)
def test_each_suspicious_input_gets_one_warning(rows, warning, invoke, save):
    result = invoke("check", "events", save(build_events_csv(*rows)), "--catalog", CATALOG)
    assert result.exit_code == 0
    (warning_line,) = [line for line in result.stdout.splitlines() if line.startswith("warning")]
    assert warning in warning_line


def test_suspicious_catalog_gets_warnings(invoke, save):
    result = invoke("check", "catalog", save("item_id,brand,available\na,Acme,0\nb,ACME,0\n"))
    assert "none of 2 items is available" in result.stdout
    assert "brand 'Acme' and 'ACME' are treated as different values" in result.stdout


def test_unmapped_stock_column_gets_warning(invoke, save):
    result = invoke("check", "catalog", save("item_id,Stock\na,0\nb,4\nb,5\n"))
    assert "every item is available; if 'stock' holds availability" in result.stdout


def test_duplicate_item_id_gets_warning(invoke, save):
    result = invoke("check", "catalog", save("item_id,Stock\na,0\nb,4\nb,5\n"))
    assert "1 rows repeat an item's id" in result.stdout


@pytest.mark.parametrize("name", ["id", "sku"])
def test_generic_table_is_not_detected_as_vendor_feed(name, invoke, save):
    result = invoke("check", "catalog", save(f"{name},title,available\na,Mug,no\n"))
    assert str(result.exception).endswith("under [inputs.catalog]")


def test_rules_that_match_no_item_get_a_warning(invoke, save):
    settings = """
        include = ["Title", "image", "group_id"]
        rules = { block_items = ["007", 7], block.brand = ["GRINDOLUX", "Grindo"] }
        placements.cart.rules.cap = { category = 2, brnd = 1 }
    """
    result = invoke("check", "catalog", CATALOG, "--config", save(settings))
    labels = ["the id '7'", "brand 'Grindo'", "the attribute 'brnd'", "the attribute 'image'"]
    assert [line for line in result.stdout.splitlines() if line.startswith("warning")] == [
        f"warning: the settings name {label}, which no item has" for label in labels
    ]


def test_report_of_many_invalid_values_is_safe_to_print(invoke, save):
    rows = [f"s,a,type{number}" for number in range(500)] + ["s,a,"] * 2
    result = invoke("check", "events", save(build_events_csv(*rows) + "s,a,,\x1b[2J\n" * 500))
    assert "1,002 read, 2 accepted, 500 skipped, 500 rejected" in result.stdout
    assert len(result.stdout.splitlines()) < 40
    assert "\x1b" not in result.stdout


@pytest.mark.kafka
def test_check_samples_latest_events_of_topic(invoke, broker, namespace, shop_topic):
    values = [
        b"too old to be read",
        *read_lines("events/segment.jsonl"),
        b"\x00\x00\x00\x00\x01\x02",
    ]
    produce(broker.address, topic := shop_topic(), ((None, value) for value in values), 1)
    command = "check", "events", "--topic", topic, "--broker", broker.address, "--last", 19
    result = invoke(*command, "--format", "segment")
    assert "20 read, 13 accepted, 6 skipped, 1 rejected" in result.stdout
    assert "with inputs.schema_registry.url (partition 1 offset 19)" in result.stdout
    assert 'looks like the format "segment"' in str(invoke(*command).exception)


@pytest.mark.kafka
def test_check_reports_state_of_catalog_topic(invoke, broker, shop_topic):
    topic = shop_topic()
    command = "check", "catalog", "--broker", broker.address, "--topic"
    assert "the input is empty" in str(invoke(*command, topic).exception)
    produce(broker.address, topic, read_debezium_records())
    assert "items: 9; available: 8" in invoke(*command, topic, "--format", "debezium").stdout
    assert 'looks like the format "debezium"' in str(invoke(*command, topic).exception)
    assert isinstance(invoke(*command, f"{topic}-absent").exception, BrokerError)
