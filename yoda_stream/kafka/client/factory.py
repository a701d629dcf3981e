"""Creates every Kafka client, so that all use the same security settings."""

import asyncio
import contextlib
import ssl
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aiokafka import AIOKafkaClient, AIOKafkaConsumer, AIOKafkaProducer, errors
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.conn import collect_hosts, create_conn
from aiokafka.protocol.admin import ApiVersionRequest

from yoda_stream.common.clock import DAY_MS
from yoda_stream.errors import BrokerError, SettingsError
from yoda_stream.kafka.client.tokens import TokenError, get_token_provider
from yoda_stream.kafka.client.waiting import report_wait
from yoda_stream.kafka.compat.client_patches import patch_client
from yoda_stream.kafka.compat.consumer_patches import patch_consumer
from yoda_stream.kafka.compat.internals import send_admin_request, stop_consumer, stop_producer
from yoda_stream.kafka.protocol.api_versions import (
    REQUIRED_APIS,
    BrokerVersions,
    build_version_error,
)
from yoda_stream.settings import Settings
from yoda_stream.settings.kafka import KafkaSettings

if TYPE_CHECKING:
    from faust.types.auth import CredentialsT

_AUTHORIZATION_ERRORS = (
    errors.TopicAuthorizationFailedError,
    errors.GroupAuthorizationFailedError,
    errors.ClusterAuthorizationFailedError,
    errors.TransactionalIdAuthorizationFailed,
)
_DIAGNOSIS_TIMEOUT_MS = 3000

patch_client()
patch_consumer()


async def connect_client(settings: Settings) -> AIOKafkaClient:
    """Return a network client for a `Cluster`, connected as in `settings`. The caller closes it."""
    # `Cluster` refreshes the metadata of its own topics, so the client need not fetch it all.
    client = AIOKafkaClient(**build_connection_options(settings), metadata_max_age_ms=365 * DAY_MS)
    await client.bootstrap()
    return client


async def start_producer(settings: Settings, **options: Any) -> AIOKafkaProducer:
    """Return a started, idempotent producer for `settings`. The caller stops it.

    `options` override aiokafka's arguments.
    """
    producer = AIOKafkaProducer(
        **{"enable_idempotence": True} | await _load_connection_options(settings) | options
    )
    await _start_client(settings, producer, producer.stop)
    return producer


async def start_consumer(settings: Settings, **options: Any) -> AIOKafkaConsumer:
    """Return a started consumer for `settings`, with `read_committed` and no auto-commit.

    `options` override aiokafka's arguments. The caller stops the consumer.
    """
    defaults = {
        "isolation_level": "read_committed",
        "enable_auto_commit": False,
        "auto_offset_reset": "earliest",
    }
    consumer = AIOKafkaConsumer(**defaults | await _load_connection_options(settings) | options)
    await _start_client(settings, consumer, consumer.stop)
    return consumer


@contextlib.asynccontextmanager
async def open_producer(settings: Settings, **options: Any) -> AsyncIterator[AIOKafkaProducer]:
    """Yield `start_producer(settings, **options)`, translating Kafka errors to `BrokerError`."""
    producer = await start_producer(settings, **options)
    try:
        with translate_errors(settings):
            yield producer
    finally:
        await stop_producer(producer)


@contextlib.asynccontextmanager
async def open_consumer(settings: Settings, **options: Any) -> AsyncIterator[AIOKafkaConsumer]:
    """Yield `start_consumer(settings, **options)`, translating Kafka errors to `BrokerError`."""
    # Requests queue behind a fetch that waits at the end of a partition, so keep that wait short.
    consumer = await start_consumer(settings, **{"fetch_max_wait_ms": 20} | options)
    try:
        with translate_errors(settings):
            yield consumer
    finally:
        await stop_consumer(consumer)


@contextlib.asynccontextmanager
async def open_admin(settings: Settings) -> AsyncIterator[AIOKafkaAdminClient]:
    """Yield an admin client for `settings`, translating Kafka errors to `BrokerError`.

    Raises `BrokerError` if the broker lacks a request that a worker needs.
    """
    admin = AIOKafkaAdminClient(**await _load_connection_options(settings))
    await _start_client(settings, admin, admin.close)
    try:
        with translate_errors(settings):
            versions = await fetch_api_versions(admin)
            if missing := [api for api in REQUIRED_APIS if api.find_version(versions) is None]:
                raise build_version_error(versions, missing, f"Kafka at {settings.broker}")
            yield admin
    finally:
        await admin.close()


async def fetch_api_versions(admin: AIOKafkaAdminClient) -> BrokerVersions:
    """Return the request versions that a broker of the cluster of `admin` accepts."""
    response = await send_admin_request(admin, ApiVersionRequest())
    return {key: (lowest, highest) for key, lowest, highest in response.api_versions}


def build_faust_credentials(settings: Settings) -> CredentialsT | None:
    """Return Faust's `broker_credentials` for `settings`."""
    from faust.auth import OAuthCredentials, SASLCredentials, SSLCredentials

    kafka = settings.kafka
    context = _create_tls_context(kafka)
    if kafka.uses_tokens:
        return OAuthCredentials(oauth_cb=get_token_provider(kafka), ssl_context=context)
    if kafka.sasl_mechanism:
        return SASLCredentials(
            username=kafka.username,
            password=_read_password(kafka),
            ssl_context=context,
            mechanism=kafka.sasl_mechanism,
        )
    return SSLCredentials(context) if context else None


@contextlib.contextmanager
def translate_errors(settings: Settings) -> Iterator[None]:
    """Raise aiokafka's errors as a one-line `BrokerError` that names the broker of `settings`."""
    try:
        yield
    except _AUTHORIZATION_ERRORS as error:
        raise BrokerError(
            f"Kafka at {settings.broker} refuses us ({error});"
            " `yoda-stream topics plan` prints the rights to ask for"
        ) from error
    except errors.KafkaError as error:
        raise BrokerError(f"Kafka at {settings.broker}: {error}") from error
    except TimeoutError as error:
        raise BrokerError(f"Kafka at {settings.broker} did not answer in time") from error


async def _load_connection_options(settings: Settings) -> dict[str, Any]:
    """Build the options in a thread: loading the system's certificates blocks the event loop."""
    return await asyncio.to_thread(build_connection_options, settings)


async def _start_client(settings: Settings, client: Any, stop: Any) -> None:
    try:
        with translate_errors(settings), report_wait(f"connecting to Kafka at {settings.broker}"):
            try:
                await client.start()
            except NotImplementedError as error:  # aiokafka has no version that the broker accepts.
                raise errors.IncompatibleBrokerVersion(str(error)) from error
            except errors.KafkaConnectionError as error:
                cause = await _diagnose_connection_failure(settings)
                raise BrokerError(f"cannot reach Kafka at {settings.broker}: {cause}") from error
    except BaseException:
        await stop()
        raise


async def _diagnose_connection_failure(settings: Settings) -> str:
    """Connect once more and return the cause of the failure, which aiokafka only logs."""
    (host, port, _), *_ = collect_hosts(settings.broker, randomize=False)
    security = _build_security_options(settings.kafka)
    try:
        connection = await create_conn(
            host, port, request_timeout_ms=_DIAGNOSIS_TIMEOUT_MS, **security
        )
    except ssl.SSLCertVerificationError as error:
        return f"its certificate is not trusted ({error.verify_message}); check kafka.ca_file"
    except errors.UnsupportedSaslMechanismError:
        return f"the broker does not offer SASL {settings.kafka.sasl_mechanism}"
    except errors.IllegalSaslStateError:
        return "this port takes no SASL login"
    except TokenError as error:
        return str(error)
    except errors.BrokerResponseError as error:
        if settings.kafka.uses_tokens:
            return f"the broker refused the {settings.kafka.sasl_mechanism} token: {error}"
        return f"the broker refused the login of {settings.kafka.username}"
    except ConnectionRefusedError:
        return "nothing listens there"
    except TimeoutError:
        return "the broker does not answer"
    except ssl.SSLError, ConnectionError, errors.KafkaError:
        pass
    except OSError as error:
        return str(error.strerror or error)
    else:
        connection.close()
    return (
        f"the broker hung up on {security['security_protocol']};"
        " check which of TLS, a client certificate and a SASL login this port expects"
    )


def build_connection_options(settings: Settings) -> dict[str, Any]:
    """Return the address and security arguments of every aiokafka client for `settings`."""
    return {
        "bootstrap_servers": settings.broker,
        "client_id": settings.namespace,
        "request_timeout_ms": int(settings.kafka.request_timeout_s * 1000),
        **_build_security_options(settings.kafka),
    }


def _build_security_options(kafka: KafkaSettings) -> dict[str, Any]:
    channel = "SSL" if kafka.uses_tls else "PLAINTEXT"
    security = {"security_protocol": channel, "ssl_context": _create_tls_context(kafka)}
    if kafka.uses_tokens:
        security |= {
            "security_protocol": f"SASL_{channel}",
            "sasl_mechanism": "OAUTHBEARER",
            "sasl_oauth_token_provider": get_token_provider(kafka),
        }
    elif kafka.sasl_mechanism:
        security |= {
            "security_protocol": f"SASL_{channel}",
            "sasl_mechanism": kafka.sasl_mechanism,
            "sasl_plain_username": kafka.username,
            "sasl_plain_password": _read_password(kafka),
        }
    return security


def _create_tls_context(kafka: KafkaSettings) -> ssl.SSLContext | None:
    if not kafka.uses_tls:
        return None
    with _translate_file_errors("ca_file", kafka.ca_file):
        context = ssl.create_default_context(cafile=kafka.ca_file)
    if kafka.cert_file:
        with _translate_file_errors("cert_file", f"{kafka.cert_file} with its key"):
            # Without `password`, OpenSSL would prompt for the password of an encrypted key.
            context.load_cert_chain(kafka.cert_file, kafka.key_file, password="")
    return context


def _read_password(kafka: KafkaSettings) -> str | None:
    if kafka.password_file is None:
        return kafka.password.get_secret_value() if kafka.password else None
    with _translate_file_errors("password_file", kafka.password_file):
        return kafka.password_file.read_text(encoding="utf-8").rstrip("\r\n")


@contextlib.contextmanager
def _translate_file_errors(setting: str, source: Path | str | None) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "not text"
        raise SettingsError(f'setting "kafka.{setting}": cannot read {source}: {cause}') from None
