"""List requests that arrive together, on an engine with no Kafka behind it."""

import asyncio
import json
from types import SimpleNamespace

from tests.support.engine import EngineFixture, get_item_ids, make_popular_model
from yoda_stream.engine.requests import RecommendRequest
from yoda_stream.settings.web import WebSettings
from yoda_stream.worker.web.access import AccessControl
from yoda_stream.worker.web.list_service import ListService
from yoda_stream.worker.web.messages import Request
from yoda_stream.worker.web.router import Router


async def submit_together(queries, is_loading=False):
    context = SimpleNamespace(
        engine=EngineFixture(make_popular_model(["a", "b"])),
        router=None,
        health=SimpleNamespace(is_degraded=is_loading, is_loading=is_loading),
        partitions=SimpleNamespace(list_owned=lambda: [0]),
        partition_count=1,
    )
    service = ListService(Router(AccessControl(WebSettings())), context)
    futures = [asyncio.Future() for _ in queries]
    for query, future in zip(queries, futures, strict=True):
        request = Request(b"GET", b"/", {}, lambda _, response, f=future: f.set_result(response))
        service.submit_request(request, query)
    return await asyncio.gather(*futures)


async def test_each_of_many_requests_gets_its_own_list_or_error():
    unencodable_id = "\ud800"
    session_ids = [f"s{number}" for number in range(150)]
    queries = [RecommendRequest(each) for each in ("", unencodable_id, *session_ids)]

    invalid, failed, *responses = await submit_together(queries)

    assert (invalid.status, failed.status) == (400, 500)
    lists = [json.loads(response.body) for response in responses]
    assert [each["session_id"] for each in lists] == session_ids
    assert all(get_item_ids(each) == ["a", "b"] and not each["degraded"] for each in lists)


async def test_no_list_is_served_while_the_catalog_loads():
    responses = await submit_together([RecommendRequest()] * 2, is_loading=True)
    assert [response.status for response in responses] == [503, 503]
