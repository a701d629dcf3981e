import resource
import shutil
import stat
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from tests.support.kafka import wait_until
from yoda_stream.common.spill import SpillDirectory, limit_resident_pages, map_file, release_pages
from yoda_stream.domain.feature_matrix import EVENT
from yoda_stream.errors import SpillError

MEGABYTE = 1 << 20


@pytest.fixture
def spill(tmp_path):
    return SpillDirectory.from_cache_directory(tmp_path)


def list_open_spill_files(spill):
    process = psutil.Process()
    return [m.path for m in process.memory_maps() if m.path.startswith(str(spill.path))]


def test_spilled_array_is_private_unlinked_and_freed(spill):
    array = spill.create_array((MEGABYTE, 2), np.int32)
    assert array.shape == (MEGABYTE, 2)
    assert not array.any()
    assert stat.S_IMODE(spill.path.stat().st_mode) == 0o700
    assert list(spill.path.iterdir()) == []
    assert len(list_open_spill_files(spill)) == 1
    del array
    assert list_open_spill_files(spill) == []


def test_small_data_stays_in_memory(spill):
    assert len(spill.create_array(0, EVENT)) == 0
    assert len(spill.create_file().map_array(EVENT)) == 0
    assert not spill.path.exists()


@pytest.mark.parametrize("count", [10, MEGABYTE // 20])
def test_file_returns_what_was_appended(spill, count):
    events = np.zeros(3 * count, EVENT)
    events["ts"] = np.arange(len(events))
    file = spill.create_file()
    offsets = [file.append(part) for part in np.split(events, 3)]
    assert file.read_bytes(offsets[1], offsets[1]) == events[count : 2 * count].tobytes()
    np.testing.assert_array_equal(file.map_array(EVENT), events)


def test_released_pages_keep_their_contents(spill):
    array = spill.create_array(8 * MEGABYTE, np.uint8)
    array[:] = 7
    release_pages(array[1:], np.zeros(1))
    [mapping] = [m for m in psutil.Process().memory_maps() if m.path.startswith(str(spill.path))]
    assert mapping.rss == 0
    assert (array == 7).all()


def test_failed_write_names_the_directory(spill):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (64 * MEGABYTE, limits[1]))
    try:
        with pytest.raises(SpillError, match=f"{spill.path}: File too large"):
            spill.create_array(65 * MEGABYTE, np.uint8)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_spill_leaves_disk_space_for_serving(spill, monkeypatch):
    usage = SimpleNamespace(total=1000 * MEGABYTE, free=100 * MEGABYTE)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(SpillError, match="the disk is full, except for 100 MB"):
        spill.create_array(2 * MEGABYTE, np.uint8)


@pytest.mark.parametrize("is_spilled", [False, True])
def test_concatenated_parts_equal_the_joined_arrays(tmp_path, is_spilled):
    spill = SpillDirectory(tmp_path if is_spilled else None, min_bytes=16)
    parts = [(np.arange(n), np.full((2 * n, 3), n, np.uint8)) for n in (0, 5, 1, 0)]
    for actual, *arrays in zip(spill.concatenate_arrays(iter(parts)), *parts, strict=True):
        np.testing.assert_array_equal(actual, np.concatenate(arrays), strict=True)


def test_stored_arrays_leave_resident_memory_and_keep_their_values(tmp_path):
    spill = SpillDirectory(tmp_path)
    large = np.arange(4_000_000).reshape(-1, 4)
    stored = spill.store_arrays({"large": large, "small": (np.arange(3), "text")})
    assert np.array_equal(stored["large"], large)
    resident_bytes = psutil.Process().memory_info().rss
    spill.release_all_pages()
    assert psutil.Process().memory_info().rss < resident_bytes - large.nbytes / 2
    assert np.array_equal(stored["large"], large)
    assert stored["small"][1] == "text"
    assert np.shares_memory(spill.store_arrays(stored)["large"], stored["large"])


def test_mapped_files_are_released_above_the_memory_limit(spill, tmp_path):
    (path := tmp_path / "model").write_bytes(bytes([1]) * MEGABYTE)
    array = map_file(path)
    assert array.all()

    def get_resident_bytes():
        return sum(m.rss for m in psutil.Process().memory_maps() if m.path == str(path))

    assert get_resident_bytes()
    with limit_resident_pages(spill, max_bytes=0):
        wait_until(lambda: not get_resident_bytes())
    assert array.all()
