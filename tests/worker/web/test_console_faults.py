"""The console in real Chromium while its broker, its worker or its model changes state."""

import concurrent.futures
import re
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from tests.support.kafka import create_topic, produce, read_topic
from tests.support.stream import StreamFixture, make_click, train_shop_model
from tests.support.worker import WorkerPool
from tests.worker.web.browser import NO_VALUE, find_card, open_browser
from yoda_stream.demo.broker import LocalBroker
from yoda_stream.settings import load_settings

pytestmark = [pytest.mark.extra, pytest.mark.kafka]

SHOP_TOPIC = "shop-events"
PHONE = {"width": 360, "height": 500}


@pytest.fixture(scope="module")
def system(tmp_path_factory):
    """One worker on a broker of its own. The last test of this module stops that broker."""
    directory = tmp_path_factory.mktemp("console-faults")
    with LocalBroker() as broker:
        shared = {"broker": broker.address, "kafka__partitions": 2}
        stream = StreamFixture(load_settings(cache_dir=directory, **shared))
        stream.publish_shop()
        create_topic(broker.address, SHOP_TOPIC, 2)
        options = {"web__storefront": True, "inputs__topics": [SHOP_TOPIC]}
        with WorkerPool(directory, compaction__enabled=False, **options, **shared) as workers:
            worker = workers.start()
            yield SimpleNamespace(broker=broker, stream=stream, workers=workers, worker=worker)


@pytest.fixture(scope="module")
def browser(system):
    with open_browser() as chromium:
        yield chromium


@pytest.fixture
def page(browser, system):
    page = browser.new_page(viewport=PHONE)
    errors = []
    page.set_default_timeout(60_000)
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(system.worker.url)
    expect(find_card(page, "Workers")).to_contain_text("ready")
    yield page
    page.close()
    assert not errors


def assert_stale(page, message):
    """The alert is in view at the bottom of the page, and the content is dimmed."""
    expect(page.locator("#fault")).to_contain_text(message)
    page.evaluate("scrollTo(0, document.body.scrollHeight)")
    expect(page.locator("#fault")).to_be_in_viewport(ratio=0.99)
    expect(page.locator("main")).to_have_css("filter", "grayscale(1)")


def assert_no_current_statistics(page):
    expect(page.locator(".figure b")).to_have_text([NO_VALUE] * 4)
    expect(find_card(page, "Workers")).not_to_contain_text("ready")
    expect(find_card(page, "Lag").locator(".line")).not_to_have_attribute("d", re.compile("L100,"))


def test_lag_includes_backlog_of_shop_topic(page, system):
    expect(find_card(page, "Lag").locator("b")).to_have_text("0")
    event = b'{"session_id": "s", "item_id": "a", "type": "scroll"}'
    system.worker.freeze()
    try:
        produce(system.broker.address, SHOP_TOPIC, [(None, event)] * 200_000)
    finally:
        system.worker.resume()
    expect(find_card(page, "Lag")).to_contain_text(re.compile(r"\d,\d{3} in the shop's own topics"))
    expect(find_card(page, "Skipped events")).to_contain_text("type 'scroll': 200,000 events")
    expect(find_card(page, "Lag").locator("b")).to_have_text("0")


def test_open_cluster_page_reports_that_its_model_was_replaced(page, system):
    page.get_by_role("link", name="Clusters").click()
    page.locator(".cards h2 a").first.click()
    expect(page.locator("main .card")).to_have_count(1)
    with concurrent.futures.ThreadPoolExecutor() as executor:  # Playwright owns this thread's loop.
        executor.submit(system.stream.publish_model, train_shop_model(1)).result()
    expect(page.locator("main")).to_contain_text(f"belongs to model {train_shop_model().version}")
    expect(page.locator("main .card")).to_have_count(0)
    page.get_by_role("link", name="See the current clusters").click()
    expect(page.locator(".cards")).to_be_visible()


def test_frozen_worker_is_reported_until_it_resumes(page, system):
    expect(find_card(page, "Lag").locator(".line")).to_have_attribute("d", re.compile("L100,"))
    system.worker.freeze()
    try:
        assert_stale(page, "the worker does not answer")
        assert_no_current_statistics(page)
    finally:
        system.worker.resume()
    expect(page.locator("#fault")).to_be_hidden()
    expect(page.locator("main")).to_have_css("filter", "none")


def test_dead_letters_are_shown_in_full_after_a_restart(page, system):
    expect(find_card(page, "Dead letters")).to_contain_text("Kafka holds no dead letter")
    system.stream.send_clicks([{"session_id": "s"}] * 20)
    read_topic(system.broker.address, system.stream.names.dead_letters, at_least=20)
    system.worker.stop()
    assert_stale(page, "the worker does not answer")
    assert_no_current_statistics(page)

    system.worker = system.workers.start(web__port=system.worker.port)
    page.reload()
    expect(find_card(page, "Dead letters")).to_contain_text("20 kept in Kafka")
    reason = find_card(page, "Dead letters").locator("li p").first
    expect(reason).to_contain_text("item_id")
    reason.scroll_into_view_if_needed()
    expect(reason).to_be_in_viewport(ratio=0.99)


def test_every_page_reports_a_stopped_broker(page, system):
    system.stream.send_clicks([make_click("visitor", train_shop_model().items.item_ids[0], 0)])
    expect(find_card(page, "Latest sessions")).to_contain_text("visitor")
    system.broker.stop(kill=True)
    assert_stale(page, "Kafka does not answer")
    assert_no_current_statistics(page)
    for name in ("Session", "Clusters", "Storefront"):
        page.get_by_role("link", name=name, exact=True).click()
        expect(page.locator("h1")).to_contain_text(name)
        assert_stale(page, "Kafka does not answer")
    expect(page.locator(".product-tile").first).to_be_disabled()
    url = f"{system.worker.url}/console/api/storefront?id=storefront-a&item=a"
    assert page.request.post(url).status == 503
