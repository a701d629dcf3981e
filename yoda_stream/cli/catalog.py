"""`yoda-stream catalog`."""

from pathlib import Path
from typing import Annotated

import typer

from yoda_stream.cli.options import Broker, Config, FeedFormat, Namespace

app = typer.Typer(no_args_is_help=True, help="Keep the live catalogue up to date.")


@app.command("push")
def push_feed(
    file: Annotated[Path, typer.Argument(help="The whole feed: a file or a directory of parts.")],
    format: FeedFormat = None,
    retire: Annotated[
        bool, typer.Option(help="Retire what the feed does not list; not for a partial feed.")
    ] = True,
    force: Annotated[
        bool,
        typer.Option(
            "--force",
            help="Publish a feed that takes over a fifth of the available items off sale or drops "
            "an attribute that a block rule reads, and retire despite broken rows.",
        ),
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the feed and count its changes; write nothing.")
    ] = False,
    broker: Broker = None,
    namespace: Namespace = None,
    config: Config = None,
) -> None:
    """Publish a feed's changes, and retire the items that it no longer lists."""
    import asyncio

    from yoda_stream.common.progress import log, show_progress
    from yoda_stream.inputs.files.load import read_catalog
    from yoda_stream.kafka.stores.catalog import push_catalog
    from yoda_stream.settings import load_settings

    show_progress()
    settings = load_settings(config, broker=broker, namespace=namespace)
    feed = read_catalog(file, settings.inputs, format)
    is_partial = not retire
    if retire and feed.report.n_unparsable and not force:
        retire = False
        log.warning(
            "warning: no item is retired, since the broken rows may list any; "
            "fix them, or add --force"
        )
    push = push_catalog(
        settings,
        feed.items_with_deleted,
        retire=retire,
        keep_ids=feed.rejected_ids,
        force=force,
        merge=is_partial,
        has_availability=feed.has_availability,
        dry_run=dry_run,
    )
    result = asyncio.run(push)
    off_sale = f"{result.off_sale:,} of {result.available_before:,} available items go off sale"
    print(f"dry run: {result}; {off_sale}" if dry_run else result)
