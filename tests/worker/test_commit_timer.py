import asyncio

import pytest

from yoda_stream.worker.commit_timer import CommitTimer


@pytest.mark.parametrize(
    ("record_count", "expected_times"),
    [(1, [3] * 12 + [1.5] * 12), (1000, [3, *(index / 8 for index in range(1, 24))])],
)
@pytest.mark.parametrize("now", [-0.001, 0.02])
def test_quiet_partitions_commit_in_groups_and_busy_ones_apart(record_count, expected_times, now):
    timers = [CommitTimer(3, partition, 24) for partition in range(24)]
    times = [now + timer.compute_delay_s(record_count, now) for timer in timers]
    assert times == pytest.approx(expected_times)


@pytest.mark.parametrize(
    ("record_counts", "expected_commits"),
    [
        ([8] * 11, [0, 5, 10]),
        ([8, 8, 8, 0, 0, 8], [0, 3, 4, 5]),
        ([300] * 5, [0, 2, 4]),
        ([600] * 3, [0, 1, 2]),
    ],
)
def test_only_a_light_steady_flow_defers_commits(record_counts, expected_commits):
    timer = CommitTimer(1, 0, 1)
    uncommitted_count = 0
    commits = []
    for interval, record_count in enumerate(record_counts):
        uncommitted_count += record_count
        if not timer.defer_commit(record_count, uncommitted_count):
            commits.append(interval)
            uncommitted_count = 0
    assert commits == expected_commits


async def test_a_request_is_reported_once():
    timer = CommitTimer(0.05, 0, 1)
    timer.request_commit()
    async with asyncio.timeout(60):
        assert [await timer.wait_until_due(0) for _ in range(2)] == [True, False]
