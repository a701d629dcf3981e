"""`yoda-stream batch`: a file of lists, for mailings and static pages."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from yoda_stream.cli import options
from yoda_stream.errors import InputError, SettingsError

if TYPE_CHECKING:
    from yoda_stream.domain.types import Item
    from yoda_stream.engine.engine import Engine
    from yoda_stream.settings import Settings


def write_batch(
    out: Annotated[Path, typer.Option(metavar="FILE", help="The .csv or .parquet file to write.")],
    placement: Annotated[str, typer.Option(metavar="NAME", help="The placement.")] = "home",
    top: options.Top = None,
    exclude: options.Exclude = None,
    users_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Only these user ids, one a line.")
    ] = None,
    model: Annotated[
        Path | None,
        typer.Option("--model", metavar="MODEL", help="A model file, to run without Kafka."),
    ] = None,
    history: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="With --model: events to build profiles from."),
    ] = None,
    catalog: options.Catalog = None,
    format: options.Format = None,
    catalog_format: options.CatalogFormat = None,
    broker: options.Broker = None,
    namespace: options.Namespace = None,
    config: options.Config = None,
) -> None:
    """Write a list for each user, or for each item if the placement's strategy is about items."""
    import asyncio

    from yoda_stream.cli.common import load_command_settings
    from yoda_stream.common.clock import get_epoch_ms
    from yoda_stream.common.progress import log, log_step
    from yoda_stream.common.table_files import check_table_path, write_table
    from yoda_stream.engine import batch_lists
    from yoda_stream.engine.requests import RecommendRequest
    from yoda_stream.inputs.files.id_files import read_ids
    from yoda_stream.kafka.stores.serving_state import load_live_engine

    settings = load_command_settings(
        config,
        broker=broker,
        namespace=namespace,
        top=top,
        exclude=exclude,
        inputs__format=format,
        inputs__catalog_format=catalog_format,
    )
    if placement not in settings.placements:
        choices = ", ".join(settings.placements)
        raise SettingsError(f"unknown placement {placement!r}; choose from {choices}")
    if exclude:
        override = settings.placements[placement].model_copy(update={"exclude": exclude})
        placements = settings.placements | {placement: override}
        settings = settings.model_copy(update={"placements": placements})
    strategy = settings.placements[placement].strategy
    is_per_person = strategy not in batch_lists.ITEM_STRATEGIES
    check_table_path(out)
    if any(path and path.resolve() == out.resolve() for path in (history, catalog, users_file)):
        raise InputError(f"{out}: --out would overwrite an input")
    if model is None and (history or catalog):
        raise InputError("--history and --catalog need --model; without it, Kafka supplies both")
    if users_file and not is_per_person:
        raise InputError(f"--users-file does not apply: {strategy} gives a list for each item")
    if is_per_person and not settings.profiles.enabled:
        raise SettingsError(f"the placement {placement!r} needs profiles.enabled = true")
    if is_per_person and model and not history:
        raise InputError(f"with --model, the placement {placement!r} needs --history")
    user_ids = read_ids("user id", (), users_file) if users_file else None

    items: Sequence[Item]
    if model:
        engine, items = _load_offline_engine(
            settings, model, catalog, history if is_per_person else None
        )
    else:
        engine, items = asyncio.run(load_live_engine(settings, is_per_person))
    request = RecommendRequest(placement=placement, top=top, now_ms=get_epoch_ms())
    if is_per_person:
        people, unknown_count = batch_lists.select_people(engine, user_ids)
        if unknown_count:
            log.warning("warning: %s user ids have no profile", f"{unknown_count:,}")
        subjects = f"{len(people):,} people"
        chunks = batch_lists.build_person_lists(engine, people, request, items)
    else:
        item_ids = sorted({item.item_id for item in items} or engine.model.items.item_ids)
        subjects = f"{len(item_ids):,} items"
        chunks = batch_lists.build_item_lists(engine, item_ids, request, items)
    with log_step(f"listing for {subjects}"):
        row_count = write_table(chunks, out)
    print(f"wrote {out}: {row_count:,} rows for {subjects}")


def _load_offline_engine(
    settings: Settings, model: Path, catalog: Path | None, history: Path | None
) -> tuple[Engine, list[Item]]:
    from yoda_stream.engine.engine import Engine
    from yoda_stream.engine.profiles.tracker import ProfileMode
    from yoda_stream.inputs.files.sources import load_clicks, load_items
    from yoda_stream.models.serialization import load_model

    engine = Engine(settings, load_model(model), durable=False)
    items = load_items(catalog, settings.inputs)
    engine.update_catalog([(item.item_id, item) for item in items])
    if history:
        engine.profiles.enable_mode(ProfileMode.LOCAL)
        engine.profiles.add_history(load_clicks(history, settings.inputs))
    return engine, items
