"""Authorization of HTTP requests: tokens, origins and the loopback default."""

import contextlib
import hmac
import ipaddress
import re
from typing import Literal, get_args

from yoda_stream.errors import SettingsError
from yoda_stream.settings.web import WebSettings
from yoda_stream.worker.web.messages import HttpError, Request, format_headers

Scope = Literal["read", "write", "user", "console"]

_TOKEN_PATTERN = re.compile(r"[!-~]{16,512}")
_FORWARDING_HEADERS = frozenset([b"forwarded", b"x-forwarded-for", b"x-real-ip"])
_OTHER_SITES = (b"cross-site", b"same-site")


class AccessControl:
    """Requires the token that `settings` gives a scope; without one, allows only local requests."""

    def __init__(self, settings: WebSettings) -> None:
        self._is_bound_to_loopback = _is_loopback(settings.host.encode())
        self._cors_headers = {
            origin.encode(): format_headers(
                {"Access-Control-Allow-Origin": origin, "Vary": "Origin"}
            )
            for origin in settings.allowed_origins
        }
        """By allowed origin."""
        self._tokens = {scope: _read_token(settings, scope) for scope in get_args(Scope)}
        configured_tokens = list(filter(None, self._tokens.values()))
        if len(set(configured_tokens)) < len(configured_tokens):
            raise SettingsError("web: the read, write, user and console tokens must differ")

    def add_cors_headers(self, request: Request) -> None:
        """Let the page that sent `request` read the response, if its origin is allowed."""
        if b"origin" in request.headers:
            request.response_headers += self._cors_headers.get(request.headers[b"origin"], b"")

    def trusts_user_id(self, request: Request) -> bool:
        """Return whether a user id in `request` may unlock that user's profile."""
        if token := self._tokens["user"]:
            return _has_token(request, token) and not _is_cross_origin(request)
        return self._is_local(request, "user")

    def authorize_user_id(self, request: Request) -> None:
        """Raise `HttpError` unless `request` may read the profile of the user that it names."""
        if _is_cross_origin(request) or request.headers.get(b"sec-fetch-site") in _OTHER_SITES:
            message = "a request that names a user_id must come from your server, not from a page"
            raise HttpError(403, "cross_origin", message)
        self.authorize_request(request, "user")

    def authorize_request(self, request: Request, scope: Scope) -> None:
        """Raise `HttpError` unless `request` has access to `scope`."""
        user_token = self._tokens["user"]
        if user_token and scope != "console" and _has_token(request, user_token):
            return
        if token := self._tokens[scope]:
            if not _has_token(request, token):
                message = f"send the {scope} token as 'Authorization: Bearer TOKEN'"
                raise HttpError(401, "unauthorized", message, WWW_Authenticate="Bearer")
        elif not self._is_local(request, scope):
            message = f"beyond loopback this needs a token, and web.{scope}_token is not set"
            raise HttpError(403, "no_token_set", message)

    def _is_local(self, request: Request, scope: Scope) -> bool:
        """Loopback is not enough: a proxy, or another origin in a local browser, can reach it."""
        headers = request.headers
        host = headers[b"host"]
        name = host[1:].partition(b"]")[0] if host[:1] == b"[" else host.partition(b":")[0]
        return (
            self._is_bound_to_loopback
            and _is_loopback(name)
            and _FORWARDING_HEADERS.isdisjoint(headers)
            and (
                not _is_cross_origin(request)
                or (scope in ("read", "write") and headers[b"origin"] in self._cors_headers)
            )
        )


def _has_token(request: Request, token: bytes) -> bool:
    scheme, _, credentials = request.headers.get(b"authorization", b"").partition(b" ")
    return hmac.compare_digest(credentials.strip(), token) and scheme.lower() == b"bearer"


def _is_cross_origin(request: Request) -> bool:
    headers = request.headers
    return b"origin" in headers and headers[b"origin"] != b"http://" + headers[b"host"]


def _is_loopback(host: bytes) -> bool:
    if host in (b"127.0.0.1", b"localhost"):
        return True
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host.decode()).is_loopback
    return False


def _read_token(settings: WebSettings, scope: Scope) -> bytes | None:
    name = f"{scope}_token"
    secret = getattr(settings, name)
    path = getattr(settings, f"{name}_file")
    if secret is None and path is None:
        return None
    if secret is not None and path is not None:
        raise SettingsError(f"give web.{name} or web.{name}_file, not both")
    try:
        token: str = path.read_text("latin-1").strip() if path else secret.get_secret_value()
    except OSError as error:
        raise SettingsError(f'setting "web.{name}_file": {path}: {error.strerror}') from error
    if not _TOKEN_PATTERN.fullmatch(token):
        raise SettingsError(f'setting "web.{name}": use 16 to 512 ASCII characters, with no space')
    return token.encode()
