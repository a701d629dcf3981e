"""Optional and alternative forms that vendors document for their events."""

import json

import pytest

from tests.support.formats import read_objects
from yoda_stream.domain.placeholders import PLACEHOLDERS
from yoda_stream.inputs.files.load import read_events
from yoda_stream.settings.inputs import InputSettings


def test_personalize_csv_needs_no_event_type(save):
    path = save("USER_ID,ITEM_ID,TIMESTAMP\nu1,A,1741078800\nu1,B,1741078810\n")
    clicks = read_events(path, format="personalize").clicks
    assert clicks.select("user_id", "type").rows() == [("u1", "view")] * 2


def test_personalize_item_id_is_read_from_properties(save):
    event = {"eventType": "View", "sentAt": 1741078800, "properties": json.dumps({"itemId": "A"})}
    path = save([{"sessionId": "s", "eventList": [event]}])
    assert read_events(path, format="personalize").clicks["item_id"].to_list() == ["A"]


def test_snowplow_mobile_session_is_read_from_entity(save):
    events = read_objects("events/snowplow.jsonl")
    expected = read_events(save(events), format="snowplow").clicks
    for event in events:
        session = {"sessionId": event.pop("domain_sessionid"), "userId": event.pop("domain_userid")}
        event["contexts_com_snowplowanalytics_snowplow_client_session_1"] = [session]
    assert read_events(save(events), format="snowplow").clicks.equals(expected)


def test_order_lines_are_read_from_json_in_cell(save):
    path = save('session_id,lines\ns,"[{""sku"": ""A""}, {""sku"": ""B""}]"\n')
    clicks = read_events(path, InputSettings(events={"item_id": "lines[].sku"})).clicks
    assert clicks["item_id"].to_list() == ["A", "B"]


@pytest.mark.parametrize("container", ["csv", "json"])
def test_placeholder_is_no_optional_id(container, save):
    rows = [
        {"session_id": "0", "item_id": "NA", "ts": 1741078800000, "user_id": text, "event_id": text}
        for text in sorted(PLACEHOLDERS) * 2
    ]
    lines = [",".join(map(str, cells)) for cells in (rows[0], *(row.values() for row in rows))]
    clicks = read_events(save(rows if container == "json" else "\n".join(lines))).clicks
    actual = clicks.select("session_id", "item_id", "user_id", "event_id").rows()
    assert actual == [("0", "NA", None, None)] * len(rows)


@pytest.mark.kafka
@pytest.mark.parametrize("id_column", ["USER_ID", "sessionId"])
def test_imported_personalize_user_is_erased(id_column, save, yoda):
    """With `sessionId`, history has no user id, as after an import by the first release."""
    path = save(f"{id_column},ITEM_ID,TIMESTAMP\nu1,A,1741078800\nu2,B,1741078810\n")
    yoda("import", path, "--format", "personalize")
    assert "history records erased: 1\n" in yoda("forget", "--user", "u1")
