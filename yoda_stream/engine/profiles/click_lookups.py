"""Kernels that find what a batch of clicks needs from profiles, and the logins that it adds."""

from typing import NamedTuple, Self

import numpy as np

from yoda_stream.engine.profiles.entries import USER, VISITOR
from yoda_stream.engine.profiles.lookups import find_profile_id
from yoda_stream.engine.profiles.table import compute_id_partition
from yoda_stream.engine.sessions.identity import MAX_IDENTITY_BYTES, ClickEffects
from yoda_stream.kernels.array_types import BoolArray, Int64Array, RecordArray, UInt8Array
from yoda_stream.kernels.intrinsics import copy_bytes
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.kernels.packed import PackedBytes

LOOKUPS_PER_CLICK = 2
TOTALS = np.dtype([(name, "i8") for name in ("now_ms", "local", "remote", "logins", "ended")])
"""The clock; the numbers of local and remote lookups, logins, and sessions that a click ended."""
LOGIN = np.dtype([(name, "i8") for name in ("start", "stop", "ts", "clock_ms", "partition")])
"""`start` and `stop` locate its three lines in `ClickEffects.identities`."""


class ClickLookups(NamedTuple):
    """The output of `write_click_lookups`. A *query* is a click that gets a list."""

    resets: BoolArray  # whether each query gave its session a new identity
    totals: RecordArray  # TOTALS[1]
    local: PackedBytes  # the lookups of loaded partitions
    queries: Int64Array  # the query of each of `local`
    times_ms: Int64Array  # and its time
    remote: PackedBytes  # the other lookups
    logins: RecordArray  # LOGIN[]

    @classmethod
    def allocate(cls, click_count: int) -> Self:
        """Return room for `click_count` clicks."""
        lookup_count = LOOKUPS_PER_CLICK * click_count
        return cls(
            resets=np.zeros(click_count, bool),
            totals=np.zeros(1, TOTALS),
            local=PackedBytes.allocate(lookup_count, MAX_IDENTITY_BYTES),
            queries=np.zeros(lookup_count, np.int64),
            times_ms=np.zeros(lookup_count, np.int64),
            remote=PackedBytes.allocate(lookup_count, MAX_IDENTITY_BYTES),
            logins=np.zeros(click_count, LOGIN),
        )


@inline
def _append_lookup(lookups: PackedBytes, index: int, kind: int, identity: UInt8Array) -> None:
    start = lookups.offsets[index]
    copy_bytes(lookups.data, start, identity, 0, len(identity))
    lookups.data[start] = kind
    lookups.offsets[index + 1] = start + len(identity)


@inline
def _find_latest_ms(clicks: RecordArray, now_ms: int) -> int:
    for index in range(len(clicks)):
        now_ms = max(now_ms, clicks[index].ts)
    return now_ms


@lean_kernel
def write_click_lookups(
    effects: ClickEffects,
    query_count: int,
    clicks: RecordArray,
    partitions: Int64Array,
    clocks_ms: Int64Array,
    first_click: int,
    stop_click: int,
    uses_event_time: bool,
    now_ms: int,
    is_loaded: BoolArray,
    out: ClickLookups,
) -> None:
    """Fill `out` from the `effects` of `clicks[first_click:stop_click]` (CLICK_ROW).

    Args:
        query_count: The number of those clicks that get a list.
        partitions: int64[len(clicks)], as is `clocks_ms`.
        uses_event_time: If true, a click's clock is instead the latest of `now_ms` and the `ts`
            of the clicks up to it.
        is_loaded: bool[partition_count], whether each partition of profiles is in memory.
    """
    totals = out.totals[0]
    totals.local = 0
    totals.remote = 0
    totals.logins = 0
    totals.ended = 0
    stop = 0
    for query in range(query_count):
        index = effects.indexes[query]
        start = stop
        stop += effects.identity_sizes[query]
        out.resets[query] = stop > start
        if stop == start:
            continue
        now_ms = _find_latest_ms(clicks[first_click : index + 1], now_ms)
        first_click = index
        clock_ms = now_ms if uses_event_time else clocks_ms[index]
        totals.ended += effects.ended_slots[query] != 0
        identity = effects.identities[start:stop]
        is_login = identity[0] != 0
        for kind in (VISITOR, USER):
            if kind == USER and not is_login:
                break
            id_offset = find_profile_id(identity, kind)
            if is_loaded[compute_id_partition(identity, id_offset, len(is_loaded))]:
                _append_lookup(out.local, totals.local, kind, identity)
                out.queries[totals.local] = query
                out.times_ms[totals.local] = clock_ms
                totals.local += 1
            else:
                _append_lookup(out.remote, totals.remote, kind, identity)
                totals.remote += 1
        if is_login:
            login = out.logins[totals.logins]
            login.start = start + 1
            login.stop = stop
            login.ts = clicks[index].ts
            login.clock_ms = clock_ms
            login.partition = partitions[index]
            totals.logins += 1
    totals.now_ms = _find_latest_ms(clicks[first_click:stop_click], now_ms)
