"""Kernels for a session's attachment: opaque bytes that are saved with it while it is live."""

from yoda_stream.engine.sessions.slot_table import (
    CURRENT_VISIT,
    SessionArrays,
    compute_bucket,
    copy_to_block,
    find_session,
    free_block,
    mark_changed,
)
from yoda_stream.kernels.array_types import UInt8Array
from yoda_stream.kernels.intrinsics import to_int64
from yoda_stream.kernels.jit import lean_kernel


@lean_kernel
def find_current_slot(store: SessionArrays, partition: int, session_id: UInt8Array) -> int:
    """Return the slot in `partition` of `store` of the JSON line `session_id`, or 0."""
    bucket = compute_bucket(store, session_id, 0)
    slot: int = to_int64(find_session(store, bucket, partition, session_id, 0, CURRENT_VISIT))
    return slot


@lean_kernel
def replace_attachment(store: SessionArrays, slot: int, attachment: UInt8Array) -> None:
    """Replace the attachment of the live `slot` of `store` with a copy of `attachment`."""
    header = store.headers[slot]
    free_block(store, header.attachment_block, header.attachment_bytes)
    header.attachment_block = copy_to_block(store, attachment, to_int64(0), len(attachment))
    header.attachment_bytes = len(attachment)
    mark_changed(store, slot)
