"""The console in real Chromium, served by two real workers."""

import json
import re
import threading
import uuid

import msgspec
import pytest
from playwright.sync_api import expect

from tests.support.kafka import TopicReader, produce, read_topic, wait_until
from tests.support.stream import StreamFixture, find_session_id, get_shop, train_shop_model
from tests.support.worker import WorkerPool
from tests.worker.web.browser import NO_VALUE, find_card, open_browser
from yoda_stream.common.clock import DAY_MS, get_epoch_ms
from yoda_stream.settings import load_settings

pytestmark = [pytest.mark.extra, pytest.mark.kafka]

TOKEN = "console-token-for-tests"
MARKUP = "<script>window.broken = 1</script><img src=x onerror='window.broken = 1'>"
SESSIONS = [find_session_id(partition, prefix="<b>é/#?%") for partition in range(2)]


@pytest.fixture(scope="module")
def group(broker, tmp_path_factory):
    """The best seller's title is markup, and each worker holds a session that viewed it."""
    directory = tmp_path_factory.mktemp("console")
    shared = {"broker": broker.address, "namespace": f"t{uuid.uuid4().hex}", "kafka__partitions": 2}
    stream = StreamFixture(load_settings(cache_dir=directory, **shared))
    stream.publish_shop()
    best_seller, second = train_shop_model().items.item_ids[:2]
    item = next(item for item in get_shop().build_catalog() if item.item_id == best_seller)
    stream.upsert_items(
        [msgspec.structs.replace(item, attributes=item.attributes | {"title": MARKUP})]
    )
    with WorkerPool(
        directory, compaction__enabled=False, web__console_token=TOKEN, **shared
    ) as workers:
        first = workers.start(ready=False, web__storefront=True)
        other = workers.start(ready=False)

        def is_balanced():
            owned = [
                [s for s in w.scrape_samples() if s.name == "yoda_consumer_lag"]
                for w in (first, other)
            ]
            return list(map(len, owned)) == [1, 1]

        wait_until(is_balanced, 240, "each worker to own a partition")
        stream.send_clicks(
            {"session_id": s, "item_id": i} for s in SESSIONS for i in (best_seller, second)
        )
        stream.read_lists(4)
        yield stream, first, other


@pytest.fixture(scope="module")
def browser(group):
    """After the group, whose set-up cannot run within Playwright's event loop."""
    with open_browser() as chromium:
        yield chromium


@pytest.fixture
def page(browser, group):
    """Unlocked. No script may fail, run a title, or send a request to another address."""
    _, first, other = group
    page = browser.new_page()
    errors = []
    requested_urls = []
    page.set_default_timeout(60_000)
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda line: "Security Policy" in line.text and errors.append(line.text))
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto(first.url)
    submit_token(page, TOKEN)
    expect(page.locator("h1")).to_have_text("Overview")
    yield page
    assert page.evaluate("window.broken") is None
    page.close()
    assert not errors
    assert all(url.startswith((f"{first.url}/", f"{other.url}/")) for url in requested_urls)


def submit_token(page, token):
    page.get_by_label("Console token").fill(token)
    page.get_by_role("button", name="Open the console").click()


def search_session(page, session_id):
    page.get_by_label("Session id", exact=True).fill(session_id)
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text(f"Session {session_id}")


def test_console_shows_nothing_without_token(page, group):
    _, _, other = group
    for name in ("overview", "session?id=s", "preview", "preview-options", "clusters"):
        assert other.get(f"/console/api/{name}")[0] == 401
    page.goto(other.url)
    expect(page.get_by_label("Console token")).to_be_visible()
    expect(page.get_by_role("alert")).to_have_count(0)
    with page.expect_response(lambda r: "wrong" in r.request.headers.get("authorization", "")):
        submit_token(page, "wrong-token-wrong-token")
    expect(page.get_by_label("Console token")).to_be_visible()
    expect(page.get_by_role("alert")).to_have_text("That token is wrong.")
    expect(page.locator("main")).to_be_empty()

    submit_token(page, f" {TOKEN} ")
    expect(page.locator("h1")).to_have_text("Overview")
    expect(page.get_by_role("link", name="Storefront")).to_be_hidden()
    assert other.get("/console/api/storefront")[0] == 404


def test_overview_aggregates_all_workers(page, group):
    stream, first, other = group
    expect(page.locator(".scope")).to_contain_text("Whole group: 2 workers")
    expect(find_card(page, "Model versions")).to_contain_text(
        f"{train_shop_model().version}serving"
    )
    records = [(None, {"session_id": "s"})]
    produce(stream.settings.broker, stream.names.clicks, records)
    expect(find_card(page, "Dead letters")).to_contain_text(
        re.compile(r"item_id.*clicks\[\d\] offset")
    )

    shoppers = get_shop().create_live_shoppers(20, 3)
    stop_requested = threading.Event()

    def send_traffic():
        while not stop_requested.wait(0.3):
            clicks = shoppers.generate_clicks(50, 0)
            stream.send_clicks({"session_id": c.session_id, "item_id": c.item_id} for c in clicks)

    (traffic_thread := threading.Thread(target=send_traffic)).start()
    try:
        for tile in ("Events", "Click to list", "Live hit rate"):
            expect(find_card(page, tile).locator("b")).to_have_text(re.compile("[1-9]"))
    finally:
        stop_requested.set()
        traffic_thread.join()
    stream.wait_committed()
    live = [int(worker.get_metric("yoda_active_sessions")) for worker in (first, other)]
    assert all(live)
    expect(find_card(page, "Events")).to_contain_text(f"/s{sum(live)} live sessions")


def test_session_page_renders_for_any_owner(page, group):
    stream, *workers = group
    scopes = set()
    for session_id in SESSIONS:
        search_session(page, session_id)
        scopes.add(page.locator(".scope").inner_text())
        expect(find_card(page, "Clicks").locator("tbody tr")).to_have_count(2)
        expect(find_card(page, "Clicks")).to_contain_text(MARKUP)
        expect(find_card(page, "Feature Matrix").locator("tbody tr").last).to_contain_text(MARKUP)
        expect(find_card(page, "Similarity to each cluster")).to_contain_text("Cluster")
        expect(page.locator(".reason", has_text="%)")).to_have_count(10)
        sent = [message for message in stream.read_lists(4) if message["session_id"] == session_id][
            -1
        ]
        scores = page.locator(".list .bar").all_inner_texts()
        assert list(map(float, scores)) == pytest.approx(
            [item["score"] for item in sent["items"]], abs=0.001
        )
    assert scopes == {f"Owned by worker 127.0.0.1:{worker.port}" for worker in workers}
    search_session(page, "nobody")
    expect(page.locator("main")).to_contain_text("No live session has this id")


def test_cluster_page_shows_cluster_summary(page):
    page.get_by_role("link", name="Clusters").click()
    expect(page.locator(".cards")).to_contain_text(MARKUP)
    page.locator(".cards h2 a").first.click()
    expect(page.locator("main .card")).to_have_count(1)
    expect(page.locator("main .card .note")).to_have_text(re.compile(r"[1-9]\d* sessions, "))
    assert page.locator(".chip").count() > 0
    assert page.locator(".wish-list li").count() > 5


def test_storefront_click_updates_recommendations(page, group):
    stream, _, _ = group
    page.get_by_role("link", name="Storefront", exact=True).click()
    lists = []
    titles = []
    for count, tile in enumerate((5, 11), 1):
        page.locator(".product-tile").nth(tile).click()
        expect(find_card(page, "Looking at")).to_contain_text(f"{count} click")
        titles.append(find_card(page, "Looking at").locator("strong").inner_text())
        lists.append(find_card(page, "You may also like").locator(".link").all_inner_texts())
    assert len(lists[0]) == 6
    assert lists[0] != lists[1]
    expect(find_card(page, "Similar products").locator(".link")).to_have_count(4)

    page.get_by_role("button", name="Add to cart").click()
    session_id = find_card(page, "In your cart").get_by_role("link").inner_text().encode()
    with TopicReader(stream.settings.broker, stream.names.clicks) as reader:
        assert sum(message.key() == session_id for message in reader.read_to_end()) == 3
    page.get_by_role("link", name="Cart (1)").click()
    expect(find_card(page, "Your cart")).to_contain_text(titles[1])
    expect(find_card(page, "Frequently bought together").locator(".link")).to_have_count(6)

    page.evaluate("sessionStorage.clear()")  # As in a new tab.
    page.goto(group[1].url)
    submit_token(page, TOKEN)
    page.get_by_role("link", name="Storefront", exact=True).click()
    expect(find_card(page, "Recently viewed").locator(".link")).to_have_text(titles[::-1])
    expect(find_card(page, "Recommended for you").locator(".link")).to_have_count(6)
    page.get_by_role("button", name="New visitor").click()
    expect(find_card(page, "Recently viewed")).to_contain_text("Click a product")


def test_storefront_home_shows_an_ended_visit(page, group):
    stream, _, _ = group
    visitor_id = "storefront-returning"
    old_item, new_item = train_shop_model().items.item_ids[1:3]
    now_ms = get_epoch_ms()
    stream.send_clicks(
        {"session_id": visitor_id, "item_id": item_id, "ts": ts}
        for item_id, ts in ((old_item, now_ms - DAY_MS), (new_item, now_ms))
    )
    page.evaluate("id => localStorage.setItem('yoda-storefront-visitor', id)", visitor_id)
    page.get_by_role("link", name="Storefront", exact=True).click()
    sources = find_card(page, "Recently viewed").locator(".source")
    expect(sources).to_have_text(["seen before", "from a past visit"])


def test_preview_shows_a_filtered_list_and_what_was_removed(page):
    best_seller, second = train_shop_model().items.item_ids[:2]
    page.get_by_role("link", name="Preview").click()
    listed_ids = find_card(page, "The list, and why").locator(".id")
    effects = find_card(page, "What the rules did")
    expect(listed_ids).to_have_count(10)

    page.get_by_label("Placement").select_option("recently_viewed")
    expect(listed_ids).to_have_count(0)
    for session_id in SESSIONS:  # One of them is on the other worker.
        page.get_by_label("Visitor or session id").fill(session_id)
        page.get_by_label("Filter").fill('{"colur": 1}')
        expect(find_card(page, "Invalid request")).to_contain_text("'colur'")
        page.get_by_label("Filter").fill("")
        expect(listed_ids).to_have_text([second, best_seller])

    page.get_by_label("Filter").press_sequentially('{"price": {"max": -1}}', delay=10)
    expect(effects).to_contain_text("removed from 2filter: price")
    expect(effects).to_contain_text(MARKUP)
    page.get_by_label("Filter").evaluate("input => input.setAttribute('data-extension', '')")
    page.keyboard.press("Backspace")
    expect(find_card(page, "Invalid request")).to_contain_text("filter is not valid JSON")
    expect(page.get_by_label("Filter")).to_have_value('{"price": {"max": -1}')
    expect(page.get_by_label("Filter")).to_be_focused()
    expect(page.locator("#fault")).to_be_hidden()


def count_events(stream, session_id, event_type):
    """Return the number of distinct events of that session and type on `clicks`."""
    messages = read_topic(stream.settings.broker, stream.names.clicks)
    events = [json.loads(m.value()) for m in messages if m.key() == session_id.encode()]
    return len({event["event_id"] for event in events if event.get("type") == event_type})


def test_double_click_buys_once(page, group):
    page.get_by_role("link", name="Storefront", exact=True).click()
    page.locator(".product-tile").nth(3).dblclick()
    session_id = find_card(page, "Looking at").get_by_role("link").inner_text()
    buy = page.get_by_role("button", name="Buy", exact=True)
    buy.evaluate("button => { button.click(); button.click(); }")
    expect(find_card(page, "Bought")).to_contain_text("2 clicks")
    expect(buy).to_be_disabled()
    assert count_events(group[0], session_id, "purchase") == 1


@pytest.mark.parametrize("is_deleted", [False, True])
def test_storefront_does_not_sell_unavailable_or_deleted_product(page, group, is_deleted):
    stream, first, _ = group
    page.get_by_role("link", name="Storefront", exact=True).click()
    item_id = page.locator(".product-tile").nth(7).get_attribute("data-item")
    tile = page.locator(f".product-tile[data-item='{item_id}']")
    tile.click()
    expect(page.get_by_role("button", name="Buy", exact=True)).to_be_enabled()
    item = next(item for item in get_shop().build_catalog() if item.item_id == item_id)
    try:
        if is_deleted:
            produce(stream.settings.broker, stream.names.catalog, [(item_id, None)])
        else:
            stream.upsert_items([msgspec.structs.replace(item, available=False)])
        expect(tile).to_have_count(0)
        expect(find_card(page, "Looking at")).to_contain_text("No longer on sale")
        expect(page.get_by_role("button", name="Buy", exact=True)).to_have_count(0)
        response = page.request.post(
            f"{first.url}/console/api/storefront",
            params={"id": "storefront-a", "item": item_id, "type": "purchase"},
            headers={"Authorization": f"Bearer {TOKEN}"},
        )
        assert response.status == 409
    finally:
        stream.upsert_items([item])


def test_pasted_session_id_is_trimmed(page):
    page.get_by_label("Session id", exact=True).fill(f"  {SESSIONS[0]} ")
    page.keyboard.press("Enter")
    clicks = find_card(page, "Clicks")
    expect(clicks.locator(".id")).to_have_text(list(train_shop_model().items.item_ids[:2])[::-1])
    expect(clicks.locator("time").first).to_have_text(re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:"))
    expect(page.locator(".list .id")).to_have_count(10)


def test_skipped_events_are_shown_with_their_reason(page, group):
    group[0].send_clicks({"session_id": s, "item_id": "a", "type": "veiw"} for s in SESSIONS)
    expect(find_card(page, "Skipped events")).to_contain_text("type 'veiw': 2 events")


def test_clusters_can_be_filtered(page):
    page.get_by_role("link", name="Clusters").click()
    name = page.locator(".cards h2").last.inner_text()
    cluster_count = page.locator(".cards h2").count()
    page.get_by_label("Filter").press_sequentially(name, delay=20)
    expect(page.locator(".cards h2")).to_have_text([name])
    page.get_by_label("Filter").fill("no such product")
    expect(page.locator(".filter")).to_have_text(f"0 of {cluster_count}")
    expect(page.get_by_label("Filter")).to_be_focused()
    page.get_by_label("Filter").fill(" WINDOW.broken ")
    expect(page.locator(".cards")).to_contain_text(MARKUP)
    assert page.locator(".cards h2").count() < cluster_count


def test_no_page_is_wider_than_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 740})
    search_session(page, SESSIONS[0])
    for name in (None, "Overview", "Preview", "Clusters", "Storefront"):
        if name:
            page.get_by_role("link", name=name, exact=True).click()
            expect(page.locator("h1")).to_have_text(name)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_overview_reports_unresponsive_worker(page, group):
    _, _, other = group
    other.freeze()
    try:
        expect(page.locator(".scope")).to_contain_text("Only 1 of 2 workers")
        expect(page.locator("#fault")).to_contain_text(f"from worker 127.0.0.1:{other.port}")
        expect(find_card(page, "Lag").locator("b")).to_have_text(NO_VALUE)
    finally:
        other.resume()
