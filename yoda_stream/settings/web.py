"""Settings of the web server."""

from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveFloat, SecretStr

from yoda_stream.settings.base import Section

Origin = Annotated[str, Field(pattern=r"^https?://[^/\s]+$")]


class WebSettings(Section):
    """The listen address, tokens and optional endpoints of the HTTP server."""

    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    """The address to listen on. Unless it is loopback, endpoints without a token are disabled."""
    port: Annotated[int, Field(ge=1, le=65535)] = 6066
    """The port of the probes, the metrics, the read API and the console."""
    read_token: SecretStr | None = None
    """The bearer token of the read API: 16 characters or more, the same on every worker."""
    read_token_file: Path | None = None
    """A file that contains `read_token`."""
    write_token: SecretStr | None = None
    """The bearer token for `POST /v1/events`."""
    write_token_file: Path | None = None
    """A file that contains `write_token`."""
    user_token: SecretStr | None = None
    """The bearer token that reads and writes, and with which a user id unlocks a profile."""
    user_token_file: Path | None = None
    """A file that contains `user_token`."""
    console_token: SecretStr | None = None
    """The bearer token for the console, which shows visitors' clicks."""
    console_token_file: Path | None = None
    """A file that contains `console_token`."""
    accept_events: bool = False
    """Serve `POST /v1/events`."""
    storefront: bool = False
    """Add the demo storefront to the console. Its clicks are published and used for training."""
    allowed_origins: list[Origin] = []
    """The origins that CORS allows to call the API, such as `https://shop.example`."""
    proxy_timeout_s: PositiveFloat = 0.035
    """The timeout of a request to a session's owner, after which the list ignores the session."""
