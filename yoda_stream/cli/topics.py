"""`yoda-stream topics ...` and `yoda-stream doctor`."""

import shlex
from typing import Annotated

import typer

from yoda_stream.cli.options import Broker, Config, Namespace
from yoda_stream.errors import BrokerError

app = typer.Typer(no_args_is_help=True, help="Create the topics, or print what to ask for.")
Partitions = Annotated[
    int | None, typer.Option(metavar="N", help="The most workers that can share the load.")
]


@app.command("create")
def create_topics(
    broker: Broker = None,
    partitions: Partitions = None,
    namespace: Namespace = None,
    config: Config = None,
) -> None:
    """Create the topics that are missing, and check those that exist."""
    import asyncio

    from yoda_stream.cli.common import load_command_settings
    from yoda_stream.kafka.admin.topics import TopicNames, ensure_topics, plan_topics

    settings = load_command_settings(
        config, broker=broker, namespace=namespace, kafka__partitions=partitions
    )
    n_partitions = asyncio.run(ensure_topics(settings, strict=True))
    if partitions not in (None, n_partitions):
        clicks_topic = TopicNames.from_settings(settings).clicks
        raise BrokerError(
            f"{clicks_topic} already has {n_partitions} partitions, and changing that to"
            f" {partitions} would split sessions; use a new namespace"
        )
    for topic in plan_topics(settings):
        print(f"{topic.name}: {f'{n_partitions} partitions' if topic.per_session else 'ready'}")


@app.command("plan")
def print_topic_plan(
    broker: Broker = None,
    partitions: Partitions = None,
    principal: Annotated[
        str | None, typer.Option(metavar="User:NAME", help="By default, the SASL user.")
    ] = None,
    namespace: Namespace = None,
    config: Config = None,
) -> None:
    """Print the topics and ACLs as commands for a cluster's administrator. Connects to nothing."""
    from yoda_stream.cli.common import load_command_settings
    from yoda_stream.kafka.admin.acls import plan_acls
    from yoda_stream.kafka.admin.topics import FULL_REPLICATION, build_topic_requests

    settings = load_command_settings(
        config, broker=broker, namespace=namespace, kafka__partitions=partitions
    )
    kafka = settings.kafka
    server = ["--bootstrap-server", settings.broker]
    replication = kafka.replication or FULL_REPLICATION
    topics = build_topic_requests(settings, kafka.partitions, replication)
    print(f"# Topics, for a cluster of at least {replication}; kafka.replication changes that.")
    for topic in topics:
        arguments = ["kafka-topics.sh", *server, "--create", "--topic", topic.name]
        arguments += ["--partitions", str(topic.n_partitions)]
        arguments += ["--replication-factor", str(replication)]
        for key, value in topic.config.items():
            arguments += ["--config", f"{key}={value}"]
        print(shlex.join(arguments))
    print("\n# Rights, for the workers and every command but `topics create`.")
    for acl in plan_acls(settings):
        arguments = ["kafka-acls.sh", *server, "--add"]
        arguments += [
            "--allow-principal",
            principal or f"User:{kafka.username or kafka.oauth.client_id or settings.namespace}",
        ]
        arguments += [f"--{acl.resource}", acl.name, "--resource-pattern-type", acl.pattern]
        for operation in acl.operations:
            arguments += ["--operation", operation]
        print(shlex.join(arguments))


def diagnose_cluster(
    broker: Broker = None, namespace: Namespace = None, config: Config = None
) -> None:
    """Check a cluster: the login, our rights, partitions and retention."""
    import asyncio

    from yoda_stream.cli.common import load_command_settings
    from yoda_stream.kafka.admin.diagnostics import check_cluster

    settings = load_command_settings(config, broker=broker, namespace=namespace)

    async def print_findings() -> int:
        n_faults = 0
        async for level, subject, text in check_cluster(settings):
            print(f"{level:8}{subject}: {text}", flush=True)
            n_faults += level == "fault"
        return n_faults

    if n_faults := asyncio.run(print_findings()):
        raise BrokerError(f"faults found: {n_faults}; `yoda-stream topics plan` shows the layout")
