"""`yoda-stream models ...`."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from yoda_stream.cli.options import Broker, Config, Namespace
from yoda_stream.errors import ModelError

if TYPE_CHECKING:
    from yoda_stream.kafka.stores.model_log import Manifest, ModelRegistryState
    from yoda_stream.kafka.stores.model_transfer import ModelWriter

app = typer.Typer(no_args_is_help=True, help="List, publish, export, pin and roll back models.")
Version = Annotated[str, typer.Argument(help="A version that `models list` shows, or `live`.")]


@app.command("list")
def list_models(broker: Broker = None, namespace: Namespace = None, config: Config = None) -> None:
    """Show the versions that Kafka holds, oldest first."""

    async def print_versions(writer: ModelWriter) -> None:
        _print_versions(writer.reader.registry)

    _run_with_writer(print_versions, broker, namespace, config)


@app.command("publish")
def publish_model(
    model: Annotated[Path, typer.Argument(help="A model file, from `train` or `models export`.")],
    broker: Broker = None,
    namespace: Namespace = None,
    config: Config = None,
) -> None:
    """Broadcast a model file to the workers, without the gate, and print its version."""
    from yoda_stream.common.progress import log_step
    from yoda_stream.models.registry import open_scorer
    from yoda_stream.models.serialization import load_model

    info = open_scorer(load_model(model)).model.info

    async def upload_model(writer: ModelWriter) -> None:
        with log_step(f"publishing {model}"):
            if not await writer.publish_model(model, info, info.n_events):
                raise ModelError(f"{model}: the upload timed out")
        print(info.version)
        if (pinned := writer.reader.registry.pinned) not in (None, info.version):
            typer.echo(f"{pinned} is pinned, and serves until `models unpin`", err=True)

    _run_with_writer(upload_model, broker, namespace, config, create=True)


@app.command("export")
def export_model(
    version: Version,
    out: Annotated[
        Path | None, typer.Option(metavar="MODEL", help="By default, VERSION.safetensors.")
    ] = None,
    broker: Broker = None,
    namespace: Namespace = None,
    config: Config = None,
) -> None:
    """Save a version as a model file, and print the file's name."""
    from yoda_stream.models.serialization import save_model

    async def download_model(writer: ModelWriter) -> None:
        manifest = _find_manifest(writer.reader.registry, version)
        try:
            model = await writer.reader.download_model(manifest)
        except ModelError as error:
            raise ModelError(f"model {manifest.version}: {error}") from error
        # The version comes from the topic, and must not name another directory.
        path = out or Path(Path(f"{model.version}.safetensors").name)
        save_model(model, path)
        print(path)

    _run_with_writer(download_model, broker, namespace, config)


@app.command("pin")
def pin_model(
    version: Version, broker: Broker = None, namespace: Namespace = None, config: Config = None
) -> None:
    """Serve this version, whatever is published later, until `unpin`."""
    from yoda_stream.kafka.stores.model_log import PinRecord

    async def append_pin(writer: ModelWriter) -> None:
        resolved_version = _find_manifest(writer.reader.registry, version).version
        registry = await writer.append_record(PinRecord(resolved_version))
        _find_manifest(registry, resolved_version)
        _print_live_version(registry)

    _run_with_writer(append_pin, broker, namespace, config)


@app.command("unpin")
def unpin_model(broker: Broker = None, namespace: Namespace = None, config: Config = None) -> None:
    """Serve the newest version again."""
    from yoda_stream.kafka.stores.model_log import UnpinRecord

    async def append_unpin(writer: ModelWriter) -> None:
        _print_live_version(await writer.append_record(UnpinRecord()))

    _run_with_writer(append_unpin, broker, namespace, config)


@app.command("rollback")
def roll_back_model(
    broker: Broker = None, namespace: Namespace = None, config: Config = None
) -> None:
    """Pin the previous version."""
    from yoda_stream.kafka.stores.model_log import RollbackRecord

    async def append_rollback(writer: ModelWriter) -> None:
        if writer.reader.registry.previous is None:
            raise ModelError("there is no earlier version to roll back to")
        _print_live_version(await writer.append_record(RollbackRecord()))

    _run_with_writer(append_rollback, broker, namespace, config)


def _run_with_writer(
    action: Callable[[ModelWriter], Awaitable[None]],
    broker: str | None,
    namespace: str | None,
    config: Path | None,
    create: bool = False,
) -> None:
    import asyncio

    from yoda_stream.cli.common import load_command_settings
    from yoda_stream.kafka.admin.topics import ensure_topics
    from yoda_stream.kafka.stores.model_transfer import ModelWriter

    settings = load_command_settings(config, broker=broker, namespace=namespace)

    async def run_action() -> None:
        await ensure_topics(settings, create)
        async with ModelWriter.open(settings) as writer:
            await action(writer)

    asyncio.run(run_action())


def _find_manifest(registry: ModelRegistryState, version: str) -> Manifest:
    entry = registry.versions.get((registry.live or version) if version == "live" else version)
    if entry is None:
        raise ModelError(f"there is no version {version}; see `yoda-stream models list`")
    return entry.manifest


def _print_live_version(registry: ModelRegistryState) -> None:
    print(f"live: {registry.live or 'none'}{' (pinned)' if registry.pinned else ''}")


def _print_versions(registry: ModelRegistryState) -> None:
    from yoda_stream.cli.common import format_utc
    from yoda_stream.common.tables import print_table

    states = {
        registry.previous: "previous",
        registry.live: "live, pinned" if registry.pinned else "live",
    }
    rows = [
        (entry.manifest, entry.published_ms, states.get(key, ""))
        for key, entry in registry.versions.items()
    ]
    if registry.trends and registry.trends_ms:
        rows.append(
            (registry.trends, registry.trends_ms, f"until {format_utc(registry.trends_stale_ms)}")
        )
    print_table(
        ["VERSION", "ALGORITHM", "PUBLISHED", "EVENTS", "MB", "STATE"],
        (
            [
                manifest.version,
                manifest.info.algorithm,
                format_utc(published_ms),
                f"{manifest.info.n_events:,}",
                _format_megabytes(manifest),
                state,
            ]
            for manifest, published_ms, state in rows
        ),
    )
    if registry.rejection_count:
        typer.echo(
            f"models that the gate has refused in a row: {registry.rejection_count}", err=True
        )


def _format_megabytes(manifest: Manifest) -> str:
    return f"{manifest.n_bytes / 1e6:.1f}"
