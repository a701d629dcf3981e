from aiokafka.partitioner import murmur2
from hypothesis import given
from hypothesis import strategies as st

from yoda_stream.kafka.protocol.partitioner import partition_session_ids


@given(st.lists(st.text(max_size=40)), st.integers(1, 4096))
def test_partitions_match_the_java_partitioner(session_ids, n_partitions):
    expected = [(murmur2(text.encode()) & 0x7FFFFFFF) % n_partitions for text in session_ids]
    assert partition_session_ids(session_ids, n_partitions).tolist() == expected
