"""Serializing the answers to read requests as JSON, directly into a byte buffer."""

import functools

import msgspec
import numpy as np

from yoda_stream.domain.list_ids import write_list_token
from yoda_stream.engine.catalog.view import CatalogView
from yoda_stream.engine.list_json import (
    MESSAGE_OVERHEAD_BYTES,
    SESSION_TEXT,
    ItemText,
    ItemTextCache,
    ListLabel,
    encode_label,
    encode_text,
    prefetch_item_ids,
    write_list_content,
    write_text,
    write_trigger,
)
from yoda_stream.engine.request_snapshots import RequestRows, RequestSnapshots
from yoda_stream.engine.selection import ListBatch
from yoda_stream.engine.sessions.store import MAX_BATCH_SIZE
from yoda_stream.kernels.array_types import Int64Array, RecordArray, UInt8Array
from yoda_stream.kernels.direct_call import create_direct_call
from yoda_stream.kernels.intrinsics import to_int64
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.kernels.json_lines import find_line_end, hash_line
from yoda_stream.kernels.output_buffer import OutputBuffer
from yoda_stream.models.scorer import Candidates

_KNOWN_ENDING = encode_text(',"known_session":true}')
_UNKNOWN_ENDING = encode_text(',"known_session":false}')
_EMPTY_STRING = encode_text('""')
_HASH_MULTIPLIER = 0x100000001B3  # The 64-bit FNV prime.


@functools.lru_cache(maxsize=1024)
def _encode_placement(placement: str | None) -> UInt8Array:
    return encode_text(f',"placement":{msgspec.json.encode(placement).decode()}')


class ResponseWriter:
    """Writes the answers to the requests that `requests` has loaded into `snapshot_rows`."""

    def __init__(self, requests: RequestSnapshots, snapshot_rows: RecordArray) -> None:
        self._requests = requests
        self._snapshot_rows = snapshot_rows
        self._output = OutputBuffer()
        self._item_texts = ItemTextCache()
        self._ends = np.zeros(MAX_BATCH_SIZE, np.int64)
        self._write_responses = create_direct_call(_write_responses)

    def write_responses(
        self,
        request_count: int,
        view: CatalogView,
        candidates: Candidates,
        lists: ListBatch,
        label: ListLabel,
        placement: str | None,
    ) -> list[bytes]:
        """Return the first `request_count` answers, with `label` and the name `placement`.

        It takes the model, ids and fields of `view`, the clusters of `candidates` and the items
        of `lists`.
        """
        ends = self._ends[:request_count]
        while required_bytes := self._write_responses(
            self._requests.text,
            self._requests.rows,
            self._snapshot_rows,
            encode_label(label, view.scorer.model.version),
            _encode_placement(placement),
            candidates,
            lists,
            self._item_texts.get_item_text(view),
            self._output.data,
            ends,
        ):
            self._output.reserve_bytes(required_bytes)
        return self._output.split_records(ends)


@inline
def _hash_response(
    ids: UInt8Array, ts: int, trigger: int, entries: RecordArray, items: RecordArray
) -> int:
    """Return a hash of the two lines at the start of `ids`, and of `ts`, `trigger` and `entries`.

    A response has no `seq`, so its content distinguishes it from the visitor's other lists.
    """
    state = ts * _HASH_MULTIPLIER + items[trigger].hash
    for rank in range(len(entries)):
        state = state * _HASH_MULTIPLIER + items[entries[rank].code].hash
    return hash_line(ids, find_line_end(ids, to_int64(0)), hash_line(ids, to_int64(0), state))


@lean_kernel
def _write_responses(
    text: UInt8Array,
    rows: RequestRows,
    snapshots: RecordArray,
    label_texts: tuple[UInt8Array, UInt8Array],
    placement_text: UInt8Array,
    candidates: Candidates,
    lists: ListBatch,
    items: ItemText,
    out: UInt8Array,
    ends: Int64Array,
) -> int:
    """Fill `out` and `ends`, and return 0; or return a size that `out` needs before a retry.

    `text` and `rows` are those of `RequestSnapshots`, and `snapshots` is SNAPSHOT[].
    """
    prefetch_item_ids(items, lists, len(ends))
    list_id_text, model_text = label_texts
    label_bytes = len(list_id_text) + len(model_text) + len(placement_text)
    offset = to_int64(0)
    for request in range(len(ends)):
        ids = text[rows.offsets[request] :]
        session_id = ids[: find_line_end(ids, to_int64(0)) - 1]
        entries = lists.entries[request, : lists.counts[request]]
        header_bytes = MESSAGE_OVERHEAD_BYTES + len(session_id) + label_bytes
        required_bytes: int = offset + header_bytes + (len(entries) + 1) * items.max_item_bytes
        if required_bytes > len(out):
            return required_bytes

        is_known = rows.slots[request] != 0
        ts = rows.times_ms[request] if is_known else 0
        trigger = to_int64(snapshots[request].trigger)
        offset = write_text(out, offset, SESSION_TEXT)
        offset = write_text(out, offset, session_id)
        offset = write_trigger(out, offset, items, is_known, ts, trigger)
        offset = write_text(out, offset, list_id_text)
        content_hash = _hash_response(ids, ts, trigger, entries, items.table)
        offset = write_list_token(out, offset, _EMPTY_STRING, to_int64(0), content_hash)
        offset = write_text(out, offset, model_text)
        offset = write_list_content(out, offset, items, candidates, lists, request)
        offset = write_text(out, offset, placement_text)
        offset = write_text(out, offset, _KNOWN_ENDING if is_known else _UNKNOWN_ENDING)
        ends[request] = offset
    return 0
