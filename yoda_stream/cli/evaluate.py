"""`yoda-stream evaluate`."""

from pathlib import Path
from typing import Annotated

import typer

from yoda_stream.cli.options import Catalog, CatalogFormat, Config, Events, Exclude, Format, Top

Test = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Test on these events, and train on the others.")
]
Algorithms = Annotated[
    list[str] | None,
    typer.Option(
        "--algorithm",
        metavar="NAME",
        help="Repeat for each; by default the configured one, neighbours, popular and"
        " recently_viewed.",
    ),
]
Mode = Annotated[
    str,
    typer.Option(
        metavar="split|stream|papers",
        help="Train once; retrain as a worker would; or hide 20% of each customer's products.",
    ),
]
GroupBy = Annotated[
    str, typer.Option(metavar="session|user", help="Whose clicks a list is made from.")
]
Since = Annotated[
    str | None,
    typer.Option(
        metavar="TIME", help="Test from here on; by default, on the last tenth of events."
    ),
]
Until = Annotated[
    str | None, typer.Option(metavar="TIME", help="Stop here; a stream stops after 24 hours.")
]
PlacementName = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="Test this placement on its strategy's task, beside a simple baseline."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]
Plot = Annotated[Path | None, typer.Option(metavar="FILE", help="Draw a PNG, SVG or PDF.")]


def evaluate_algorithms(
    events: Events,
    test: Test = None,
    catalog: Catalog = None,
    algorithms: Algorithms = None,
    top: Top = None,
    exclude: Exclude = None,
    mode: Mode = "split",
    group_by: GroupBy = "session",
    since: Since = None,
    until: Until = None,
    placement: PlacementName = None,
    as_json: Json = False,
    plot: Plot = None,
    format: Format = None,
    catalog_format: CatalogFormat = None,
    config: Config = None,
) -> None:
    """Compare the accuracy and speed of algorithms on past clicks."""
    import msgspec

    from yoda_stream.common.progress import show_progress
    from yoda_stream.evaluation.display import print_evaluation
    from yoda_stream.evaluation.evaluate import evaluate
    from yoda_stream.settings import load_settings

    show_progress()
    if plot:
        from yoda_stream.evaluation import plots

        plots.check_plot_path(plot)
    evaluation = evaluate(
        events,
        catalog,
        test=test,
        algorithms=algorithms or (),
        mode=mode,
        group_by=group_by,
        since=since,
        until=until,
        placement=placement,
        settings=load_settings(
            config,
            top=top,
            exclude=exclude,
            inputs__format=format,
            inputs__catalog_format=catalog_format,
        ),
    )
    if as_json:
        print(msgspec.json.encode(evaluation).decode())
    else:
        print_evaluation(evaluation)
    if plot:
        plots.plot_evaluation(evaluation, plot)
