import json

import numpy as np

from yoda_stream.engine.click_decoder import ClickDecoder
from yoda_stream.inputs.records.outcomes import Rejection, Skip
from yoda_stream.kafka.protocol.record_batches import slice_spans

NOW_MS = 1_741_078_800_000


def encode_click(session_id, **fields):
    return json.dumps({"session_id": session_id, "item_id": "i", "ts": NOW_MS} | fields).encode()


def decode_values(values):
    sizes = np.array([len(value or b"") for value in values])
    spans = np.array([sizes.cumsum() - sizes, np.where(sizes, sizes, -1)])
    data = b"".join(filter(None, values))
    return ClickDecoder().decode_values(data, spans, np.full(len(values), NOW_MS))


def test_fast_path_records_map_to_clicks_one_to_one():
    decoded = decode_values([encode_click("s"), encode_click("t")])
    assert slice_spans(decoded.data, *decoded.key_spans) == [b"s", b"t"]
    assert (decoded.record_indexes, decoded.discarded) == (None, [])


def test_slow_path_clicks_keep_their_record_order():
    values = [encode_click('é"'), b"{", encode_click("s"), encode_click("tt", ts=None)]
    decoded = decode_values(values)
    assert decoded.record_indexes.tolist() == [0, 2, 3]
    assert slice_spans(decoded.data, *decoded.key_spans) == ['é"'.encode(), b"s", b"tt"]
    assert decoded.clicks.rows["ts"].tolist() == [NOW_MS] * 3
    canonical = map(json.loads, slice_spans(decoded.data, *decoded.value_spans))
    assert [click["session_id"] for click in canonical] == ['é"', "s", "tt"]


def test_records_without_a_click_are_reported_by_index():
    discarded = decode_values([encode_click("s"), b"{", None]).discarded
    actual = [(index, type(outcome), value) for index, outcome, value in discarded]
    assert actual == [(1, Rejection, b"{"), (2, Skip, None)]
