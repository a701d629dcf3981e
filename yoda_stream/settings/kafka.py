"""Settings of the connection to Kafka and of the topics."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, PositiveInt, SecretStr, field_validator, model_validator

from yoda_stream.settings.base import Section

Days = Annotated[float, Field(ge=0.001, le=3650)]
_ExtensionValue = Annotated[str, Field(pattern=r"^[ -~]+$")]
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
_FIXED_TOPIC_KEYS = {"cleanup.policy", "message.timestamp.type"}


class OAuthSettings(Section):
    """The OAuth 2.0 client credentials of the `OAUTHBEARER` mechanism."""

    token_url: str | None = None
    """The issuer's token endpoint. It must use HTTPS, except on loopback."""
    client_id: str | None = None
    """The client's id at the issuer."""
    client_secret: SecretStr | None = None
    """The client's secret."""
    client_secret_file: Path | None = None
    """A file that contains the client's secret. It is read again for each token."""
    scope: str | None = None
    """The space-separated scopes to request."""
    audience: str | None = None
    """The audience to request, for an issuer that requires one."""
    extensions: dict[str, _ExtensionValue] = {}
    """SASL extensions, such as Confluent Cloud's `logicalCluster` and `identityPoolId`."""
    ca_file: Path | None = None
    """The PEM file of the issuer's CA certificates; by default, the system trust store."""

    @field_validator("token_url")
    @classmethod
    def _check_token_url(cls, value: str | None) -> str | None:
        if value is not None:
            url = urlsplit(value)
            is_local = url.scheme == "http" and url.hostname in _LOOPBACK_HOSTS
            if not (url.hostname and (url.scheme == "https" or is_local)) or not value.isascii():
                raise ValueError("expected an https:// URL in ASCII, or http:// on loopback")
            if "@" in url.netloc:
                raise ValueError("give credentials as client_id and client_secret, not in the URL")
        return value

    @model_validator(mode="after")
    def _check_credentials(self) -> Self:
        if self.client_secret and self.client_secret_file:
            raise ValueError("give client_secret or client_secret_file, not both")
        required = [self.token_url, self.client_id, self.client_secret or self.client_secret_file]
        if any(required) and not all(required):
            raise ValueError("a login needs token_url, client_id, and client_secret or its file")
        return self


def _flatten_config(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield `config` as Kafka's keys and text. TOML reads an unquoted `segment.ms` as a table."""
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _flatten_config(value, f"{prefix}{key}.")
        else:
            yield prefix + key, str(value).lower() if isinstance(value, int | float) else value


class KafkaSettings(Section):
    """Authentication, timeouts and the configuration of new topics."""

    tls: bool = False
    """Use TLS and verify the certificates. Implied by `ca_file`, `cert_file` or MSK IAM."""
    ca_file: Path | None = None
    """The PEM file of CA certificates; by default, the system trust store."""
    cert_file: Path | None = None
    """The client's PEM certificate, for mutual TLS."""
    key_file: Path | None = None
    """The client's unencrypted private key, unless `cert_file` contains it."""
    sasl_mechanism: (
        Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER", "AWS_MSK_IAM"] | None
    ) = None
    """The SASL mechanism.

    `OAUTHBEARER` requires `oauth`, and `AWS_MSK_IAM` requires `aws_region`. The others require
    `username`, and `password` or `password_file`.
    """
    username: str | None = None
    """The SASL user."""
    password: SecretStr | None = None
    """The SASL password."""
    password_file: Path | None = None
    """A file that contains the SASL password."""
    oauth: OAuthSettings = OAuthSettings()
    aws_region: Annotated[str, Field(pattern=r"^[a-z]+(-[a-z]+)+-\d+$")] | None = None
    """The region of the MSK cluster, such as `eu-west-1`."""
    request_timeout_s: Annotated[float, Field(gt=0, le=1e6)] = 20
    """The timeout of a request to a broker."""

    partitions: Annotated[int, Field(ge=1, le=4096)] = 12
    """The partition count of a new installation, and so its maximum number of workers.

    It cannot change once the topics exist.
    """
    replication: PositiveInt | None = None
    """The replication factor of new topics; by default 3, or the broker count if lower."""
    clicks_days: Days = 3
    """The retention of a new `clicks` or `dead-letters` topic."""
    lists_days: Days = 1
    """The retention of a new `recommendations` topic."""
    history_days: Days = 30
    """The retention of a new `history` topic, which holds ended sessions."""
    experiment_days: Days = 90
    """How long an experiment's outcomes are kept after it stops or changes."""
    topic_config: dict[str, dict[str, str]] = {}
    """Overrides of the settings of new topics, by topic name without the namespace, or `all`.

    An empty string leaves a setting to the broker.
    """

    maven_repository: str | None = None
    """The URL of a Maven mirror for the local broker's jars; by default, Maven Central."""

    @property
    def uses_tls(self) -> bool:
        """Whether TLS is enabled, explicitly or by a certificate file."""
        return bool(self.tls or self.ca_file or self.cert_file or self.aws_region)

    @property
    def uses_tokens(self) -> bool:
        """Whether the login sends a bearer token."""
        return self.sasl_mechanism in ("OAUTHBEARER", "AWS_MSK_IAM")

    @field_validator("topic_config", mode="before")
    @classmethod
    def _normalize_topic_config(cls, topics: Any) -> Any:
        if not isinstance(topics, dict):
            return topics
        return {
            topic: dict(_flatten_config(config)) if isinstance(config, dict) else config
            for topic, config in topics.items()
        }

    @field_validator("topic_config")
    @classmethod
    def _check_topic_config(cls, topics: dict[str, dict[str, str]]) -> dict[str, dict[str, str]]:
        for topic, config in topics.items():
            if fixed := config.keys() & _FIXED_TOPIC_KEYS:
                raise ValueError(f"{topic}: {min(fixed)} cannot be overridden")
        return topics

    @model_validator(mode="after")
    def _check_credentials(self) -> Self:
        if self.password and self.password_file:
            raise ValueError("give password or password_file, not both")
        credentials = [self.sasl_mechanism, self.username, self.password or self.password_file]
        if self.uses_tokens and (self.username or self.password or self.password_file):
            raise ValueError(f"sasl_mechanism {self.sasl_mechanism} takes no username or password")
        if (self.sasl_mechanism == "OAUTHBEARER") != bool(self.oauth.token_url):
            raise ValueError("sasl_mechanism OAUTHBEARER and oauth.token_url require each other")
        if (self.sasl_mechanism == "AWS_MSK_IAM") != bool(self.aws_region):
            raise ValueError("sasl_mechanism AWS_MSK_IAM and aws_region require each other")
        if not self.uses_tokens and any(credentials) and not all(credentials):
            raise ValueError("a login needs sasl_mechanism, username, and password or its file")
        if self.key_file and not self.cert_file:
            raise ValueError("key_file needs cert_file")
        return self
