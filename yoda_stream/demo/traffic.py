"""What the demo feeds to Kafka: a catalogue, past clicks, and live ones at a steady pace."""

import asyncio
import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from yoda_stream.common.clock import get_epoch_ms
from yoda_stream.common.progress import log
from yoda_stream.demo.followers import ListFollowers
from yoda_stream.demo.shop import Shop
from yoda_stream.domain.click_frame import to_clicks
from yoda_stream.domain.types import Click, Item
from yoda_stream.errors import BrokerError, InputError
from yoda_stream.inputs.files.load import read_events
from yoda_stream.inputs.files.sources import load_items
from yoda_stream.inputs.records.events import encode_click
from yoda_stream.inputs.validation import validate_item_ids
from yoda_stream.kafka.admin.topics import TopicNames
from yoda_stream.kafka.client.factory import open_producer
from yoda_stream.kafka.stores.catalog import push_catalog
from yoda_stream.kafka.stores.history_import import import_clicks
from yoda_stream.settings import Settings
from yoda_stream.settings.inputs import InputSettings

_N_ITEMS = 1400
_N_PAST_SESSIONS = 15_000
_SECONDS_BETWEEN_CLICKS = 3
_LIVE_FRACTION = 0.1
_ROWS_PER_SLICE = 10_000
_TICK_S = 0.02
_DELIVERY_ATTEMPTS = 3


@dataclass(frozen=True)
class Traffic:
    """A catalogue, optional history, and a source of live clicks."""

    catalog: list[Item]
    history: pl.DataFrame | None
    take_clicks: Callable[[int, int], list[Click]]
    """Takes a count and a timestamp for the clicks; returns fewer when they run out."""
    is_endless: bool = False
    show_lists: Callable[[list[bytes]], None] | None = None
    """Takes list messages, to which later clicks then react."""


def generate_traffic(rate: int) -> Traffic:
    """Return the generated shop, with enough concurrent shoppers for `rate` clicks a second.

    The catalogue is always the same. Session ids are new on each call, so no click is a duplicate.
    """
    shop = Shop(_N_ITEMS)
    seed = int(time.time()) % 1_000_000
    history = shop.generate_history(_N_PAST_SESSIONS, end_ms=get_epoch_ms(), seed=seed)
    shoppers = shop.create_live_shoppers(rate * _SECONDS_BETWEEN_CLICKS, seed)
    followers = ListFollowers(shop, shoppers, seed)
    return Traffic(
        shop.build_catalog(),
        history,
        followers.generate_clicks,
        is_endless=True,
        show_lists=followers.show_lists,
    )


def load_recorded_traffic(
    history_file: Path | None,
    events_file: Path | None,
    catalog_file: Path | None,
    settings: InputSettings,
    format: str | None,
) -> Traffic:
    """Read traffic from `history_file`, `events_file` and `catalog_file`.

    `settings` and `format` say how to parse them. Without `events_file`, the last tenth of the
    history becomes the live clicks.
    """
    history = read_events(history_file, settings, format).clicks if history_file else None
    if events_file:
        live = read_events(events_file, settings, format).clicks
    elif history is not None:
        n_past = int(len(history) * (1 - _LIVE_FRACTION))
        live = history.slice(n_past)
        history = history.head(n_past)
    else:
        raise InputError("a catalogue needs clicks: add --history or --events")
    catalog = load_items(catalog_file, settings)
    for warning in validate_item_ids(live, catalog):
        log.warning("warning: %s", warning)
    if history is None or not history["consent"].any():
        history = None
    else:
        # Beside clicks that are played now, a history of last year would count for nothing.
        history = history.with_columns(pl.col("ts") - pl.col("ts").max() + get_epoch_ms())
    pending_clicks = itertools.chain.from_iterable(
        map(to_clicks, live.iter_slices(_ROWS_PER_SLICE))
    )

    def take_clicks(count: int, now_ms: int) -> list[Click]:
        clicks = list(itertools.islice(pending_clicks, count))
        for click in clicks:
            click.ts = now_ms
        return clicks

    return Traffic(catalog, history, take_clicks)


async def import_initial_data(settings: Settings, traffic: Traffic) -> None:
    """Publish the catalogue and history of `traffic` to the namespace of `settings`."""
    log.info("catalogue: %s", await push_catalog(settings, traffic.catalog, retire=False))
    if traffic.history is not None:
        await import_clicks(settings, traffic.history)


async def send_traffic(
    settings: Settings, traffic: Traffic, rate: int, duration_s: float | None
) -> int:
    """Send the live clicks of `traffic` to the namespace of `settings`; return their count.

    It sends `rate` clicks a second, until they run out or `duration_s` has elapsed.
    """
    topic = TopicNames.from_settings(settings).clicks
    n_sent = 0
    async with open_producer(settings) as producer:
        started = time.monotonic()
        elapsed_s = 0.0
        while True:
            # After a delay it catches up, by a second's clicks at a time.
            n_due = min(math.ceil(elapsed_s * rate) - n_sent, rate)
            clicks = traffic.take_clicks(n_due, get_epoch_ms())
            deliveries = [
                await producer.send(topic, encode_click(click), click.session_id.encode())
                for click in clicks
            ]
            if deliveries:
                _, unacknowledged = await asyncio.wait(
                    deliveries, timeout=_DELIVERY_ATTEMPTS * settings.kafka.request_timeout_s
                )
                if unacknowledged:
                    raise BrokerError(f"Kafka at {settings.broker} does not acknowledge clicks")
                await asyncio.gather(*deliveries)
            n_clicks = sum(click.type != "impression" for click in clicks)
            n_sent += n_clicks
            elapsed_s = time.monotonic() - started
            if n_clicks < n_due or (duration_s is not None and elapsed_s >= duration_s):
                return n_sent
            await asyncio.sleep(_TICK_S)
