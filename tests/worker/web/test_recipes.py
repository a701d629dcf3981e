"""The requests of docs/rules.md, on a real worker that serves the generated shop."""

import json
import re
import shlex
import urllib.request
from pathlib import Path

import pytest

from tests.support.engine import get_item_ids
from tests.support.stream import StreamFixture, get_shop
from yoda_stream.domain.attributes import ClauseMatcher
from yoda_stream.models.scorer import SOURCES
from yoda_stream.settings.filters import parse_filter

PAGE = (Path(__file__).parents[3] / "docs/rules.md").read_text(encoding="utf-8")
DEFAULT_TOP = 10


def get_section(title):
    return PAGE.partition(f"\n## {title}\n")[2].partition("\n## ")[0]


def find_code_blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", get_section("Recipes"), re.DOTALL)


def run_recipe(command, worker):
    """Send the request of the curl `command` to `worker`; return its body and the response."""
    _, _, url, *data = shlex.split(command)
    url = worker.url + url.removeprefix("http://127.0.0.1:6066")
    body = data[1].encode() if data else None
    with urllib.request.urlopen(url, body, timeout=60) as response:
        return json.loads(body or "{}"), json.load(response)


@pytest.mark.kafka
def test_each_recipe_gets_the_list_that_it_describes(kafka_settings, workers, tmp_path):
    rows = {row.item_id: row for row in get_shop().build_catalog()}
    stream = StreamFixture(kafka_settings)
    stream.publish_shop()
    (config := tmp_path / "yoda.toml").write_text("\n".join(find_code_blocks("toml")))
    worker = workers.start("--config", config)
    ids = {"session_id": "visit-1", "visitor_id": "visitor-1"}
    stream.send_clicks(ids | {"item_id": item_id} for item_id in ("p1", "p3"))
    stream.read_lists(2)

    lists = {}
    for command in find_code_blocks("sh"):
        request, response = run_recipe(command, worker)
        item_ids = get_item_ids(response)
        lists["rank" if "items" in request else response["placement"]] = item_ids
        for matcher in map(ClauseMatcher, parse_filter(request.get("filter", {}))):
            assert all(matcher.matches_item(rows[item_id]) for item_id in item_ids), command
        for field in ("on_screen", "basket", "exclude_items"):
            assert set(request.get(field, ())).isdisjoint(item_ids), command

    assert lists.pop("recently_viewed") == ["p3", "p1"]
    assert lists.pop("buy_again") == []
    assert sorted(lists.pop("rank")) == ["p1", "p2", "p20", "p66"]
    assert lists["gifts"][:2] == ["p2", "p66"]
    assert {name: len(item_ids) for name, item_ids in lists.items()} == {
        "home": DEFAULT_TOP,
        "product": 6,
        "similar": 4,
        "bought_together": 3,
        "cart": 4,
        "trending": DEFAULT_TOP,
        "gifts": 6,
    }


def test_every_source_is_explained():
    assert set(re.findall(r"^\| `(\w+)` \|", get_section("Sources"), re.MULTILINE)) == {
        "source",
        *SOURCES,
    }
