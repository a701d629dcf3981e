import pytest

from yoda_stream.kafka.client.pacing import FetchPacer


@pytest.mark.parametrize(
    ("interval_s", "records_per_s", "elapsed_s", "expected_ms"),
    [
        (0.004, 100, 0, 0),
        (0.004, 1000, 0, 4),
        (0.004, 1000, 0.003, 1),
        (0.004, 1000, 0.009, 0),
        (0, 1000, 0, 0),
    ],
)
def test_fetch_lingers_for_the_rest_of_the_interval_at_high_rates(
    interval_s, records_per_s, elapsed_s, expected_ms
):
    pacer = FetchPacer(interval_s)
    for index in range(records_per_s + 1):
        pacer.record_response(1, index / records_per_s)
    assert pacer.compute_linger_ms(1 + elapsed_s) == expected_ms
    pacer.record_response(1, 2)
    assert pacer.compute_linger_ms(2) == 0
