"""Temporary storage on disk for data that may not fit in memory.

Spill files are unlinked when they are created, so the operating system frees them when the last
reference goes or the process ends, even by SIGKILL. No other user can open one.
"""

import contextlib
import math
import mmap
import os
import pickle
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
import psutil
from numpy.typing import DTypeLike, NDArray

from yoda_stream.errors import SpillError

_MIN_SPILL_BYTES = 1 << 20
_ZERO_BLOCK_BYTES = 1 << 20
_CHUNK_BYTES = 32 << 20
# A spill leaves this much of the disk free, or this fraction of a small disk, so that a worker
# beside it can still download a model.
_RESERVED_BYTES = 512 << 20
_RESERVED_FRACTION = 0.1
_WATCH_INTERVAL_S = 0.01
_MIN_MAPPED_BYTES = 128 << 20
"""Mapped pages may always take this much, or they would be released without pause."""

_mappings: weakref.WeakValueDictionary[int, mmap.mmap] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class SpillDirectory:
    """Creates arrays and files on disk under `path`, or in memory if that is `None`."""

    path: Path | None = None
    min_bytes: int = _MIN_SPILL_BYTES
    """Smaller arrays and files stay in memory."""

    @classmethod
    def from_cache_directory(cls, cache_directory: Path) -> Self:
        """Return the spill directory under `cache_directory`. It is created on first use."""
        return cls(cache_directory / "spill")

    def create_array(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """Return a writable array of zeros with `shape` and `dtype`."""
        size = math.prod((shape,) if isinstance(shape, int | np.integer) else shape)
        byte_count = size * np.dtype(dtype).itemsize
        if self.path is None or byte_count < self.min_bytes:
            return np.zeros(shape, dtype)
        # The zeros are written: a store to a sparse mapping on a full disk would raise SIGBUS.
        file = self.create_file()
        zeros = np.zeros(_ZERO_BLOCK_BYTES, np.uint8)
        for start in range(0, byte_count, _ZERO_BLOCK_BYTES):
            file.append(zeros[: byte_count - start])
        return file.map_array(dtype).reshape(shape)

    def create_file(self) -> SpillFile:
        """Return an empty file to append to."""
        return SpillFile(self)

    def store_arrays[Value](self, value: Value) -> Value:
        """Return a copy of the picklable `value` whose large contiguous arrays are spilled."""
        if self.path is None:
            return value
        buffers: list[pickle.PickleBuffer] = []
        stream = pickle.dumps(value, pickle.HIGHEST_PROTOCOL, buffer_callback=buffers.append)
        stored: Value = pickle.loads(stream, buffers=map(self._store_buffer, buffers))
        return stored

    def _store_buffer(self, buffer: pickle.PickleBuffer) -> NDArray[np.uint8]:
        source: Any = buffer.raw().obj
        data: NDArray[np.uint8] = source.reshape(-1).view(np.uint8)
        if len(data) < self.min_bytes or _find_mapping(data):
            return data
        file = self.create_file()
        file.append(data)
        return file.map_array(np.uint8)

    def concatenate_arrays(self, parts: Iterable[tuple[NDArray[Any], ...]]) -> list[NDArray[Any]]:
        """Join the first arrays of one or more `parts`, the second arrays, and so on.

        Only one part is in memory at a time.
        """
        files: list[SpillFile] = []
        part: tuple[NDArray[Any], ...] = ()
        for part in parts:
            files = files or [self.create_file() for _ in part]
            for file, array in zip(files, part, strict=True):
                file.append(array)
        return [
            file.map_array(array.dtype).reshape(-1, *array.shape[1:])
            for file, array in zip(files, part, strict=True)
        ]

    def release_all_pages(self) -> None:
        """Apply `release_pages` to every spilled array of the process, unless this is in memory."""
        if self.path is not None:
            for reference in _mappings.valuerefs():
                if mapping := reference():
                    mapping.madvise(mmap.MADV_DONTNEED)


IN_MEMORY = SpillDirectory()


class SpillFile:
    """An append-only sequence of bytes in `directory`. One thread may append at a time."""

    def __init__(self, directory: SpillDirectory) -> None:
        self._directory = directory
        self._buffer = bytearray()
        self._file: IO[bytes] | None = None
        self.byte_count = 0

    def append(self, data: bytes | NDArray[Any]) -> int:
        """Append the bytes of `data` and return their offset. A full disk raises `SpillError`."""
        if isinstance(data, np.ndarray):
            view = np.ascontiguousarray(data).reshape(-1).view(np.uint8).data
        else:
            view = memoryview(data)
        offset = self.byte_count
        self.byte_count += len(view)
        path = self._directory.path
        if path is None or self.byte_count < self._directory.min_bytes:
            self._buffer += view
            return offset
        with _report_disk_errors(path):
            if self._file is None:
                self._file = _create_unlinked_file(path)
                weakref.finalize(self, self._file.close)
                _write_all(self._file, memoryview(self._buffer))
                self._buffer = bytearray()
            _require_free_space(path, len(view))
            _write_all(self._file, view)
        return offset

    def read_bytes(self, offset: int, byte_count: int) -> bytes:
        """Return a copy of the `byte_count` bytes at `offset`."""
        if self._file is None:
            return bytes(self._buffer[offset : offset + byte_count])
        return os.pread(self._file.fileno(), byte_count, offset)

    def map_array(self, dtype: DTypeLike) -> NDArray[Any]:
        """Return the whole file as a writable array of `dtype`. Nothing may be appended later."""
        if self._file is None:
            return np.frombuffer(self._buffer, dtype)
        mapping = mmap.mmap(self._file.fileno(), self.byte_count, trackfd=False)
        _mappings[id(mapping)] = mapping
        return np.frombuffer(mapping, dtype)


def map_file(path: Path) -> NDArray[np.uint8]:
    """Map `path` so that its pages are released like spilled ones, which discards any writes."""
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY, trackfd=False)
    _mappings[id(mapping)] = mapping
    return np.frombuffer(mapping, np.uint8)


@contextlib.contextmanager
def limit_resident_pages(spill: SpillDirectory, max_bytes: int) -> Iterator[None]:
    """In the block, release all pages of `spill` whenever the process exceeds `max_bytes`.

    This bounds steps that read large arrays at random, and so cannot release them in between.
    """
    is_done = threading.Event()
    process = psutil.Process()

    def watch_memory() -> None:
        threshold_bytes = max_bytes
        while not is_done.wait(_WATCH_INTERVAL_S):
            resident_bytes = process.memory_info().rss
            if resident_bytes > threshold_bytes:
                spill.release_all_pages()
                threshold_bytes = max(max_bytes, process.memory_info().rss + _MIN_MAPPED_BYTES)
            elif resident_bytes < max_bytes:
                threshold_bytes = max_bytes

    watcher = threading.Thread(target=watch_memory, name="page-releaser")
    watcher.start()
    try:
        yield
    finally:
        is_done.set()
        watcher.join()


def release_pages(*arrays: NDArray[Any]) -> None:
    """Drop the spilled ones of `arrays` from resident memory. Their contents are kept.

    A page of a mapped file counts as resident from its first use, so call this between the steps
    of a pass over a large array. For a view, it releases the whole underlying array.
    """
    for array in arrays:
        if mapping := _find_mapping(array):
            mapping.madvise(mmap.MADV_DONTNEED)


def _find_mapping(array: NDArray[Any]) -> mmap.mmap | None:
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        is_view = isinstance(owner, memoryview)
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
        if is_view and isinstance(owner, mmap.mmap):
            return owner
    return None


def iterate_chunks(array: NDArray[Any]) -> Iterator[memoryview]:
    """Yield the bytes of the C-contiguous `array`. If it is spilled, one chunk is resident."""
    data = array.reshape(-1).view(np.uint8)
    for start in range(0, len(data), _CHUNK_BYTES):
        yield data[start : start + _CHUNK_BYTES].data
        release_pages(array)


@contextlib.contextmanager
def write_named_file(directory: Path, byte_count: int) -> Iterator[tuple[Path, IO[bytes]]]:
    """Yield a new private file in `directory` for about `byte_count` bytes, and its path.

    The file remains until the owner of `directory` deletes it. A full disk raises `SpillError`.
    """
    with _report_disk_errors(directory):
        _require_free_space(directory, byte_count)
        with tempfile.NamedTemporaryFile(dir=directory, delete=False) as file:
            yield Path(file.name), file


def _create_unlinked_file(directory: Path) -> IO[bytes]:
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return tempfile.TemporaryFile(buffering=0, dir=directory)


def _write_all(file: IO[bytes], view: memoryview) -> None:
    while view:
        view = view[file.write(view) :]


def _require_free_space(directory: Path, byte_count: int) -> None:
    usage = shutil.disk_usage(directory)
    reserved_bytes = int(min(_RESERVED_BYTES, _RESERVED_FRACTION * usage.total))
    if usage.free - byte_count < reserved_bytes:
        cause = f"the disk is full, except for {reserved_bytes >> 20} MB left for serving"
        raise SpillError(_format_failure(directory, cause))


@contextlib.contextmanager
def _report_disk_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SpillError(_format_failure(directory, error.strerror or str(error))) from error


def _format_failure(directory: Path, cause: str) -> str:
    return f"cannot write temporary data to {directory}: {cause}; free space, or change cache_dir"
