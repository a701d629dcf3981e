import pytest
from aiokafka import codec
from hypothesis import given
from hypothesis import strategies as st

from yoda_stream.kafka.protocol.decompression import (
    MAX_BATCH_BYTES,
    MAX_BATCH_RECORDS,
    BatchRejectedError,
    decompress_batch,
)

ENCODERS = [
    (1, codec.gzip_encode),
    (2, codec.snappy_encode),
    (2, lambda data: codec.snappy_encode(data, xerial_compatible=False)),
    (3, codec.lz4_encode),
    (4, codec.zstd_encode),
]


def compress(encode, data):
    return memoryview(bytes(encode(data)))


@given(st.sampled_from(ENCODERS), st.binary(min_size=1), st.integers(1, 20_000))
def test_decompression_inverts_compression(encoder, pattern, repeat_count):
    codec_id, encode = encoder
    data = pattern * repeat_count
    assert decompress_batch(codec_id, compress(encode, data), 1) == data


@pytest.mark.parametrize(("codec_id", "encode"), ENCODERS)
def test_the_limits_are_exact(codec_id, encode):
    largest = compress(encode, bytes(MAX_BATCH_BYTES))
    assert len(decompress_batch(codec_id, largest, MAX_BATCH_RECORDS)) == MAX_BATCH_BYTES
    with pytest.raises(BatchRejectedError, match="500,000 records"):
        decompress_batch(codec_id, largest, MAX_BATCH_RECORDS + 1)
    with pytest.raises(BatchRejectedError, match="32 MiB"):
        decompress_batch(codec_id, compress(encode, bytes(MAX_BATCH_BYTES + 1)), 1)


@pytest.mark.parametrize(("codec_id", "encode"), [ENCODERS[0], ENCODERS[-1]])
def test_concatenated_frames_share_one_limit(codec_id, encode):
    frame = encode(bytes(MAX_BATCH_BYTES // 2))
    assert len(decompress_batch(codec_id, memoryview(frame * 2), 1)) == MAX_BATCH_BYTES
    with pytest.raises(BatchRejectedError):
        decompress_batch(codec_id, memoryview(frame * 3), 1)
