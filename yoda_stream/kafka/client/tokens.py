"""Bearer tokens for SASL/OAUTHBEARER, from an OAuth 2.0 issuer or from Amazon's MSK IAM signer."""

import asyncio
import base64
import contextlib
import functools
import http.client
import logging
import math
import ssl
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable
from typing import Annotated, NamedTuple

import msgspec
from aiokafka import errors
from aiokafka.abc import AbstractTokenProvider

from yoda_stream.errors import SettingsError
from yoda_stream.settings.kafka import KafkaSettings, OAuthSettings

_REFRESH_FRACTION = 0.5
_USABLE_FRACTION = 0.9
"""Of a token's lifetime. The rest allows for clock skew and for the login itself."""
_RETRY_DELAY_S = 1
_DEFAULT_LIFETIME_S = 60
_MSK_LIFETIME_S = 300
"""The signature is valid for 900 s, but the temporary credentials in it may expire sooner."""
_MAX_RESPONSE_BYTES = 1 << 20

log = logging.getLogger(__name__)


class TokenError(errors.KafkaError):  # type: ignore[misc]
    """No token is available. As a `KafkaError`, it fails one connection attempt."""

    def __str__(self) -> str:
        return str(self.args[0])


class Token(NamedTuple):
    """A bearer token, valid for `lifetime_s` from when it was requested."""

    value: str
    lifetime_s: float


class _TokenResponse(msgspec.Struct):
    access_token: Annotated[str, msgspec.Meta(pattern=r"^[!-~]+\Z")]
    expires_in: Annotated[float, msgspec.Meta(gt=0)] = _DEFAULT_LIFETIME_S


class _ErrorResponse(msgspec.Struct):
    error: Annotated[str, msgspec.Meta(pattern=r"^\w{1,64}\Z")]


class TokenProvider(AbstractTokenProvider):  # type: ignore[misc]
    """Caches the result of the blocking `fetch_token`, for clients on any thread.

    A token is refreshed in the background while it is valid, so a slow issuer delays no login.
    `extensions` are sent with each token.
    """

    def __init__(self, fetch_token: Callable[[], Token], extensions: dict[str, str]) -> None:
        self._fetch_token = fetch_token
        self._extensions = extensions
        self._lock = threading.Lock()
        self._value = ""
        self._failure = "the issuer's token expired before it arrived"
        self._refresh_time = -math.inf
        self._expiry_time = -math.inf

    async def token(self) -> str:
        """Return a valid token, or raise `TokenError`. Called by aiokafka for each connection."""
        if time.time() >= self._expiry_time:
            await asyncio.to_thread(self._refresh_token)
            if time.time() >= self._expiry_time:
                raise TokenError(self._failure)
        elif time.time() >= self._refresh_time and not self._lock.locked():
            threading.Thread(target=self._refresh_token, daemon=True).start()
        return self._value

    def extensions(self) -> dict[str, str]:
        """Return the SASL extensions. Called by aiokafka."""
        return self._extensions

    def _refresh_token(self) -> None:
        with self._lock:
            # The wall clock, since a token also ages while the machine is suspended.
            if (request_time := time.time()) < self._refresh_time:
                return
            try:
                self._value, lifetime_s = self._fetch_token()
            except TokenError as error:
                self._failure = str(error)
                self._refresh_time = time.time() + _RETRY_DELAY_S
                if self._value:
                    log.warning("cannot refresh the Kafka token: %s", error)
            else:
                self._refresh_time = request_time + _REFRESH_FRACTION * lifetime_s
                self._expiry_time = request_time + _USABLE_FRACTION * lifetime_s


_providers: dict[str, TokenProvider] = {}


def get_token_provider(kafka: KafkaSettings) -> TokenProvider:
    """Return the provider that all of this process's clients share for the login in `kafka`."""
    secret = kafka.oauth.client_secret
    key = kafka.model_dump_json() + (secret.get_secret_value() if secret else "")
    return _providers.setdefault(key, _create_provider(kafka))


def _create_provider(kafka: KafkaSettings) -> TokenProvider:
    if kafka.sasl_mechanism == "OAUTHBEARER":
        fetch_token = functools.partial(_fetch_oauth_token, kafka.oauth, kafka.request_timeout_s)
        return TokenProvider(fetch_token, kafka.oauth.extensions)
    try:
        from aws_msk_iam_sasl_signer.MSKAuthTokenProvider import generate_auth_token
    except ImportError:
        raise SettingsError(
            'setting "kafka.sasl_mechanism": AWS_MSK_IAM needs the extra `aws`;'
            " run: pip install 'yoda-stream[aws]'"
        ) from None
    sign_request = functools.partial(generate_auth_token, kafka.aws_region)
    return TokenProvider(functools.partial(_sign_msk_token, sign_request), {})


def _sign_msk_token(sign_request: Callable[[], tuple[str, int]]) -> Token:
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        value, _ = sign_request()
    except AttributeError:  # The signer does not check that the chain found any.
        raise TokenError("the AWS default credential chain has no credentials") from None
    except (BotoCoreError, ClientError, OSError, ValueError) as error:
        raise TokenError(f"cannot load the AWS credentials: {error}") from None
    return Token(value, _MSK_LIFETIME_S)


def _fetch_oauth_token(oauth: OAuthSettings, timeout_s: float) -> Token:
    """Request a token with the client credentials grant (RFC 6749, section 4.4)."""
    form = {"grant_type": "client_credentials", "scope": oauth.scope, "audience": oauth.audience}
    body = urllib.parse.urlencode({name: value for name, value in form.items() if value})
    request = urllib.request.Request(
        str(oauth.token_url), body.encode(), {"Accept": "application/json"}
    )
    # Unlike an ordinary header, this does not follow a redirect to another host.
    request.add_unredirected_header("Authorization", _build_authorization(oauth))
    try:
        context = ssl.create_default_context(cafile=oauth.ca_file)
    except OSError as error:
        raise TokenError(f"cannot read kafka.oauth.ca_file {oauth.ca_file}: {error}") from None
    try:
        with urllib.request.urlopen(request, timeout=timeout_s, context=context) as response:
            content = response.read(_MAX_RESPONSE_BYTES)
        # Not strict: some issuers send `expires_in` as a string.
        token = msgspec.json.decode(content, type=_TokenResponse, strict=False)
    except urllib.error.HTTPError as error:
        cause = _describe_error_response(error)
    except (OSError, http.client.HTTPException) as error:
        cause = str(getattr(error, "reason", error))
    except msgspec.DecodeError as error:
        cause = f"invalid token response ({error})"
    else:
        return Token(token.access_token, token.expires_in)
    raise TokenError(f"no token for {oauth.client_id} from {oauth.token_url}: {cause}")


def _build_authorization(oauth: OAuthSettings) -> str:
    """Return the HTTP Basic credentials of `oauth`. A secret file is read on every call."""
    secret = oauth.client_secret.get_secret_value() if oauth.client_secret else ""
    if path := oauth.client_secret_file:
        try:
            secret = path.read_text(encoding="utf-8-sig").rstrip("\r\n")
        except (OSError, UnicodeError) as error:
            cause = error.strerror if isinstance(error, OSError) else "not text"
            raise TokenError(
                f"cannot read kafka.oauth.client_secret_file {path}: {cause}"
            ) from None
    credentials = ":".join(map(urllib.parse.quote_plus, [str(oauth.client_id), secret]))
    return f"Basic {base64.b64encode(credentials.encode()).decode()}"


def _describe_error_response(response: urllib.error.HTTPError) -> str:
    """Return the status and OAuth error code of `response`. Its other text may echo a secret."""
    description = f"HTTP {response.code}"
    with response, contextlib.suppress(msgspec.DecodeError, OSError, http.client.HTTPException):
        body = msgspec.json.decode(response.read(_MAX_RESPONSE_BYTES), type=_ErrorResponse)
        description += f" ({body.error})"
    return description
