"""The `yoda-stream` command.

Commands import what they need when they run, so that `--help` loads none of it.
"""

import sys
from typing import Annotated

import typer

from yoda_stream.cli import (
    batch,
    broker,
    catalog,
    check,
    compact,
    demo,
    evaluate,
    experiments,
    history,
    models,
    offline,
    privacy,
    reproduce,
    topics,
    worker,
)
from yoda_stream.errors import YodaError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"yoda-stream {version('yoda-stream')}")
        raise typer.Exit


@app.callback()
def _handle_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    """A real-time session recommender that needs nothing but Kafka."""


app.command("demo")(demo.start_demo)
app.command("shop")(demo.run_shop)
app.command("compile")(demo.precompile_kernels)
app.command("broker")(broker.run_broker)
app.command("evaluate")(evaluate.evaluate_algorithms)
app.command("worker")(worker.start_worker)
app.command("train")(offline.train_model)
app.command("replay")(offline.replay_events)
app.command("batch")(batch.write_batch)
app.add_typer(check.app, name="check")
app.add_typer(catalog.app, name="catalog")
app.add_typer(topics.app, name="topics")
app.command("doctor")(topics.diagnose_cluster)
app.command("compact")(compact.run_compaction)
app.command("import")(history.import_history)
app.command("forget")(privacy.forget_visitors)
app.command("export")(privacy.export_visitors)
app.add_typer(models.app, name="models")
app.add_typer(experiments.app, name="experiments")
app.add_typer(reproduce.app, name="reproduce")


def main() -> None:
    """Run the command line, and print a `YodaError` as one line with exit status 1."""
    try:
        app(prog_name="yoda-stream")
    except YodaError as error:
        sys.exit(f"error: {error}")
