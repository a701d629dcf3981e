"""Returning visitors for tests on Kafka, and the check of the profiles topic against history."""

import asyncio
import collections

from tests.support.kafka import read_topic
from tests.support.stream import make_click
from yoda_stream.domain.click_frame import from_clicks
from yoda_stream.domain.types import Click
from yoda_stream.engine.profiles import entries
from yoda_stream.engine.profiles.lookups import get_session_key
from yoda_stream.engine.sessions.frames import summarize_records
from yoda_stream.kafka.protocol.headers import IMPORT_HEADER
from yoda_stream.kafka.protocol.profile_messages import SNAPSHOT_HEADER, decode_messages
from yoda_stream.kafka.stores.history_import import import_clicks

_DEVICE_COUNT = 300
_DAY_S = 86_400


def import_events(settings, events):
    asyncio.run(import_clicks(settings, from_clicks([Click(**event) for event in events])))


class SharedDevices:
    """Devices whose `history` has an anonymous visit, then one by each of two users."""

    def __init__(self, generator, item_ids):
        self._random = generator
        self.history = [
            make_click(
                f"past-{device}-{day}",
                generator.choice(item_ids),
                day * _DAY_S + device,
                visitor_id=f"device-{device}",
                user_id=user and f"{user}-{device}",
            )
            for day, user in enumerate((None, "first-user", "second-user"), -3)
            for device in range(_DEVICE_COUNT)
            for _ in range(2)
        ]

    def draw_identities(self):
        """Return the identity fields of each click of a new session, which may log in midway."""
        device = self._random.randrange(_DEVICE_COUNT)
        user = self._random.choice((None, "first-user", "second-user"))
        anonymous = {"visitor_id": f"device-{device}", "consent": self._random.random() < 0.9}
        known = anonymous | {"user_id": user and f"{user}-{device}"}
        return [anonymous] * self._random.randint(0, 2) + [known] * self._random.randint(1, 3)


def find_snapshot_seqs(stream):
    """Return the session id and `seq` of each list that a snapshot may have triggered."""
    return {
        (get_session_key(reply).decode(), message.offset())
        for message in read_topic(stream.settings.broker, stream.names.clicks)
        if SNAPSHOT_HEADER in dict(message.headers() or ())
        for reply in decode_messages(message.value())
    }


def check_profiles(history_messages, profile_messages):
    """Count the sessions of history that are not in their own profile exactly once."""
    expected = collections.Counter()
    imported_keys = set()
    summaries = summarize_records([message.value() for message in history_messages])
    for message, session in zip(history_messages, summaries, strict=True):
        if session.user_ids:
            profile_key = entries.build_profile_key(entries.USER, session.user_ids[0])
        else:
            profile_key = entries.build_profile_key(entries.VISITOR, session.visitor_id)
        key = profile_key + entries.compute_entry_id(message.key())
        expected[key] = 1
        if IMPORT_HEADER in (message.headers() or ()):
            imported_keys.add(key)
    stored = collections.Counter()
    for message in profile_messages:
        entry, size = entries.decode_entry(message.value())
        is_copy = size == len(message.value())
        if not entry.is_login and not is_copy:
            # An import writes its records again, under the same keys.
            is_repeated_import = message.key() in imported_keys and message.key() in stored
            stored[message.key()] += not is_repeated_import
    return {
        "sessions missing from profiles": (expected - stored).total(),
        "profile entries too many": (stored - expected).total(),
    }
