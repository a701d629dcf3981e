import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from yoda_stream.kernels.spans import intern_spans

# Few distinct bytes give many equal spans, and many that differ only in length or sign.
PIECES = st.lists(st.sampled_from([0, 1, 255]), max_size=20).map(bytes)


@given(st.lists(st.tuples(PIECES, st.integers(0, 1)), max_size=12), st.integers(1, 3))
def test_interned_spans_equal_a_dictionary(pairs, repeat_count):
    pairs *= repeat_count
    sizes = np.array([len(piece) for piece, _ in pairs], np.int64)
    data = np.frombuffer(b"".join(piece for piece, _ in pairs), np.uint8)
    stops = sizes.cumsum()
    spans = intern_spans(data, stops - sizes, stops, np.array([group for _, group in pairs]))
    distinct = list(dict.fromkeys(pairs))
    assert spans.codes.tolist() == [distinct.index(pair) for pair in pairs]
    assert spans.data.tobytes() == b"".join(piece for piece, _ in distinct)
