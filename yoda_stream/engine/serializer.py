"""Serializing lists as JSON messages, directly into a byte buffer."""

from collections.abc import Sequence
from typing import NamedTuple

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
    write_byte,
    write_integer,
    write_list_content,
    write_text,
    write_trigger,
)
from yoda_stream.engine.selection import ListBatch
from yoda_stream.engine.sessions.slot_table import UNIT_BYTES
from yoda_stream.engine.sessions.store import MAX_BATCH_SIZE, SessionStore
from yoda_stream.kernels.array_types import (
    Int64Array,
    RecordArray,
    UInt8Array,
)
from yoda_stream.kernels.direct_call import create_direct_call
from yoda_stream.kernels.intrinsics import copy_bytes, to_int64
from yoda_stream.kernels.jit import lean_kernel
from yoda_stream.kernels.json_lines import find_line_end
from yoda_stream.kernels.output_buffer import OutputBuffer
from yoda_stream.models.scorer import Candidates

_SEQ = encode_text(',"seq":')
_OBJECT_END = ord("}")


class MessageGroup(NamedTuple):
    """Some messages of a batch: their `indexes` in it, their `text` and their `ends` in that."""

    indexes: Int64Array
    text: UInt8Array
    ends: Int64Array


class JsonSerializer:
    """Writes the messages of the output topic into one reused buffer."""

    def __init__(self) -> None:
        self._output = OutputBuffer()
        self._item_texts = ItemTextCache()
        self._ends = np.zeros(MAX_BATCH_SIZE, np.int64)
        self._write_messages = create_direct_call(_write_messages)
        self._scatter_sizes = create_direct_call(_scatter_sizes)
        self._scatter_messages = create_direct_call(_scatter_messages)

    @property
    def buffer(self) -> UInt8Array:
        """The output of the latest `write_messages`."""
        return self._output.data

    def copy_group(self, indexes: Int64Array, ends: Int64Array) -> MessageGroup:
        """Return a copy of the messages in `buffer`, with their `indexes` and `ends`."""
        return MessageGroup(indexes, self.buffer[: ends[-1]].copy(), ends.copy())

    def merge_groups(self, groups: Sequence[MessageGroup], message_count: int) -> Int64Array:
        """Write the `message_count` messages of `groups` to `buffer`; return their ends."""
        self._output.reserve_bytes(sum([len(group.text) for group in groups]))
        ends = self._ends[:message_count]
        for group in groups:
            self._scatter_sizes(group.indexes, group.ends, ends)
        ends.cumsum(out=ends)
        for group in groups:
            self._scatter_messages(*group, self._output.data, ends)
        return ends

    def split_messages(self, ends: Int64Array) -> list[bytes]:
        """Return copies of the messages in `buffer`, given their end offsets `ends`."""
        return self._output.split_records(ends)

    def write_messages(
        self,
        sessions: SessionStore,
        view: CatalogView,
        candidates: Candidates,
        lists: ListBatch,
        seqs: Int64Array,
        indexes: Int64Array,
        label: ListLabel,
    ) -> Int64Array:
        """Write to `buffer` a message with `label` for each of `seqs[indexes]`; return their ends.

        It takes the snapshots of `sessions`, the model, ids and fields of `view`, the clusters
        of `candidates` and the items of `lists`.
        """
        ends = self._ends[: len(indexes)]
        while required_bytes := self._write_messages(
            sessions.snapshots.rows,
            seqs,
            indexes,
            sessions.store.headers,
            sessions.store.data,
            encode_label(label, view.scorer.model.info.version),
            candidates,
            lists,
            self._item_texts.get_item_text(view),
            self._output.data,
            ends,
        ):
            self._output.reserve_bytes(required_bytes)
        return ends


@lean_kernel
def _scatter_sizes(indexes: Int64Array, group_ends: Int64Array, sizes: Int64Array) -> None:
    start = 0
    for position in range(len(indexes)):
        sizes[indexes[position]] = group_ends[position] - start
        start = group_ends[position]


@lean_kernel
def _scatter_messages(
    indexes: Int64Array, text: UInt8Array, group_ends: Int64Array, out: UInt8Array, ends: Int64Array
) -> None:
    start = 0
    for position in range(len(indexes)):
        size = group_ends[position] - start
        copy_bytes(out, ends[indexes[position]] - size, text, start, size)
        start += size


@lean_kernel
def _write_messages(
    snapshots: RecordArray,
    seqs: Int64Array,
    indexes: Int64Array,
    headers: RecordArray,
    session_data: UInt8Array,
    label_texts: tuple[UInt8Array, UInt8Array],
    candidates: Candidates,
    lists: ListBatch,
    items: ItemText,
    out: UInt8Array,
    ends: Int64Array,
) -> int:
    """Fill `out` and `ends`, and return 0; or return a size that `out` needs before a retry."""
    prefetch_item_ids(items, lists, len(ends))
    list_id_text, model_text = label_texts
    offset = to_int64(0)
    for query in range(len(ends)):
        snapshot = snapshots[query]
        id_start = headers[snapshot.slot].names_block * UNIT_BYTES
        id_size = find_line_end(session_data, id_start) - id_start - 1
        header_bytes = MESSAGE_OVERHEAD_BYTES + id_size + len(list_id_text) + len(model_text)
        items_bytes = (lists.counts[query] + 1) * items.max_item_bytes
        required_bytes: int = offset + header_bytes + items_bytes
        if required_bytes > len(out):
            return required_bytes

        seq = seqs[indexes[query]]
        offset = write_text(out, offset, SESSION_TEXT)
        copy_bytes(out, offset, session_data, id_start, id_size)
        offset = write_text(out, offset + id_size, _SEQ)
        offset = write_integer(out, offset, seq)
        trigger = to_int64(snapshot.trigger)
        offset = write_trigger(out, offset, items, trigger != 0, snapshot.ts, trigger)
        offset = write_text(out, offset, list_id_text)
        offset = write_list_token(out, offset, session_data, id_start, seq)
        offset = write_text(out, offset, model_text)
        offset = write_list_content(out, offset, items, candidates, lists, query)
        offset = write_byte(out, offset, _OBJECT_END)
        ends[query] = offset
    return 0
