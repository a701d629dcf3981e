"""`yoda-stream train` and `replay`: the recommender on files, with no Kafka."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from yoda_stream.cli.options import Catalog, CatalogFormat, Config, Events, Exclude, Format, Top
from yoda_stream.errors import ModelError

_LINES_PER_WRITE = 1024


def train_model(
    events: Events,
    out: Annotated[Path, typer.Option(metavar="MODEL", help="The model file to write.")],
    catalog: Catalog = None,
    algorithm: Annotated[
        str | None, typer.Option(metavar="NAME", help="The algorithm; by default yoda.")
    ] = None,
    format: Format = None,
    catalog_format: CatalogFormat = None,
    config: Config = None,
) -> None:
    """Train a model on files, write it, and print its version."""
    from yoda_stream import api
    from yoda_stream.common.progress import log, show_progress

    show_progress()
    settings = api.load_settings(
        config,
        model__algorithm=algorithm,
        inputs__format=format,
        inputs__catalog_format=catalog_format,
    )
    if out.is_dir() or not out.parent.is_dir():
        raise ModelError(f"{out}: --out must name a file in a directory that exists")
    if any(path and path.resolve() == out.resolve() for path in (events, catalog)):
        raise ModelError(f"{out}: --out would overwrite an input")
    recommender = api.train(events, catalog, settings)
    recommender.save(out)
    info = recommender.model.info
    n_products = recommender.model.items.n_rows
    log.info(
        "wrote %s: %s from %s events in %s sessions, %s products",
        out,
        info.algorithm,
        *(f"{count:,}" for count in (info.n_events, info.n_sessions, n_products)),
    )
    print(info.version)


def replay_events(
    events: Events,
    model: Annotated[Path, typer.Option("--model", metavar="MODEL", help="A model file.")],
    catalog: Catalog = None,
    history: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Earlier events, to build profiles from.")
    ] = None,
    top: Top = None,
    exclude: Exclude = None,
    format: Format = None,
    catalog_format: CatalogFormat = None,
    config: Config = None,
) -> None:
    """Print the message that a worker would send for each event, in time order."""
    from itertools import islice

    from yoda_stream import api
    from yoda_stream.common.progress import log_step, show_progress

    show_progress()
    settings = api.load_settings(
        config,
        top=top,
        exclude=exclude,
        inputs__format=format,
        inputs__catalog_format=catalog_format,
    )
    messages = api.load(model, catalog, settings, history).replay(events)
    with log_step("replay"):
        while lines := list(islice(messages, _LINES_PER_WRITE)):
            sys.stdout.buffer.write(b"\n".join([*lines, b""]))
        sys.stdout.flush()
