"""Shahabi et al. 2001, formula by formula."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tests.support.baskets import score_basket, train_scorer
from yoda_stream.domain.feature_matrix import EVENT, build_matrices
from yoda_stream.domain.types import Item
from yoda_stream.errors import ModelError
from yoda_stream.models.yoda_paper import clustering
from yoda_stream.models.yoda_paper.terms import extract_catalog_terms
from yoda_stream.models.yoda_paper.wish_lists import (
    BucketIndex,
    build_wish_list,
    compute_group_grades,
    select_top_by_a0,
    vote_by_mode,
)

LOW = 1  # Of four terms: 0.25, 0.75 and 1.
MEDIUM = 3
HIGH = 4
TERMS = arrays(np.int8, st.tuples(st.integers(1, 60), st.just(4)), elements=st.integers(1, 5))
FAVORITES = arrays(np.int64, 4, elements=st.integers(1, 5))


def test_voting_matches_the_papers_example():
    rock = np.array([[HIGH], [HIGH], [LOW], [MEDIUM], [HIGH], [HIGH]], np.int8)

    assert vote_by_mode(rock, np.arange(6), 4).tolist() == [HIGH]


def test_tied_vote_goes_to_the_higher_term():
    rock = np.array([[LOW], [MEDIUM], [LOW], [MEDIUM], [HIGH]], np.int8)

    assert vote_by_mode(rock, np.arange(5), 4).tolist() == [MEDIUM]


def test_aggregation_matches_the_papers_example():
    item = {"Rock": "low", "Pop": "low", "Vocal": "low", "Soundtrack": "high", "Classic": "medium"}
    favored = {"Rock": HIGH, "Pop": HIGH, "Vocal": MEDIUM, "Soundtrack": MEDIUM, "Classic": LOW}
    names, terms = extract_catalog_terms([Item("i", attributes=item)], 4, 10)
    grades = compute_group_grades(terms, np.array([favored[name] for name in names]), 4)

    assert grades[:, 0].tolist() == [0.25 * 0.75, 0.75 * 1, 1 * 0.25]
    assert select_top_by_a0(grades, 1)[1].tolist() == [0.75]


@given(TERMS, FAVORITES, st.integers(1, 70))
def test_a0_equals_brute_force(terms, favorites, cut_off):
    preferences = (terms * favorites).max(axis=1) / 25
    expected = np.argsort(-preferences, kind="stable")[:cut_off]
    best, values = select_top_by_a0(compute_group_grades(terms, favorites, 5), cut_off)

    assert best.tolist() == expected.tolist()
    assert values == pytest.approx(preferences[expected])


@given(TERMS, FAVORITES)
def test_flsh_that_visits_every_bucket_is_exact(terms, favorites):
    actual, _ = build_wish_list(terms, BucketIndex.build(terms, 5, 0), favorites, 5, 10, len(terms))

    assert (
        actual.tolist()
        == select_top_by_a0(compute_group_grades(terms, favorites, 5), 10)[0].tolist()
    )


def test_flsh_fetches_buckets_matching_the_highest_favorite_first():
    terms = np.random.default_rng(0).integers(1, 4, (3000, 5)).astype(np.int8)
    fetched = BucketIndex.build(terms, 3, 0).fetch_items(
        np.array([3, 1, 2, 3, 1]), 100
    )  # Figure 2's.

    assert 100 <= len(fetched) < 300
    assert terms[fetched][:, [0, 3]].mean() > 2.9


def test_properties_are_extracted_from_catalog_attributes():
    items = [
        Item(str(price), attributes={"price": price, "kind": kind, "shop": "ours"})
        for price, kind in [(5, "mug"), (7, "mug"), (90, "pot"), (4000, "urn")]
    ]
    names, terms = extract_catalog_terms([*items], 4, 10)

    assert names == ["price", "kind: mug"]
    assert terms.T.tolist() == [[1, 2, 3, 4], [HIGH, HIGH, LOW, LOW]]


SESSIONS = st.lists(st.lists(st.integers(0, 5), min_size=1, max_size=8), min_size=2, max_size=8)


@given(SESSIONS, st.lists(st.integers(0, 2), min_size=6, max_size=6), st.integers(1, 2))
def test_pped_matches_the_dense_reference(sessions, concept_by_item, order):
    events = np.zeros(sum(map(len, sessions)), EVENT)
    events["item"] = np.concatenate(sessions)
    events["view_ms"] = 30_000
    cell_ptr, cells = build_matrices(np.cumsum([0, *map(len, sessions)]), events, order)
    concepts = clustering.find_concepts(cells, np.array(concept_by_item, np.int32))
    n_rows = concepts.n_concepts + len(concepts.pairs)
    labels = np.arange(len(sessions)) % 2
    matrices = clustering.SparseMatrices.from_sessions(
        cell_ptr, cells, concepts, np.zeros(n_rows, np.int32)
    )
    actual = clustering.compute_pped(
        matrices, clustering.compute_cluster_means(matrices, labels, n_rows), 2
    )

    dense = np.zeros((len(sessions), 4, 3, 3))  # Previous concept or none, concept, plane.
    for matrix, items in zip(dense, sessions, strict=True):
        path = [concept_by_item[item] for item in items]
        for index, concept in enumerate(path):
            for previous in [3, path[index - 1]][: min(order, index + 1)]:
                matrix[previous, concept] += 1, (index + 1) / len(path), 0.5
        matrix[..., 1] /= np.maximum(matrix[..., 0], 1)
    for cluster in range(2):
        differences = (dense - dense[labels == cluster].mean(axis=0)) * (dense[..., :1] > 0)
        assert actual[:, cluster] == pytest.approx(
            np.sqrt((differences**2).sum(axis=(1, 2, 3))), abs=0.01
        )


def test_similarities_are_spread_over_the_terms():
    similarities = np.array([[0.5, 0.4, 0.3], [0.2, 0.2, 0.2], [0.8, 0, 0]])

    assert clustering.fuzzify_similarities(similarities, 5).tolist() == [
        [5, 3, 1],
        [5, 5, 5],
        [5, 0, 0],
    ]


CDS = [
    Item(f"{style}{n}", attributes={"style": style, "rock": rock, "jazz": jazz})
    for style, rock, jazz in [("rock", "high", "low"), ("jazz", "low", "high")]
    for n in range(4)
]
BASKETS = [["rock0", "rock1"], ["jazz0", "jazz1"]] * 5


def test_score_is_the_maximum_of_similarity_times_preference():
    scorer = train_scorer(BASKETS, "yoda-paper", CDS, terms=4, max_distance=10)
    actual = score_basket(scorer, ["rock0"])

    # Its own cluster is High and the other Low; each prefers its style at 1 and the other at 0.25.
    assert actual == {f"rock{n}": 1 for n in (1, 2, 3)} | {f"jazz{n}": 0.25 for n in range(4)}
    assert list(actual)[:4] == ["rock1", "rock2", "rock3", "jazz0"], (
        "ties go by popularity, then id"
    )
    assert sorted(cluster.favorites[0] for cluster in scorer.summarize_clusters()) == [
        "jazz (4 of 4)",
        "rock (4 of 4)",
    ]


def test_session_beyond_max_distance_has_no_cluster():
    assert score_basket(train_scorer(BASKETS, "yoda-paper", CDS, max_distance=0.5), ["rock3"]) == {}


def test_concepts_by_attribute_classify_an_unclicked_item():
    by_item, by_style = (
        score_basket(train_scorer(BASKETS, "yoda-paper", CDS, concept=concept), ["jazz3"])
        for concept in (None, "style")
    )

    assert by_item["rock0"] == by_item["jazz0"]
    assert by_style["rock0"] < by_style["jazz0"]


def test_unknown_concept_attribute_is_rejected():
    with pytest.raises(ModelError, match="no catalogue item has 'genre'"):
        train_scorer(BASKETS, "yoda-paper", CDS, concept="genre")
