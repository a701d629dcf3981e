import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from yoda_stream.kernels.sparse_lists import MAX_LIST_LENGTH
from yoda_stream.kernels.top_k import PADDING, argsort_descending, select_top_k

SCORE = st.sampled_from([0.0, 0.25, 1.0]) | st.floats(0, 2.0**100, width=32)
SCORES = st.integers(0, 3 * PADDING).flatmap(lambda n: st.lists(SCORE, min_size=n, max_size=n))


def pad_scores(scores):
    """What lies past the last score is left over from other calls."""
    return np.array([*scores, *[9] * PADDING], np.float32)


def argsort_reference(scores):
    return sorted(range(len(scores)), key=lambda index: -scores[index])


@given(SCORES, st.integers(1, 2 * PADDING))
def test_top_k_equals_the_positive_prefix_of_a_stable_sort(scores, limit):
    selected = np.zeros(MAX_LIST_LENGTH + PADDING, np.int32)
    selected_count = select_top_k(pad_scores(scores), len(scores), limit, selected)

    assert selected[:selected_count].tolist() == sorted(
        index for index in argsort_reference(scores)[:limit] if scores[index]
    )


@given(SCORES)
def test_argsort_equals_a_stable_sort(scores):
    order = np.zeros(MAX_LIST_LENGTH + PADDING, np.int32)
    argsort_descending(pad_scores(scores), len(scores), np.zeros(len(order), np.float32), order)

    assert order[: len(scores)].tolist() == argsort_reference(scores)
