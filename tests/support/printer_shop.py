"""A shop where visitors compare printers, and buy one with its own ink and with paper."""

import functools

import numpy as np

from tests.support.engine import MINUTE_MS, START_MS, make_item
from yoda_stream.domain.click_frame import from_clicks
from yoda_stream.domain.types import Click
from yoda_stream.models.history import History
from yoda_stream.models.registry import fit_model
from yoda_stream.settings.model import ModelSettings

PRINTER_COUNT = 6
CATALOG = [
    *(make_item(f"printer-{n}", category="Printers", price=100.0) for n in range(PRINTER_COUNT)),
    *(make_item(f"ink-{n}", category="Ink", price=10.0) for n in range(PRINTER_COUNT)),
    *(make_item(f"mug-{n}", category="Mugs", price=10.0) for n in range(12)),
    make_item("paper", category="Paper", price=90.0),
    make_item("printer-unclicked", category="Printers", price=100.0),
]


def generate_clicks(basket_type="purchase", session_count=600):
    random = np.random.default_rng(0)
    clicks = []
    for session in range(session_count):
        start_ms = START_MS + session * MINUTE_MS
        if session % 2:
            viewed = [f"mug-{n}" for n in random.permutation(12)[:6]]
            basket = viewed[:1]
        else:
            numbers = random.permutation(PRINTER_COUNT)[:3]
            viewed = [f"printer-{n}" for n in numbers]
            basket = [viewed[-1], f"ink-{numbers[-1]}", *["paper"] * (random.random() < 0.5)]
        clicks += [Click(f"s{session}", name, start_ms + n) for n, name in enumerate(viewed)]
        clicks += [Click(f"s{session}", name, start_ms + 1000, basket_type) for name in basket]
    return from_clicks(clicks)


@functools.cache
def train_model(algorithm="popular", basket_type="purchase"):
    history = History.from_clicks(generate_clicks(basket_type), CATALOG)
    return fit_model(history, ModelSettings(algorithm=algorithm))
