"""`yoda-stream reproduce`."""

from pathlib import Path
from typing import Annotated

import typer

from yoda_stream.cli.options import Config
from yoda_stream.errors import SettingsError

app = typer.Typer(no_args_is_help=True, help="Rerun the experiments of the two papers.")

Out = Annotated[Path, typer.Option(metavar="DIR", help="The directory for the plots.")]
Seeds = Annotated[int, typer.Option(min=1, metavar="N", help="How often to run each experiment.")]
MovieLens = Annotated[
    Path | None, typer.Option(metavar="FILE", help="MovieLens 100K: its u.data, or as events.")
]
Purchases = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A sparse set of purchases, as events.")
]


@app.command("yoda")
def reproduce_yoda(out: Out = Path(), seeds: Seeds = 3) -> None:
    """Figures 3 and 4 of Shahabi et al. 2001, and FLSH against an exact scan."""
    from yoda_stream.reproduction.flsh_recall import run_flsh_studies
    from yoda_stream.reproduction.study import report_studies
    from yoda_stream.reproduction.yoda import reproduce_figures

    _create_output_directory(out)
    report_studies(reproduce_figures(range(seeds)), out / "yoda.png")
    report_studies(run_flsh_studies(range(seeds)), out / "flsh.png")


@app.command("sarwar")
def reproduce_sarwar(
    movielens: MovieLens = None,
    purchases: Purchases = None,
    out: Out = Path(),
    seeds: Seeds = 3,
    config: Config = None,
) -> None:
    """The five studies of Sarwar et al. 2000, on either data set or both."""
    from yoda_stream.reproduction.sarwar import (
        MOVIES,
        PURCHASES,
        describe_clicks,
        read_customers,
        run_studies,
    )
    from yoda_stream.reproduction.study import report_studies
    from yoda_stream.settings import load_settings

    if not (movielens or purchases):
        raise SettingsError(
            "give --movielens or --purchases; docs/papers.md says where to get them"
        )
    _create_output_directory(out)
    inputs = load_settings(config).inputs
    sources = ("movielens", movielens, MOVIES), ("purchases", purchases, PURCHASES)
    data_sets = [
        (name, read_customers(path, inputs), parameters)
        for name, path, parameters in sources
        if path
    ]
    for name, clicks, parameters in data_sets:
        print(f"\n{name}: {describe_clicks(clicks)}")
        report_studies(run_studies(clicks, parameters, range(seeds)), out / f"sarwar-{name}.png")


def _create_output_directory(out: Path) -> None:
    from yoda_stream.common.progress import show_progress

    show_progress()
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SettingsError(f"{out}: {error.strerror}") from error
