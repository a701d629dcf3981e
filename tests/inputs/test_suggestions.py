"""The settings that `check` suggests read invented rows in the layouts of public data sets."""

import json

import pytest

START_MS = 1_741_046_400_000
EXPECTED = [("1", "50", START_MS + 1000), ("1", "51", START_MS + 121_314)]
LAYOUTS = {
    "retailrocket": (
        "timestamp,visitorid,event,itemid,transactionid\n"
        "1741046401000,1,view,50,\n1741046521314,1,addtocart,51,\n",
        ["view", "cart"],
    ),
    "rees46": (
        "event_time,event_type,product_id,category_id,price,user_id,user_session\n"
        "2025-03-04 00:00:01 UTC,view,50,9,1.5,77,1\n"
        "2025-03-04 00:02:01.314 UTC,purchase,51,9,2.5,77,1\n",
        ["view", "purchase"],
    ),
    "otto": (
        '{"session":1,"events":[{"aid":50,"ts":1741046401000,"type":"clicks"},'
        '{"aid":51,"ts":1741046521314,"type":"orders"}]}\n',
        ["view", "purchase"],
    ),
    "yoochoose-clicks": (
        "1,2025-03-04T00:00:01.000Z,50,0\n1,2025-03-04T00:02:01.314Z,51,S\n",
        ["view", "view"],
    ),
    "yoochoose-buys": (
        "1,2025-03-04T00:00:01.000Z,50,1046,1\n1,2025-03-04T00:02:01.314Z,51,523,2\n",
        ["purchase", "purchase"],
    ),
    "diginetica": (
        "sessionId;userId;itemId;timeframe;eventdate\n"
        "1;NA;51;121314;2025-03-04\n1;NA;50;1000;2025-03-04\n",
        ["view", "view"],
    ),
}


def extract_suggestion(result):
    return result.stdout.partition("these settings read more of it:\n")[2]


@pytest.mark.parametrize("name", LAYOUTS)
def test_suggested_settings_read_layout(name, save, invoke):
    text, types = LAYOUTS[name]
    path = save(text)
    config = save(extract_suggestion(invoke("check", "events", path)), "yoda.toml")
    result = invoke("check", "events", path, "--config", config, "--print")
    clicks = list(map(json.loads, result.stdout.splitlines()))
    assert [(click["session_id"], click["item_id"], click["ts"]) for click in clicks] == EXPECTED
    assert [click["type"] for click in clicks] == types
    assert "these settings" not in result.stderr


def test_missing_header_is_named(save, invoke):
    result = invoke("check", "events", save(LAYOUTS["yoochoose-clicks"][0]))
    assert "rejected 2: the file has no header; name its columns in inputs.columns" in result.stdout


def test_date_and_number_require_time_format(save, invoke):
    config = save('[inputs.events]\nts = "eventdate + timeframe"', "yoda.toml")
    result = invoke("check", "events", save(LAYOUTS["diginetica"][0]), "--config", config)
    assert "rejected 2: ts is a date and a number; set inputs.time_format" in result.stdout


def test_catalog_id_column_is_suggested(save, invoke):
    result = invoke("check", "catalog", save("product_id,title\n1,Mug\n"))
    assert extract_suggestion(result) == '[inputs.catalog]\nitem_id = "product_id"\n'


def test_change_events_with_another_key_get_the_debezium_format(save, invoke):
    event = {"before": None, "after": {"id": 101, "name": "Mug"}, "source": {}, "op": "c"}
    assert extract_suggestion(invoke("check", "catalog", save([event]))) == (
        '[inputs]\ncatalog_format = "debezium"\n[inputs.catalog]\nitem_id = "id"\n'
    )
