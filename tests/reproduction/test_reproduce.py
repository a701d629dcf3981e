"""The papers' experiments, at reduced sizes."""

import numpy as np
import pytest

from yoda_stream.errors import YodaError
from yoda_stream.models.history import History
from yoda_stream.models.registry import fit_model
from yoda_stream.models.yoda_paper.wish_lists import compute_group_grades
from yoda_stream.reproduction import flsh_recall, sarwar, yoda
from yoda_stream.reproduction.synthetic import N_CLUSTERS, N_TERMS, SyntheticBenchmark
from yoda_stream.settings.model import ModelSettings


def parse_means(output, title, series):
    """Return the means in one row of one printed table."""
    rows = output.partition(f"\n{title}:")[2].splitlines()
    row = next(row for row in rows if row.startswith(f"{series}  ")).removeprefix(series)
    return [float(word.replace(",", "")) for word in row.split()[::2]]


def test_generated_users_match_the_papers_description():
    benchmark = SyntheticBenchmark(n_items=5000, n_properties=10, seed=0)
    users = benchmark.generate_users(180)
    lengths = users.known["session_id"].value_counts()["count"]
    terms = benchmark.terms[users.known["item_id"].cast(int).to_numpy()]
    favorites = benchmark.favorites[users.known["session_id"].cast(int).to_numpy() % N_CLUSTERS]

    assert 24 <= lengths.min() < lengths.max() == 30
    # 70% are the cluster's own, with a mean rating of 0.7; any other term agrees one time in ten.
    assert (terms == favorites).mean() == pytest.approx(0.7 * 0.73 + 0.3 * 0.13, abs=0.03)
    assert users.known.join(users.hidden, ["session_id", "item_id"]).is_empty()


def test_voted_favorites_leave_most_of_the_papers_wish_list_tied():
    benchmark = SyntheticBenchmark(n_items=5000, n_properties=10, seed=0)
    history = History.from_clicks(
        benchmark.generate_users(500).known, benchmark.build_catalog(), None
    )
    voted = fit_model(history, ModelSettings(algorithm="yoda-paper")).arrays["favourites"]
    preferences = [compute_group_grades(benchmark.terms, row, N_TERMS).max(axis=0) for row in voted]

    assert sorted(voted.tolist()) == sorted(benchmark.favorites.tolist())
    assert np.mean([(row == row.max()).sum() for row in preferences]) == pytest.approx(780, abs=10)


def test_reproduce_yoda_reports_each_figure(command, monkeypatch, tmp_path):
    for name, levels in ("USERS", (90,)), ("ITEMS", (1000,)), ("CUT_OFFS", (50,)):
        monkeypatch.setattr(yoda, name, levels)
    monkeypatch.setattr(flsh_recall, "SIZES", (3000,))
    output = command("reproduce", "yoda", "--seeds=1", "--out", tmp_path / "plots")

    for series in ("yoda-paper", "BNN", "yoda"):
        assert (
            1
            < parse_means(output, "Figure 4a", series)[0]
            < parse_means(output, "Figure 4a", "ceiling")[0]
        )
    assert parse_means(output, "FLSH against an exact scan", "yoda")[0] > 80
    assert {path.name for path in (tmp_path / "plots").iterdir()} == {"yoda.png", "flsh.png"}


def test_reproduce_sarwar_reads_movielens_as_published(command, monkeypatch, tmp_path):
    random = np.random.default_rng(0)
    lines = [
        f"{user}\t{20 * (user % 3) + item}\t4\t{874_724_710 + 100 * user + index}\n"
        for user in range(60)
        for index, item in enumerate(random.permutation(20)[:10])
    ]
    (tmp_path / "u.data").write_text("".join(lines))
    monkeypatch.setattr(sarwar, "MOVIES", sarwar.StudyParameters(10, 3, 0.1, (5, 10), (3,)))
    monkeypatch.setattr(sarwar, "DENSITIES", (20, 100))
    monkeypatch.chdir(tmp_path)
    output = command("reproduce", "sarwar", "--movielens=u.data", "--seeds=1")

    assert "60 customers, 60 products, sparsity 0.8333" in output
    for series in ("original", "SVD", "rules", "yoda"):
        assert (
            parse_means(output, "Density", series)[1]
            > 1.5 * parse_means(output, "Density", "popular")[1]
        )
    assert len(parse_means(output, "Neighbourhood type", "SVD")) == 2
    assert (tmp_path / "sarwar-movielens.png").read_bytes().startswith(b"\x89PNG")


def test_reproduce_sarwar_rejects_missing_or_malformed_data(command, tmp_path):
    (tmp_path / "u.data").write_text("user,item\n1,2\n")

    with pytest.raises(YodaError, match="give --movielens or --purchases"):
        command("reproduce", "sarwar")
    with pytest.raises(YodaError, match="not a file of user, item"):
        command("reproduce", "sarwar", "--movielens", tmp_path / "u.data")
    (tmp_path / "u.data").write_text("1\t2\t3\t881250949\n\n1\t3\n")
    with pytest.raises(YodaError, match="line 3: expected user, item"):
        command("reproduce", "sarwar", "--movielens", tmp_path / "u.data")
    (tmp_path / "u.data").write_text("")
    with pytest.raises(YodaError, match="holds no ratings"):
        command("reproduce", "sarwar", "--movielens", tmp_path / "u.data")
