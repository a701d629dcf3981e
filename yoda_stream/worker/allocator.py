"""Tuning of glibc's memory allocator for a serving process."""

import ctypes
import platform

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_MMAP_THRESHOLD_BYTES = 4 << 20
"""Above a fetch response, whose pages would otherwise be faulted in anew each time."""
_TRIM_THRESHOLD_BYTES = 32 << 20


def configure_mmap_threshold() -> None:
    """Make glibc use `mmap` for blocks of 4 MB or more, which it can grow by remapping pages.

    By default it copies blocks of up to 32 MB, which blocks serving for tens of milliseconds.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
        # Otherwise each fetch would shrink the heap and grow it again.
        libc.mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)
