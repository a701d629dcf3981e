"""`yoda-stream broker`."""

import contextlib
import signal
from pathlib import Path
from typing import Annotated

import typer

from yoda_stream.cli.options import Config


def run_broker(
    port: Annotated[
        int, typer.Option(min=1, max=65535, metavar="P", help="The port to listen on.")
    ] = 9092,
    data: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The directory that keeps its records between runs."),
    ] = None,
    config: Config = None,
) -> None:
    """Run a single-node Apache Kafka on loopback, until interrupted."""
    from yoda_stream.common.progress import show_progress
    from yoda_stream.demo.broker import LocalBroker
    from yoda_stream.settings import load_settings

    show_progress()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    local_broker = LocalBroker(load_settings(config), port, data)
    with contextlib.suppress(KeyboardInterrupt), local_broker:
        print(f"Kafka is ready at {local_broker.address}", flush=True)
        local_broker.wait()
