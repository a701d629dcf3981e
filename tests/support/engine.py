"""Small catalogues, models and engines with predictable lists."""

import json

import numpy as np

from yoda_stream.domain.click_frame import from_clicks
from yoda_stream.domain.types import Click, Item
from yoda_stream.engine.engine import Engine
from yoda_stream.engine.requests import RecommendRequest
from yoda_stream.kernels.latest_records import LatestRecords
from yoda_stream.models.history import History
from yoda_stream.models.registry import fit_model
from yoda_stream.settings import Settings
from yoda_stream.settings.model import ModelSettings

START_MS = 1_741_078_800_000
MINUTE_MS = 60_000
EMPTY_MODEL = fit_model(History.empty(), ModelSettings(algorithm="popular"))


def make_item(item_id, available=True, group_id=None, **attributes):
    return Item(item_id, available, group_id, attributes)


def make_popular_model(item_ids, catalog=()):
    """Return a model that ranks these items in this order, for everyone."""
    clicks = [
        Click(f"s{session}", item_id, START_MS + session)
        for session in range(len(item_ids))
        for item_id in item_ids[: session + 1]
    ]
    history = History.from_clicks(from_clicks(clicks), catalog)
    return fit_model(history, ModelSettings(algorithm="popular"))


def get_item_ids(message):
    return [entry["item_id"] for entry in message["items"]]


class EngineFixture(Engine):
    """An engine that numbers its own clicks."""

    def __init__(self, model=None, catalog=(), **settings):
        super().__init__(Settings(**settings), model or EMPTY_MODEL)
        self.upsert_items(*catalog)
        self.sent_count = 0

    def swap_model(self, scorer):
        self.catalog.create_model_rebuild(scorer).run_to_completion()

    def apply_settings(self, **settings):
        self.catalog.create_settings_rebuild(Settings(**settings)).run_to_completion()

    def restore_changelog(self, partition, records):
        for values in LatestRecords.from_pairs(records).iterate_values(2):
            self.restore_sessions(partition, values)

    def upsert_items(self, *items):
        self.update_catalog([(row.item_id, row) for row in items])

    def send_clicks(self, clicks, partition=0, arrival_ms=START_MS, emit_all=True):
        numbers = np.arange(self.sent_count, self.sent_count + len(clicks))
        self.sent_count += len(clicks)
        partitions = np.full_like(numbers, partition)
        arrival_times_ms = np.full_like(numbers, arrival_ms)
        messages = self.process_clicks(
            clicks, partitions, numbers, numbers, arrival_times_ms, emit_all
        )
        return [message and json.loads(message) for message in messages]

    def send_click(self, session_id, item_id, ts=None, partition=0, arrival_ms=START_MS, **fields):
        ts = START_MS + 1000 * self.sent_count if ts is None else ts
        return self.send_clicks([Click(session_id, item_id, ts, **fields)], partition, arrival_ms)[
            0
        ]

    def recommend(self, *args, **kwargs):
        return self.serve_request(RecommendRequest(*args, **kwargs))

    def get_clicked_items(self, session_id):
        session = self.inspect_session(session_id)
        return session and [click["item_id"] for click in session["clicks"]]
