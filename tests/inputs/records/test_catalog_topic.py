import json
import random

import pytest

from yoda_stream.inputs.records.catalog import CatalogReader
from yoda_stream.inputs.records.catalog_topic import CatalogTopicReader
from yoda_stream.inputs.records.outcomes import RecordError
from yoda_stream.limits import MAX_ID_LENGTH, MAX_MESSAGE_BYTES

USUAL = {"item_id": "a", "available": False, "group_id": "g", "title": "A | B", "price": 2.5}
USUAL |= {"category": "Mugs, red", "tags": ["x", " y"], "weight": 3, "organic": True}
NAMES = [*USUAL, "in_stock", "Price", "Item ID", "shoe size", "__deleted", "__op", "sku", "", "\0"]
VALUES = [None, True, False, 0, 7, 1.5, 2**53, -1e300, 10**400, [], [""], [1], ["a"], {"a": 1}]
VALUES += ["", "d", "0", "NA", " a", "a\xa0", "a|b", "a,b", '["a"]', "{a}", "1,5", "no"]
VALUES += ["x" * (MAX_ID_LENGTH + 1)]
BROKEN = [None, b"", b"[]", b"{", b'{"item_id": "\xff"}', b'\xef\xbb\xbf{"item_id": "a"}', b"{}"]
BROKEN += [b'{"item_id": "a", "title": "%b"}' % (b"x" * MAX_MESSAGE_BYTES)]


@pytest.mark.parametrize("batch_size", [1, 50, 1000])
def test_batches_equal_the_general_reader(batch_size):
    records = [USUAL | {name: value} for name in NAMES for value in VALUES]
    records += [{key: USUAL[key] for key in USUAL if key != name} for name in NAMES]
    values = [json.dumps(record).encode() for record in records] + BROKEN
    random.Random(0).shuffle(values)
    messages = [(b"key", value) for value in values]
    general_reader = CatalogReader()
    reader = CatalogTopicReader()

    for start in range(0, len(messages), batch_size):
        batch = messages[start : start + batch_size]
        expected_changes = []
        expected_errors = {}
        for index, message in enumerate(batch):
            try:
                expected_changes.append(general_reader.read_message(*message))
            except RecordError as error:
                expected_errors[index] = str(error)

        changes, errors = reader.read_messages(batch)

        assert changes == expected_changes
        assert {index: str(error) for index, error in errors.items()} == expected_errors
