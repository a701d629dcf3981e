"""A reusable buffer into which kernels write records."""

import itertools
import mmap

import numpy as np

from yoda_stream.kernels.array_types import Int64Array, UInt8Array


class OutputBuffer:
    """Holds records end to end in `data`. Slicing a memory map gives `bytes` in one copy."""

    def __init__(self) -> None:
        self.data: UInt8Array = np.empty(0, np.uint8)
        self.reserve_bytes(1)

    def reserve_bytes(self, byte_count: int) -> None:
        """Make `data` at least `byte_count` long. Growing discards its content."""
        if len(self.data) < byte_count:
            self._mapping = mmap.mmap(-1, 2 * byte_count, access=mmap.ACCESS_COPY)
            self.data = np.frombuffer(self._mapping, np.uint8)

    def split_records(self, ends: Int64Array) -> list[bytes]:
        """Return a copy of each record, given the offset after each in `ends`."""
        mapping = self._mapping
        if len(ends) == 1:  # A lone request is common, and this takes a fifth of the time.
            return [mapping[: ends.item()]]
        return [mapping[start:stop] for start, stop in itertools.pairwise([0, *ends.tolist()])]
