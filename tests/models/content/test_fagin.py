import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from yoda_stream.models.content.fagin import MAXIMUM, PRODUCT, run_a0

GRADES = arrays(
    np.float32,
    st.tuples(st.integers(1, 4), st.integers(0, 30)),
    elements=st.integers(0, 8).map(lambda eighths: eighths / 8),
    fill=st.nothing(),
)


def select_candidates(grades, limit, rule):
    object_count = grades.shape[1]
    orders = np.argsort(-grades, axis=1).astype(np.int32)
    seen_counts = np.zeros(object_count, np.int32)
    candidates = np.zeros(object_count, np.int32)
    combined_grades = np.zeros(object_count, np.float32)
    candidate_count = run_a0(
        orders, grades, object_count, limit, rule, seen_counts, candidates, combined_grades
    )
    assert not seen_counts.any()
    return candidates[:candidate_count], combined_grades[:candidate_count]


@pytest.mark.parametrize(("rule", "combine"), [(PRODUCT, np.prod), (MAXIMUM, np.max)])
@given(grades=GRADES, limit=st.integers(1, 12))
def test_a0_equals_brute_force(rule, combine, grades, limit):
    candidates, combined_grades = select_candidates(grades, limit, rule)
    expected = combine(grades, axis=0)

    assert len(set(candidates)) == len(candidates)
    assert combined_grades.tolist() == expected[candidates].tolist()
    assert sorted(combined_grades)[-limit:] == sorted(expected)[-limit:]


@pytest.mark.parametrize(("rule", "max_candidates"), [(PRODUCT, 1000), (MAXIMUM, 20)])
def test_a0_reads_only_a_prefix_of_long_lists(rule, max_candidates):
    grades = np.random.default_rng(0).random((2, 10_000), np.float32)

    assert len(select_candidates(grades, 10, rule)[0]) <= max_candidates
