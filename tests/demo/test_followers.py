import collections
import json

from yoda_stream.demo.followers import ListFollowers
from yoda_stream.demo.shop import Shop

LIST_COUNT = 2000


def count_reactions(session_id, item_id):
    """Count by type the events that follow lists of `item_id` on the page of `p0`."""
    shop = Shop(300)
    followers = ListFollowers(shop, shop.create_live_shoppers(seed=0), seed=0)
    message = {
        "session_id": session_id,
        "list_id": "L",
        "trigger": "p0",
        "items": [{"item_id": item_id}],
    }
    followers.show_lists([json.dumps(message)] * LIST_COUNT)
    events = followers.generate_clicks(LIST_COUNT, 7)
    return collections.Counter(event.type for event in events if event.session_id == session_id)


def test_shoppers_follow_related_items_more_often_than_others():
    related = count_reactions("live0-x", "p1")
    unrelated = count_reactions("live0-x", "p200")
    assert related["impression"] == unrelated["impression"] == LIST_COUNT
    assert LIST_COUNT / 10 > related["view"] > 2 * unrelated["view"] > 0
    assert related["view"] > related["purchase"] > 0


def test_a_storefront_session_gets_no_generated_events():
    assert not count_reactions("storefront-1", "p1")
