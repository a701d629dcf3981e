"""The console's Experiments page in real Chromium, with reports that a real leader computed."""

import pytest
from playwright.sync_api import expect

from tests.support.experiments import assign_by_formula, write_history
from tests.worker.web.browser import find_card, open_browser
from yoda_stream.common.clock import get_epoch_ms
from yoda_stream.domain.types import Click

pytestmark = [pytest.mark.extra, pytest.mark.kafka]

VISITOR_COUNT = 3000


def generate_clicks(now_ms):
    """A tenth of `control` buys, and a fifth of `treatment`."""
    for number in range(VISITOR_COUNT):
        arm = assign_by_formula("trial", [1, 1], f"v{number}")
        event_type = "purchase" if number % 10 <= arm else "view"
        yield Click(f"v{number}", "mug", now_ms, event_type, price=10 + number % 7)


def test_the_page_shows_the_verdict_and_the_lift_over_time(stream, workers):
    worker = workers.start(
        experiments={"trial": {"arms": {"control": {}, "treatment": {}}}},
        compaction__enabled=True,
        compaction__trends=False,
        compaction__experiments_interval_s=1,
        model__algorithm="popular",
    )
    write_history(stream.settings, list(generate_clicks(get_epoch_ms())))
    with open_browser() as browser:
        page = browser.new_page()
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(worker.url)
        page.get_by_role("link", name="Experiments").click()
        card = find_card(page, "trial")
        expect(card.locator(".conclusion.good")).to_contain_text("treatment beats control")
        chart = card.get_by_role("img", name="Revenue per visitor: lift of treatment over control")
        cells = card.get_by_role("row", name="Visitors").get_by_role("cell").all_inner_texts()
        assert sum(int(text.replace(",", "")) for text in cells[1:]) == VISITOR_COUNT
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 800})
            expect(chart).to_be_visible()
            assert page.evaluate("document.documentElement.scrollWidth") == width
        assert not errors
