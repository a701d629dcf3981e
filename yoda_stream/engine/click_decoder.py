"""The one entry point from the values of click records to a `ClickBatch`."""

from typing import NamedTuple

import numpy as np

from yoda_stream.engine.click_parser import ClickBatch, ClickParser, find_line_spans
from yoda_stream.inputs.records.events import EventReader
from yoda_stream.inputs.records.outcomes import Rejection, Skip
from yoda_stream.kernels.array_types import BoolArray, Int64Array
from yoda_stream.kernels.json_lines import encode_lines


class DiscardedRecord(NamedTuple):
    """A record, or one line of an order, that gave no click."""

    record_index: int
    outcome: Skip | Rejection
    value: bytes | None


class DecodedClicks(NamedTuple):
    """The clicks of records, in order. Spans are int64[2, click_count]: starts, sizes."""

    clicks: ClickBatch
    data: bytes
    key_spans: Int64Array
    """Each click's session id in `data`, as UTF-8."""
    value_spans: Int64Array
    """Each click's canonical JSON in `data`."""
    record_indexes: Int64Array | None
    """Each click's record; None if every record gave exactly one click on the fast path."""
    discarded: list[DiscardedRecord]


class ClickDecoder:
    """Decodes with the kernel parser, and with `reader` whatever that does not take."""

    def __init__(self, reader: EventReader | None = None) -> None:
        self._reader = reader or EventReader()
        self._parser = ClickParser()

    def decode_values(
        self, data: bytes, value_spans: Int64Array, appended_ms: Int64Array
    ) -> DecodedClicks:
        """Decode the record values in `data`, which Kafka first received at `appended_ms`.

        `value_spans` (int64[2, record_count]) holds their starts and sizes; a null has size -1.
        The next call overwrites the clicks.
        """
        text = np.frombuffer(data, np.uint8)
        clicks, key_spans, rejected_count = self._parser.parse_records(
            text, value_spans, appended_ms
        )
        if not rejected_count:
            return DecodedClicks(clicks, data, key_spans, value_spans, None, [])
        _, key_sizes = key_spans
        return self._decode_slow_path(data, value_spans, appended_ms, key_sizes == 0)

    def _decode_slow_path(
        self, data: bytes, value_spans: Int64Array, appended_ms: Int64Array, is_slow: BoolArray
    ) -> DecodedClicks:
        """Replace each record in `is_slow` with its clicks as JSON, and parse all again."""
        slow_indexes = is_slow.nonzero()[0]
        values = [
            None if size < 0 else data[start : start + size]
            for start, size in value_spans[:, slow_indexes].T.tolist()
        ]
        slow_clicks, rows, outcomes = self._reader.read_batch(
            values, appended_ms[slow_indexes].tolist()
        )
        discarded = [
            DiscardedRecord(int(slow_indexes[row]), outcome, values[row])
            for row, outcome in outcomes
        ]

        record_indexes = np.sort(np.concatenate([(~is_slow).nonzero()[0], slow_indexes[rows]]))
        is_slow_click = is_slow[record_indexes]
        encoded = encode_lines(slow_clicks)
        line_starts, line_sizes = find_line_spans(encoded, len(slow_clicks))
        value_spans = value_spans.take(record_indexes, axis=1)
        value_spans[:, is_slow_click] = (len(data) + line_starts, line_sizes)

        # In JSON a session id may hold escapes, so its key is a separate copy.
        keys = [click.session_id.encode() for click in slow_clicks]
        key_sizes = np.array(list(map(len, keys)), np.int64)
        key_starts = len(data) + len(encoded) + key_sizes.cumsum() - key_sizes
        data = b"".join([data, encoded.data, *keys])
        text = np.frombuffer(data, np.uint8)
        clicks, key_spans, _ = self._parser.parse_records(text, value_spans, None)
        key_spans[:, is_slow_click] = (key_starts, key_sizes)
        return DecodedClicks(clicks, data, key_spans, value_spans, record_indexes, discarded)
