"""Running every profile kernel once."""

import numpy as np

from yoda_stream.domain.click_frame import from_clicks
from yoda_stream.domain.types import Click
from yoda_stream.engine.profiles.entries import USER, build_profile_key
from yoda_stream.engine.profiles.lookups import build_lookups, is_valid_reply, partition_lookups
from yoda_stream.engine.profiles.store import partition_records
from yoda_stream.engine.profiles.tracker import ProfileMode, ProfileTracker

_USER_ID = "warm-up"


def warm_up_tracker(tracker: ProfileTracker, item_id: str) -> list[bytes]:
    """Give the scratch `tracker` a profile with `item_id`; return the replies that read it."""
    tracker.enable_mode(ProfileMode.LOCAL)
    tracker.add_history(from_clicks([Click("warm-up", item_id, 0, "purchase", _USER_ID)]))
    store = tracker.store
    lookups = build_lookups(None, _USER_ID)
    replies = store.answer_lookups(lookups, np.zeros(1, np.int64))
    tracker.attach_replies(replies, partition_lookups(lookups, 1))
    is_valid_reply(b"")
    partition_records([], 1)
    store.read_run(build_profile_key(USER, _USER_ID))
    store.list_ids(USER, 0)
    store.expire_entries(0, 0)
    return replies
