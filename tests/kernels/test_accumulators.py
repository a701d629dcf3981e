import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from yoda_stream.kernels.accumulators import pack_key, sort_top_keys, unpack_id


@given(st.lists(st.sampled_from([1e-9, 0.25, 0.5, 3.0, 1e9]), max_size=40), st.integers(1, 50))
def test_top_keys_are_sorted_by_score_then_id(scores, limit):
    keys = np.array([pack_key(score, id_) for id_, score in enumerate(scores)], np.int64)
    actual = [unpack_id(key) for key in keys[: sort_top_keys(keys, len(keys), limit)]]

    assert actual == sorted(range(len(scores)), key=lambda id_: -scores[id_])[:limit]
