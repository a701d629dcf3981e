"""`yoda-stream import`: adding past sessions to history and profiles."""

from yoda_stream.cli import options
from yoda_stream.errors import InputError


def import_history(
    events: options.Events,
    catalog: options.Catalog = None,
    broker: options.Broker = None,
    format: options.Format = None,
    catalog_format: options.CatalogFormat = None,
    namespace: options.Namespace = None,
    config: options.Config = None,
) -> None:
    """Load past clicks as history, emitting no lists. Times that the stream covers are skipped."""
    import asyncio

    from yoda_stream.cli.common import format_utc, load_command_settings
    from yoda_stream.common.progress import log
    from yoda_stream.common.spill import SpillDirectory
    from yoda_stream.inputs.files.load import read_catalog, read_event_store
    from yoda_stream.inputs.validation import validate_item_ids
    from yoda_stream.kafka.stores.catalog import push_catalog
    from yoda_stream.kafka.stores.history_import import import_clicks

    settings = load_command_settings(config, broker=broker, namespace=namespace)
    spill = SpillDirectory.from_cache_directory(settings.cache_dir)
    store = read_event_store(events, settings.inputs, format, spill)
    if not any(bucket["consent"].any() for bucket in store.iterate_buckets()):
        raise InputError(f"{events}: no event has consent, so none may be stored")
    if catalog:
        feed = read_catalog(catalog, settings.inputs, catalog_format)
        for warning in validate_item_ids(store, feed.items_with_deleted):
            log.warning("warning: %s", warning)
        push = push_catalog(
            settings,
            feed.items_with_deleted,
            retire=False,
            merge=True,
            has_availability=feed.has_availability,
        )
        print(f"catalogue: {asyncio.run(push)}")
    result = asyncio.run(import_clicks(settings, store))
    if result.n_erased:
        print(f"{result.n_erased:,} events skipped as `forget` has erased their visitors")
    if not result.n_events and not result.n_overlapping:
        return
    if not result.n_events:
        raise InputError(f"{events}: all {result.n_overlapping:,} events overlap live events")
    print(
        f"history: {result.n_events:,} events in {result.n_sessions:,} sessions,"
        f" of which {result.n_renewed:,} were there already and are renewed;"
        f" {result.n_overlapping:,} events skipped as they overlap live events"
    )
    if result.n_replaced:
        print(f"{result.n_replaced:,} sessions replace copies imported in another time zone")
    if result.expiry_ms is None:
        print("these sessions do not expire: the history topic has no retention time")
    else:
        expiry = format_utc(result.expiry_ms)
        print(f"these sessions expire at {expiry}; import them again to renew them")
