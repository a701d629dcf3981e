"""Makes the generated shoppers sometimes follow the lists that they get."""

import random
from collections.abc import Iterable

import orjson

from yoda_stream.demo.shop import LiveShoppers, Shop
from yoda_stream.domain.types import Click

_VISIBLE_ITEM_COUNT = 4
_RELATED_CLICK_PROBABILITY = 0.05
_UNRELATED_CLICK_PROBABILITY = 0.01
_PURCHASE_PROBABILITY = 0.25


class ListFollowers:
    """Adds to the clicks of `shoppers` in `shop` their reactions to lists, drawn from `seed`.

    A shopper sees the first few items, and is likelier to click one from the collection of the item
    on screen, or its accessory. The shop's own structure decides, never the arm or the score.
    """

    def __init__(self, shop: Shop, shoppers: LiveShoppers, seed: int) -> None:
        products = shop.products
        self._shoppers = shoppers
        self._collections = products.collection.tolist()
        self._accessories = products.accessory.tolist()
        item_products = [*range(products.n_products), *products.variant_products.tolist()]
        item_ids = (item.item_id for item in shop.build_catalog())
        self._products = dict(zip(item_ids, item_products, strict=True))
        self._rng = random.Random(seed)
        self._impressions: list[Click] = []
        self._clicks: list[Click] = []

    def show_lists(self, messages: Iterable[bytes]) -> None:
        """Queue an impression for each list in `messages`, and any click and purchase it earns."""
        for recommendations in map(orjson.loads, messages):
            session_id = recommendations["session_id"]
            if not self._shoppers.is_own_session(session_id):
                continue
            list_id = recommendations["list_id"]
            self._impressions.append(Click(session_id, "", 0, "impression", list_id=list_id))
            for item in recommendations["items"][:_VISIBLE_ITEM_COUNT]:
                item_id = item["item_id"]
                if self._rng.random() < self._get_click_probability(
                    recommendations["trigger"], item_id
                ):
                    self._clicks.append(Click(session_id, item_id, 0, list_id=list_id))
                    if self._rng.random() < _PURCHASE_PROBABILITY:
                        self._clicks.append(Click(session_id, item_id, 0, "purchase"))
                    break

    def generate_clicks(self, count: int, now_ms: int) -> list[Click]:
        """Return the queued impressions and `count` clicks, all with the time `now_ms`."""
        reactions = self._clicks[:count]
        del self._clicks[:count]
        events = [*self._impressions, *reactions]
        self._impressions.clear()
        for event in events:
            event.ts = now_ms
        return events + self._shoppers.generate_clicks(count - len(reactions), now_ms)

    def _get_click_probability(self, trigger_id: str, item_id: str) -> float:
        trigger = self._products[trigger_id]
        product = self._products[item_id]
        is_related = (
            self._collections[product] == self._collections[trigger]
            or product == self._accessories[trigger]
        )
        return _RELATED_CLICK_PROBABILITY if is_related else _UNRELATED_CLICK_PROBABILITY
