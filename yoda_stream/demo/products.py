"""The generated shop's products: what they are called, and how they relate to each other."""

import numpy as np

from yoda_stream.domain.types import Item
from yoda_stream.kernels.array_types import Array

# Each department's categories with a typical price. Each is an accessory to the one before it.
_DEPARTMENTS = {
    "Coffee": {"Espresso Machine": 320, "Grinder": 90, "Milk Jug": 18, "Cup Set": 24},
    "Camping": {"Tent": 210, "Sleeping Bag": 95, "Camp Stove": 55, "Lantern": 28},
    "Cycling": {"Road Bike": 890, "Helmet": 70, "Bike Light": 30, "Bike Lock": 40},
    "Audio": {"Turntable": 260, "Amplifier": 340, "Speakers": 220, "Headphones": 120},
    "Running": {"Trail Shoes": 115, "Running Socks": 14, "Rain Jacket": 130, "Water Flask": 20},
    "Kitchen": {"Chef's Knife": 75, "Cutting Board": 35, "Skillet": 60, "Apron": 26},
    "Office": {"Standing Desk": 430, "Desk Chair": 280, "Desk Lamp": 48, "Notebook": 12},
    "Garden": {"Planter": 38, "Watering Can": 22, "Pruning Shears": 27, "Garden Gloves": 13},
}
_CATEGORIES = [
    (group, *entry) for group, prices in _DEPARTMENTS.items() for entry in prices.items()
]
_CATEGORIES_PER_DEPARTMENT = 4
_BRANDS = ("Pourvex", "Norrwick", "Altavo", "Brindlo", "Kestrova", "Lumhaven")
_STYLES = ("Classic", "Compact", "Alpine", "Studio", "Urban", "Heritage", "Featherlight", "Coastal")
_COLORS = ("Black", "Sand", "Forest", "Navy", "Rust")
_COLLECTION_SIZE = 40
_ITEMS_PER_SECOND_VARIANT = 12
_ZIPF_EXPONENT = 0.8
_POPULARITY_SIGMA = 1.2
_PRICE_SIGMA = 0.4
N_BRANDS = len(_BRANDS)
N_ALTERNATIVES = 6


class ProductGenerator:
    """Generates `n_items` items from `seed`, in collections of one category and style.

    Items below `n_products` are the products themselves; the rest are second variants.
    """

    def __init__(self, n_items: int, seed: int) -> None:
        rng = np.random.default_rng(seed)
        self.n_items = n_items
        n_products = n_items - n_items // _ITEMS_PER_SECOND_VARIANT
        self.n_products = n_products
        self.n_collections = max(
            n_products // _COLLECTION_SIZE, min(n_products // 4, 2 * _CATEGORIES_PER_DEPARTMENT), 1
        )
        self.collection = np.arange(n_products) * self.n_collections // n_products
        self.collection_ptr = np.searchsorted(self.collection, np.arange(self.n_collections + 1))
        self.category = self.collection % len(_CATEGORIES)
        self.brand = rng.integers(N_BRANDS, size=n_products)
        self.color = rng.integers(len(_COLORS), size=n_products)
        self.price_level = rng.normal(size=n_products)
        self.variant_products = rng.permutation(n_products)[: n_items - n_products]
        """The product of each second color."""
        self.second_variant = np.arange(n_products)
        self.second_variant[self.variant_products] = np.arange(n_products, n_items)

        collection_popularity = (1 + rng.permutation(self.n_collections)) ** -_ZIPF_EXPONENT
        popularity = collection_popularity[self.collection] * rng.lognormal(
            sigma=_POPULARITY_SIGMA, size=n_products
        )
        self._cumulative_popularity = np.concatenate([[0], np.cumsum(popularity)])
        self.alternatives = self.sample_products(
            rng, np.repeat(self.collection, N_ALTERNATIVES)
        ).reshape(n_products, -1)
        self.accessory = self.sample_products(rng, self._get_related_collections(1))
        self.follow_up = self.sample_products(rng, self._get_related_collections(2))

    def sample_products(self, rng: np.random.Generator, collections: Array) -> Array:
        """Sample one product by popularity from each of `collections`, using `rng`.

        Collection -1 is the whole shop.
        """
        start = np.where(collections < 0, 0, self.collection_ptr[collections])
        stop = np.where(collections < 0, self.n_products, self.collection_ptr[collections + 1])
        points = rng.uniform(self._cumulative_popularity[start], self._cumulative_popularity[stop])
        sampled: Array = np.searchsorted(self._cumulative_popularity, points, "right") - 1
        return sampled.clip(start, stop - 1).astype(np.int32)

    def build_catalog(self) -> list[Item]:
        """Return a catalogue row for each item."""
        product = np.concatenate([np.arange(self.n_products), self.variant_products])
        is_second = np.arange(self.n_items) >= self.n_products
        columns = (
            product,
            self.category[product],
            self.brand[product],
            (self.collection[product] // len(_CATEGORIES) + self.category[product]) % len(_STYLES),
            (self.color[product] + is_second) % len(_COLORS),
            np.exp(_PRICE_SIGMA * self.price_level[product]),
            self.second_variant[product] != product,
        )
        rows = zip(*(column.tolist() for column in columns), strict=True)
        return [_build_item(number, *row) for number, row in enumerate(rows)]

    def _get_related_collections(self, steps: int) -> Array:
        """Return, for each product, the collection `steps` categories on in its department."""
        first = self.collection - self.collection % _CATEGORIES_PER_DEPARTMENT
        collections: Array = (
            first + (self.collection + steps) % _CATEGORIES_PER_DEPARTMENT
        ) % self.n_collections
        return collections


def _build_item(
    number: int,
    product: int,
    category: int,
    brand: int,
    style: int,
    color: int,
    price_factor: float,
    has_variants: bool,
) -> Item:
    department, noun, price = _CATEGORIES[category]
    name = f"{_BRANDS[brand]} {_STYLES[style]} {noun} {100 + product * 37 % 900}"
    return Item(
        item_id=f"p{number}",
        group_id=f"g{product}" if has_variants else None,
        attributes={
            "title": f"{name}, {_COLORS[color]}" if has_variants else name,
            "department": department,
            "category": noun,
            "brand": _BRANDS[brand],
            "colour": _COLORS[color],
            "price": round(int(price * price_factor) + 0.99, 2),
        },
    )
