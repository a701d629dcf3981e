from hypothesis import given
from hypothesis import strategies as st

from yoda_stream.kafka.client.bulk_scan import select_matches
from yoda_stream.kafka.protocol.batch_encoding import encode_batch
from yoda_stream.kafka.protocol.record_batches import RecordTable, read_batches

FIELDS = st.lists(st.sampled_from(b'a\xe1"\n\x00'), max_size=6).map(bytes)


def build_table(pairs):
    keys, values = zip(*pairs, strict=True)
    ((batch, *_),) = read_batches(0, bytes(encode_batch(keys, values)))
    return RecordTable.from_batches([batch])


@given(
    st.lists(st.lists(st.tuples(FIELDS, st.none() | FIELDS), min_size=1, max_size=5), max_size=3),
    st.lists(FIELDS.filter(len), max_size=3),
)
def test_search_keeps_every_record_that_contains_a_pattern(batches, patterns):
    def filter_matches(pairs):
        return [
            (key, value)
            for key, value in pairs
            if any(pattern in key or pattern in (value or b"") for pattern in patterns)
        ]

    selected = select_matches([build_table(pairs) for pairs in batches], patterns)
    actual = filter_matches(pair for records in selected for pair in records.get_pairs())
    assert actual == filter_matches(pair for pairs in batches for pair in pairs)


def test_search_drops_records_without_a_pattern():
    records = build_table([(b"a", b"user-1"), (b"b", b"user-2"), (b"user-2", None)])
    (selected,) = select_matches([records], [b"user-2"])
    assert selected.get_pairs() == [(b"b", b"user-2"), (b"user-2", None)]
