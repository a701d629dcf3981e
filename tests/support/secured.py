"""One broker that enforces ACLs, with a listener for each login method."""

import contextlib
import shlex
from dataclasses import dataclass
from pathlib import Path

import pytest
import trustme
from confluent_kafka import admin
from cryptography.hazmat.primitives import serialization

from tests.support.kafka import wait_until
from tests.support.token_issuer import AUDIENCE, CLIENT_ID, CLIENT_SECRET, TokenIssuer
from yoda_stream.demo.broker import LocalBroker

USER = "yoda"
PASSWORD = "s3cret-of-the-shop"
LOGINS = ["tls", "mutual-tls", "PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"]
_MODULES = "org.apache.kafka.common.security"


@dataclass
class SecuredBroker:
    """The plain listener's anonymous user is the administrator."""

    broker: LocalBroker
    secrets_directory: Path
    admin: admin.AdminClient
    issuer: TokenIssuer

    def get_login_settings(self, login_method):
        """Return the settings overrides for `login_method`, one of `LOGINS` or OAUTHBEARER."""
        flags = {"kafka__ca_file": self.secrets_directory / "ca.pem"}
        if login_method == "tls":
            return flags | {"broker": self.broker.get_listener_address("TLS")}
        if login_method == "mutual-tls":
            return flags | {
                "broker": self.broker.get_listener_address("MUTUAL"),
                "kafka__cert_file": self.secrets_directory / "client.pem",
                "kafka__key_file": self.secrets_directory / "client.key",
            }
        if login_method == "OAUTHBEARER":
            return flags | {
                "broker": self.broker.get_listener_address("LOGIN"),
                "kafka__sasl_mechanism": login_method,
                "kafka__oauth__token_url": self.issuer.url,
                "kafka__oauth__client_id": CLIENT_ID,
                "kafka__oauth__client_secret": CLIENT_SECRET,
                "kafka__oauth__audience": AUDIENCE,
                "kafka__oauth__extensions": {"logicalCluster": "lkc-1"},
            }
        return flags | {
            "broker": self.broker.get_listener_address("LOGIN"),
            "kafka__sasl_mechanism": login_method,
            "kafka__username": USER,
            "kafka__password_file": self.secrets_directory / "password",
        }

    def apply_plan(self, plan):
        """Apply exactly the commands in `plan`, the output of `topics plan`."""
        topics = []
        acls = []
        for words in filter(None, (shlex.split(line, comments=True) for line in plan.splitlines())):
            options = {}
            for flag, value in zip(words[4::2], words[5::2], strict=True):
                options.setdefault(flag.removeprefix("--"), []).append(value)
            if words[0] == "kafka-topics.sh":
                topics.append(_parse_topic(options))
            else:
                acls += _parse_acls(options)
        for create, resources in [
            (self.admin.create_topics, topics),
            (self.admin.create_acls, acls),
        ]:
            for future in create(resources).values() if resources else ():
                future.result(60)
        # The broker learns of them a little after the controller has answered.
        match_all = admin.AclBindingFilter("ANY", None, "ANY", None, None, "ANY", "ANY")
        wait_until(lambda: set(acls) <= set(self.admin.describe_acls(match_all).result(60)))


def _parse_topic(options):
    return admin.NewTopic(
        options["topic"][0],
        int(options["partitions"][0]),
        int(options["replication-factor"][0]),
        config=dict(pair.split("=") for pair in options["config"]),
    )


def _parse_acls(options):
    (resource,) = options.keys() & {"topic", "group", "transactional-id"}
    return [
        admin.AclBinding(
            resource.replace("-", "_").upper(),
            options[resource][0],
            options["resource-pattern-type"][0].upper(),
            options["allow-principal"][0],
            "*",
            operation.replace("Configs", "_Configs").upper(),
            "ALLOW",
        )
        for operation in options["operation"]
    ]


def _write_certificates(secrets_directory):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(secrets_directory / "ca.pem")
    server = authority.issue_cert("127.0.0.1")
    key = serialization.load_pem_private_key(server.private_key_pem.bytes(), None).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (secrets_directory / "server.pem").write_bytes(key + server.cert_chain_pems[0].bytes())
    client = authority.issue_cert("shop.example", common_name=USER)
    client.cert_chain_pems[0].write_to_path(secrets_directory / "client.pem")
    client.private_key_pem.write_to_path(secrets_directory / "client.key")


def _build_oauth_properties(issuer):
    prefix = "listener.name.login.oauthbearer"
    return {
        f"{prefix}.sasl.jaas.config": f"{_MODULES}.oauthbearer.OAuthBearerLoginModule required;",
        f"{prefix}.sasl.server.callback.handler.class": (
            f"{_MODULES}.oauthbearer.OAuthBearerValidatorCallbackHandler"
        ),
        # Makes the broker close a connection whose token has expired.
        f"{prefix}.connections.max.reauth.ms": "3600000",
        "sasl.oauthbearer.jwks.endpoint.url": issuer.url,
        "sasl.oauthbearer.expected.audience": AUDIENCE,
        "sasl.oauthbearer.expected.issuer": issuer.url,
        "sasl.oauthbearer.clock.skew.seconds": "0",
    }


@pytest.fixture(scope="session")
def secured(tmp_path_factory):
    secrets_directory = tmp_path_factory.mktemp("secrets")
    _write_certificates(secrets_directory)
    (secrets_directory / "password").write_text(f"{PASSWORD}\n")
    scram = f"{_MODULES}.scram.ScramLoginModule required;"
    properties = {
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS",
        "auto.create.topics.enable": "true",
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": str(secrets_directory / "server.pem"),
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": str(secrets_directory / "ca.pem"),
        "ssl.principal.mapping.rules": "RULE:^.*CN=([^,]+).*$/$1/,DEFAULT",
        "listener.name.mutual.ssl.client.auth": "required",
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER",
        "listener.name.login.plain.sasl.jaas.config": (
            f'{_MODULES}.plain.PlainLoginModule required user_{USER}="{PASSWORD}";'
        ),
        "listener.name.login.scram-sha-256.sasl.jaas.config": scram,
        "listener.name.login.scram-sha-512.sasl.jaas.config": scram,
    }
    listeners = {"TLS": "SSL", "MUTUAL": "SSL", "LOGIN": "SASL_SSL"}
    with contextlib.ExitStack() as stack:
        issuer = stack.enter_context(TokenIssuer())
        properties |= _build_oauth_properties(issuer)
        allowed_urls = f"-Dorg.apache.kafka.sasl.oauthbearer.allowed.urls={issuer.url}"
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("JAVA_TOOL_OPTIONS", allowed_urls, prepend=" ")
            broker = stack.enter_context(LocalBroker(listeners=listeners, properties=properties))
        client = admin.AdminClient({"bootstrap.servers": broker.address, "log_level": 3})
        for mechanism in (admin.ScramMechanism.SCRAM_SHA_256, admin.ScramMechanism.SCRAM_SHA_512):
            info = admin.ScramCredentialInfo(mechanism, 4096)
            credential = admin.UserScramCredentialUpsertion(USER, info, PASSWORD.encode())
            client.alter_user_scram_credentials([credential])[USER].result(60)
        yield SecuredBroker(broker, secrets_directory, client, issuer)
