"""The commands that need nothing but this machine: `demo`, `shop` and `compile`."""

import contextlib
import signal
from pathlib import Path
from typing import Annotated, get_args

import typer

from yoda_stream.cli import options

Duration = Annotated[
    float | None,
    typer.Option(min=0, metavar="S", help="Stop this many seconds after the first click."),
]
Rate = Annotated[int, typer.Option(min=1, max=10_000, metavar="N", help="Clicks a second.")]


def start_demo(
    history: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Past clicks to learn from.")
    ] = None,
    events: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Clicks to play live; by default the history's last tenth."
        ),
    ] = None,
    catalog: options.Catalog = None,
    format: options.Format = None,
    catalog_format: options.CatalogFormat = None,
    duration: Duration = None,
    rate: Rate = 100,
    browser: Annotated[bool, typer.Option(help="Open the console, from a terminal.")] = True,
    config: options.Config = None,
) -> None:
    """Run Kafka, a worker and a shop on this machine: a generated one, or yours from files."""
    _stop_on_sigterm()
    with contextlib.suppress(KeyboardInterrupt):
        from yoda_stream.cli.common import load_command_settings
        from yoda_stream.demo.runner import run_demo
        from yoda_stream.demo.traffic import generate_traffic, load_recorded_traffic

        settings = load_command_settings(config, inputs__catalog_format=catalog_format)
        if history or events or catalog:
            traffic = load_recorded_traffic(history, events, catalog, settings.inputs, format)
        else:
            traffic = generate_traffic(rate)
        run_demo(settings, traffic, rate, duration, browser)


def run_shop(
    namespace: Annotated[
        str, typer.Option(help="Required, since generated products must not reach a real shop.")
    ],
    broker: options.Broker = None,
    duration: Duration = None,
    rate: Rate = 100,
    config: options.Config = None,
) -> None:
    """Publish the generated shop's catalogue, history and live clicks, until stopped."""
    _stop_on_sigterm()
    with contextlib.suppress(KeyboardInterrupt):
        import asyncio

        from yoda_stream.cli.common import load_command_settings
        from yoda_stream.demo.traffic import generate_traffic, import_initial_data, send_traffic

        settings = load_command_settings(config, broker=broker, namespace=namespace)
        traffic = generate_traffic(rate)
        asyncio.run(import_initial_data(settings, traffic))
        print(f"sent {asyncio.run(send_traffic(settings, traffic, rate, duration)):,} clicks")


def precompile_kernels(
    all_algorithms: Annotated[
        bool, typer.Option("--all", help="For every algorithm, not only the one that is set.")
    ] = False,
    training: Annotated[
        bool, typer.Option(help="For training too, not only for a worker's start.")
    ] = True,
    config: options.Config = None,
) -> None:
    """Compile the kernels now, so that no later start waits for that."""
    from yoda_stream.common.progress import show_progress
    from yoda_stream.demo.precompile import compile_all_kernels, compile_serving_kernels
    from yoda_stream.settings import load_settings
    from yoda_stream.settings.model import Algorithm

    show_progress()
    algorithm = load_settings(config).model.algorithm
    algorithms = get_args(Algorithm) if all_algorithms else (algorithm,)
    if training:
        # The gate compares a model with `popular`.
        compile_all_kernels(list(dict.fromkeys((*algorithms, "popular"))))
    else:
        compile_serving_kernels(algorithms)


def _stop_on_sigterm() -> None:
    """Handle SIGTERM as SIGINT, which a background job of a shell script inherits as ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
