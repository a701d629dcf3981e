import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chi2_contingency, chisquare

from tests.support.experiments import assign_by_formula
from yoda_stream.domain.assignment import Assignment, assign_arms

VISITOR_IDS = [f"visitor-{number}" for number in range(50_000)]


@settings(deadline=None, derandomize=True)
@given(
    st.from_regex(r"[A-Za-z0-9_-]{1,64}", fullmatch=True),
    st.lists(st.floats(0.01, 100), min_size=2, max_size=10),
    st.lists(st.text(min_size=1) | st.text('"\\u\n\t\x00\x1f\x7fé', min_size=1), max_size=20),
)
def test_arms_follow_the_documented_formula(name, weights, visitor_ids):
    arms = assign_arms(Assignment.from_weights(name, weights), visitor_ids)
    assert arms.tolist() == [assign_by_formula(name, weights, key) for key in visitor_ids]


def test_arms_get_their_share_of_sequential_ids():
    arms = assign_arms(Assignment.from_weights("trial", [45, 45, 10]), VISITOR_IDS)
    expected = np.array([0.45, 0.45, 0.1]) * len(VISITOR_IDS)
    assert chisquare(np.bincount(arms), expected).pvalue > 0.001


def test_experiments_with_similar_names_are_independent():
    first, second = (
        assign_arms(Assignment.from_weights(name, [1, 1]), VISITOR_IDS) for name in ("a1", "a2")
    )
    assert chi2_contingency(np.bincount(2 * first + second).reshape(2, 2)).pvalue > 0.001
