"""The fast path parser, against `EventReader`."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from yoda_stream.domain.feature_matrix import UNKNOWN_VIEW_MS
from yoda_stream.domain.types import EVENT_TYPES, Click
from yoda_stream.engine.click_parser import ClickParser
from yoda_stream.inputs.records.events import EventReader
from yoda_stream.inputs.records.times import EARLIEST_MS, MAX_AHEAD_MS
from yoda_stream.limits import MAX_MESSAGE_BYTES

NOW_MS = 1_741_078_800_000


def describe_row(batch, index):
    row = batch.rows[index]
    lines = batch.names[row["names_offset"] :].tobytes().split(b"\n")[:3]
    numbers = row[["ts", "dedup_key", "view_ms", "kind", "consent"]].item()
    return *map(json.loads, lines), *numbers


def describe_optional_fields(batch, index):
    """Return the row's detail and visitor id, where it has them, and its trust."""
    row = batch.rows[index]
    text = batch.names[row["detail_offset"] :][: row["detail_bytes"] + row["visitor_bytes"]]
    return *map(json.loads, text.tobytes().split(b"\n")[:-1]), row["user_trusted"]


def compare_with_event_reader(values):
    """Return which of `values` the fast path takes."""
    sizes = np.array(list(map(len, values)))
    text, times = b"".join(values), np.full_like(sizes, NOW_MS)
    spans = np.array([sizes.cumsum() - sizes, sizes])
    batch, keys, rejected_count = ClickParser().parse_records(
        np.frombuffer(text, np.uint8), spans, times
    )
    assert rejected_count == np.count_nonzero(keys[1] == 0)
    for index in keys[1].nonzero()[0]:
        (click,), _, _ = EventReader().read_batch([values[index]], [NOW_MS])
        expected = ClickParser().parse_clicks([click])
        assert describe_row(batch, index) == describe_row(expected, 0)
        assert describe_optional_fields(batch, index) == describe_optional_fields(expected, 0)
        assert text[keys[0, index] :][: keys[1, index]].decode() == click.session_id
    return (keys[1] > 0).tolist()


def build_click_strategy(ids, times, durations):
    fields = [ids, ids, times, st.sampled_from(EVENT_TYPES), st.none() | ids, st.none() | ids]
    optional_ids = st.none() | ids
    amounts = st.none() | st.integers(0, 10**9) | st.integers(0, 10**9).map(lambda n: n / 100)
    fields += [st.none() | durations, st.booleans(), optional_ids, amounts, amounts, optional_ids]
    return st.builds(Click, *fields, st.booleans())


FAST_PATH_IDS = st.text("aZ0-_ ,:{}~", min_size=1, max_size=9)
FAST_PATH_CLICKS = build_click_strategy(
    FAST_PATH_IDS, st.integers(EARLIEST_MS, NOW_MS), st.integers(0, 2**31 - 1)
)
INSERTED_BYTES = st.sampled_from(
    [b"", *(bytes([byte]) for byte in b'"\\,:{} \n\t0-.e\xff\0'), b"null"]
)


@given(
    st.lists(
        build_click_strategy(st.text(), st.integers(-(2**63), 2**63 - 1), st.integers(0, 2**40))
    )
)
def test_click_batch_preserves_every_field(clicks):
    batch, dedup_keys = ClickParser().parse_clicks(clicks), {None: 0}
    for index, click in enumerate(clicks):
        dedup_key = dedup_keys.setdefault(click.event_id, batch.rows[index]["dedup_key"])
        view_ms = UNKNOWN_VIEW_MS if click.view_ms is None else click.view_ms
        numbers = click.ts, dedup_key, view_ms, EVENT_TYPES.index(click.type), click.consent
        assert describe_row(batch, index) == (
            click.session_id,
            click.user_id,
            click.item_id,
            *numbers,
        )
        amounts = [None, None] if click.type == "view" else [click.price, click.quantity]
        detail = [*amounts, click.list_id]
        lines = [] if detail == [None] * 3 else [detail]
        lines += [] if click.visitor_id in (None, click.session_id) else [click.visitor_id]
        assert describe_optional_fields(batch, index) == (*lines, click.user_trusted)
    assert len(set(dedup_keys.values())) == len(dedup_keys)


@settings(max_examples=30)
@given(
    FAST_PATH_CLICKS,
    st.permutations(Click.__struct_fields__),
    st.sampled_from([None, 1]),
    INSERTED_BYTES,
)
def test_fast_path_agrees_with_event_reader(click, order, indent, inserted):
    value = json.dumps({name: getattr(click, name) for name in order}, indent=indent).encode()
    damaged = [
        value[:index] + inserted + value[index + n :] for index in range(len(value)) for n in (0, 1)
    ]
    truncated = [value[:index] for index in range(len(value))]
    assert compare_with_event_reader([value, *damaged, *truncated])[0]


@pytest.mark.parametrize(
    ("extra_fields", "is_fast_path"),
    [
        (f'"ts":{NOW_MS + MAX_AHEAD_MS}', True),
        (f'"ts":{NOW_MS + MAX_AHEAD_MS + 1}', False),
        (f'"ts":{EARLIEST_MS - 1}', False),
        (f'"ts":{NOW_MS + 2**64}', False),
        (f'"user_id":"{"u" * 256}"', True),
        (f'"user_id":"{"u" * 257}"', False),
        ('"user_id":"u","user_id":null', True),
        ('"user_id":"NA"', False),
        ('"event_id":"undefined"', False),
        ('"user_id":"NAB"', True),
        ('"item_id":null', False),
        ('"item_id":"é"', False),
        (f'"view_ms":{2**31}', False),
        ('"page":"home"', False),
        ('"type":"cart","price":0.5,"quantity":99999999999', True),
        ('"price":999999999999.99999', False),
        ('"price":-0.0', False),
        ('"price":1e2', False),
        ('"type":"impression","list_id":"x"', True),
        ('"type":"impression","list_id":"x","item_id":""', True),
        ('"type":"impression"', False),
        ('"item_id":""', False),
        (" " * MAX_MESSAGE_BYTES + '"type":"cart"', False),
    ],
    ids=lambda value: str(value)[:24],
)
def test_fast_path_takes_only_clicks_within_its_limits(extra_fields, is_fast_path):
    value = f'{{"session_id":"s","item_id":"i","ts":{NOW_MS},{extra_fields}}}'.encode()
    assert compare_with_event_reader([value]) == [is_fast_path]


def test_click_with_a_field_of_the_wrong_type_is_rejected():
    with pytest.raises(ValueError, match="wrong type"):
        ClickParser().parse_clicks([Click("s", "i", 1), Click("s", 7, 1)])
