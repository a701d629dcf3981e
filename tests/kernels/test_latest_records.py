"""`LatestRecords`, against a dictionary."""

import random

import numpy as np
import pytest

from yoda_stream.kernels.latest_records import LatestRecords


def list_values(latest):
    batches = latest.iterate_values(7)
    return [value for batch in batches for value in batch.list_values(len(batch.offsets) - 1)]


def add_pairs(latest, records):
    data = b""
    spans = []
    for field in (field for record in records for field in record):
        spans += (len(data), -1 if field is None else len(field))
        data += field or b""
    latest.add_records(data, np.array(spans, np.int64).reshape(-1, 4).T.copy())


@pytest.mark.parametrize("key_count", [3, 300, 30_000])
def test_values_are_the_latest_of_each_key_in_log_order(key_count):
    generator = random.Random(key_count)
    keys = [None, b"", *(b"%d\n" % index for index in range(key_count))]
    latest = LatestRecords()
    log = []
    for _ in range(40):
        records = [
            (generator.choice(keys), generator.choice([None, b"", generator.randbytes(size)]))
            for size in generator.choices([1, 30, 700], k=generator.randrange(200))
        ]
        add_pairs(latest, records)
        log += records
    expected = {}
    for key, value in log:
        expected.pop(key, None)
        if key and value:
            expected[key] = value
    assert list_values(latest) == list(expected.values())
    assert list_values(LatestRecords.from_pairs(log)) == list(expected.values())
    assert latest.record_count == len(log)


def test_empty_log_has_no_values():
    assert list_values(LatestRecords.from_pairs([])) == []
