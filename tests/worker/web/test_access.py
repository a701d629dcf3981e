import pytest

from yoda_stream.errors import SettingsError
from yoda_stream.settings.web import WebSettings
from yoda_stream.worker.web.access import AccessControl
from yoda_stream.worker.web.messages import HttpError, Request, Response, build_json_response
from yoda_stream.worker.web.router import Router

READ_TOKEN = "r" * 16
WRITE_TOKEN = "w" * 16
SHOP_ORIGIN = "https://shop.example"


def make_request(headers, send_response=None):
    headers = {"Host": "127.0.0.1:6066", **(headers or {})}
    encoded = {name.lower().encode(): value.encode() for name, value in headers.items()}
    return Request(b"GET", b"/", encoded, send_response)


def send_request(scope, headers=None, handler=lambda _: build_json_response({}), **settings):
    responses = []
    router = Router(AccessControl(WebSettings(**settings)))
    router.add_route("GET", "/", scope, handler)
    request = make_request(headers, lambda _, response: responses.append(response))
    try:
        router.run_handler(router.find_handler(request), request)
    except HttpError as error:
        responses.append(error.response)
    (response,) = responses
    return Response(response.status, response.body, response.headers + request.response_headers)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Host": "[::1]:6066"}, 200),
        ({"Host": "localhost:6066", "Origin": "http://localhost:6066"}, 200),
        ({"Host": "rebound.example:6066"}, 403),
        ({"Origin": "https://other.example"}, 403),
        ({"X-Forwarded-For": "192.0.2.1"}, 403),
    ],
)
def test_with_no_token_only_this_machine_is_served(headers, status):
    assert (send_request("read", headers)).status == status


@pytest.mark.parametrize("scope", ["read", "write", "console"])
def test_beyond_loopback_a_scope_with_no_token_is_closed(scope):
    response = send_request(scope, host="0.0.0.0")
    assert response.status == 403
    assert f"web.{scope}_token" in response.body.decode()


@pytest.mark.parametrize(
    ("authorization", "status"),
    [
        (f"Bearer {READ_TOKEN}", 200),
        (f"Bearer {WRITE_TOKEN}", 401),
        (READ_TOKEN, 401),
        ("Bearer é", 401),
        ("", 401),
    ],
)
def test_a_token_opens_its_own_scope_only(authorization, status, tmp_path):
    (path := tmp_path / "token").write_text(f"{READ_TOKEN}\n")
    headers = {"Authorization": authorization}
    assert (
        send_request("read", headers, read_token_file=path, write_token=WRITE_TOKEN)
    ).status == status


def test_allowed_origin_does_not_apply_to_console():
    lists = send_request("read", {"Origin": SHOP_ORIGIN}, allowed_origins=[SHOP_ORIGIN])
    assert lists.status == 200
    assert f"Access-Control-Allow-Origin: {SHOP_ORIGIN}\r\n".encode() in lists.headers
    console = send_request("console", {"Origin": SHOP_ORIGIN}, allowed_origins=[SHOP_ORIGIN])
    assert console.status == 403
    assert b"Access-Control" not in console.headers


def test_internal_error_response_hides_exception_details():
    def raise_error(_):
        raise KeyError("a visitor's id")

    response = send_request("read", handler=raise_error)
    assert response.status == 500
    assert b"application/json" in response.headers
    assert b"visitor" not in response.body


@pytest.mark.parametrize(
    "settings",
    [
        {"read_token": "hunter2"},
        {"read_token": ""},
        {"read_token": READ_TOKEN, "console_token": READ_TOKEN},
        {"read_token": READ_TOKEN, "read_token_file": "token"},
        {"write_token_file": "no such file"},
    ],
)
def test_unsafe_tokens_are_refused_without_being_shown(settings):
    with pytest.raises(SettingsError, match="token") as error:
        AccessControl(WebSettings(**settings))
    assert "hunter2" not in str(error.value)
    assert READ_TOKEN not in str(error.value)


@pytest.mark.parametrize(("scope", "status"), [("read", 200), ("write", 200), ("console", 403)])
def test_user_token_also_reads_and_writes(scope, status):
    headers = {"Authorization": f"Bearer {'u' * 16}"}
    settings = {"host": "192.0.2.1", "read_token": READ_TOKEN, "user_token": "u" * 16}
    assert (send_request(scope, headers, **settings)).status == status


@pytest.mark.parametrize(
    ("headers", "settings", "is_trusted"),
    [
        ({}, {}, True),
        ({}, {"host": "192.0.2.1"}, False),
        ({"Origin": SHOP_ORIGIN}, {}, False),
        ({"Authorization": f"Bearer {WRITE_TOKEN}"}, {"user_token": "u" * 16}, False),
        ({"Authorization": f"Bearer {'u' * 16}"}, {"user_token": "u" * 16}, True),
        (
            {"Authorization": f"Bearer {'u' * 16}", "Origin": SHOP_ORIGIN},
            {"user_token": "u" * 16},
            False,
        ),
    ],
)
def test_user_id_is_trusted_only_from_the_shops_servers(headers, settings, is_trusted):
    settings = WebSettings(write_token=WRITE_TOKEN, allowed_origins=[SHOP_ORIGIN], **settings)
    request = make_request(headers)
    assert AccessControl(settings).trusts_user_id(request) == is_trusted
