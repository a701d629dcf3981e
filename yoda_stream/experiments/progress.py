"""How far the outcomes of a phase are stored. The field names are stored, and must not change."""

import msgspec

from yoda_stream.common.clock import DAY_MS
from yoda_stream.experiments.phases import Phase


class ArchiveProgress(msgspec.Struct, frozen=True):
    """The part of history whose outcomes, for one phase, are in the `outcomes` topic."""

    offsets: dict[int, int] = {}
    """The first offset not yet read, for each partition of history."""
    archived_ms: int = 0
    has_gap: bool = False
    """History may have dropped sessions before they were read."""
    is_final: bool = False
    """The phase has stopped, and all its outcomes are stored."""
    is_erased: bool = False
    """Its outcomes have expired; only its last report remains."""


def is_expired(phase: Phase, retention_days: float, now_ms: int) -> bool:
    """Return whether `phase` stopped more than `retention_days` before `now_ms`."""
    return phase.stop_ms is not None and now_ms > phase.stop_ms + retention_days * DAY_MS
