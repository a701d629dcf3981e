"""The `worker` command."""

from typing import Annotated

import typer

from yoda_stream.cli import options


def start_worker(
    broker: options.Broker = None,
    web_port: Annotated[
        int | None, typer.Option(metavar="P", help="The port of the probes, API and console.")
    ] = None,
    no_compaction: Annotated[
        bool, typer.Option("--no-compaction", help="Never retrain; leave that to others.")
    ] = False,
    top: options.Top = None,
    exclude: options.Exclude = None,
    namespace: options.Namespace = None,
    config: options.Config = None,
) -> None:
    """Turn clicks into lists until stopped. Start more workers to scale."""
    import functools

    from yoda_stream.settings import find_settings_file, load_settings
    from yoda_stream.worker.app import run_worker

    path = find_settings_file(config)
    load = functools.partial(
        load_settings,
        path,
        broker=broker,
        namespace=namespace,
        top=top,
        exclude=exclude,
        web__port=web_port,
        compaction__enabled=False if no_compaction else None,
    )
    run_worker(load, path)
