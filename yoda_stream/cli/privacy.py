"""`yoda-stream forget` and `yoda-stream export`: erasure and subject access requests."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from yoda_stream.cli import options
from yoda_stream.errors import BrokerError, InputError

_MAX_EXAMPLE_IDS = 10

SessionIds = Annotated[
    list[str] | None, typer.Option(metavar="ID", help="A session id; may be repeated.")
]
VisitorIds = Annotated[
    list[str] | None, typer.Option(metavar="ID", help="A visitor id; may be repeated.")
]
UserIds = Annotated[
    list[str] | None, typer.Option(metavar="ID", help="A user id; may be repeated.")
]


def forget_visitors(
    session: SessionIds = None,
    visitor: VisitorIds = None,
    user: UserIds = None,
    sessions_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Session ids, one a line.")
    ] = None,
    visitors_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Visitor ids, one a line.")
    ] = None,
    users_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="User ids, one a line.")
    ] = None,
    wait: Annotated[
        float, typer.Option(min=0, metavar="S", help="How long the workers may take to confirm.")
    ] = 60,
    broker: options.Broker = None,
    namespace: options.Namespace = None,
    config: options.Config = None,
) -> None:
    """Erase people from live state, history and profiles, and print when the last copy goes."""
    import asyncio

    from yoda_stream.cli.common import load_command_settings
    from yoda_stream.inputs.files.id_files import read_ids
    from yoda_stream.kafka.stores import erasure

    settings = load_command_settings(config, broker=broker, namespace=namespace)
    sessions = read_ids("session id", session or (), sessions_file)
    visitors = read_ids("visitor id", visitor or (), visitors_file)
    users = read_ids("user id", user or (), users_file)
    if not (sessions or visitors or users):
        raise InputError("name whom to forget: --session, --visitor, --user, or a file of such ids")
    result = asyncio.run(erasure.erase_visitors(settings, sessions, users, wait, visitors))
    print(f"session ids found: {result.n_session_ids:,}")
    print(f"history records erased: {result.n_records:,}")
    _print_unknown_ids("session", result.unknown_sessions)
    _print_unknown_ids("visitor", result.unknown_visitors)
    _print_unknown_ids("user", result.unknown_users)
    if result.unconfirmed:
        raise BrokerError(
            f"no worker confirmed within {wait:g} s for partitions {result.unconfirmed}, so live"
            " sessions may remain; run this again while the workers are running"
        )
    _print_deadlines(asyncio.run(erasure.compute_deletion_deadlines_ms(settings)))


def export_visitors(
    session: SessionIds = None,
    visitor: VisitorIds = None,
    user: UserIds = None,
    broker: options.Broker = None,
    namespace: options.Namespace = None,
    config: options.Config = None,
) -> None:
    """Print what is stored about a user, visitor or session, as JSON lines."""
    import asyncio

    import msgspec

    from yoda_stream.cli.common import load_command_settings
    from yoda_stream.inputs.files.id_files import read_ids
    from yoda_stream.kafka.stores.subject_export import export_subjects
    from yoda_stream.kafka.stores.subjects import Subjects

    settings = load_command_settings(config, broker=broker, namespace=namespace)
    if not (session or visitor or user):
        raise InputError("name whom to export: --session, --visitor or --user")
    subjects = Subjects(
        read_ids("session id", session or (), None),
        read_ids("visitor id", visitor or (), None),
        read_ids("user id", user or (), None),
    )
    lines = asyncio.run(export_subjects(settings, subjects))
    for line in lines:
        print(msgspec.json.encode(line).decode())
    if not lines:
        typer.echo("nothing is stored under these ids; is the spelling exact?", err=True)


def _print_unknown_ids(kind: str, ids: list[str]) -> None:
    from yoda_stream.inputs.records.outcomes import format_value

    if ids:
        examples = ", ".join(map(format_value, ids[:_MAX_EXAMPLE_IDS]))
        if len(ids) > _MAX_EXAMPLE_IDS:
            examples += ", ..."
        print(f"{kind} ids with nothing stored: {len(ids):,} ({examples}); is the spelling exact?")


def _print_deadlines(deadlines_ms: Mapping[str, int | str]) -> None:
    from yoda_stream.cli.common import format_utc
    from yoda_stream.kafka.stores.erasure import NoDeadline

    for topic, deadline in deadlines_ms.items():
        text = f"gone by {format_utc(deadline)}" if isinstance(deadline, int) else deadline
        print(f"{topic}: {text}")
    if NoDeadline.NEVER in deadlines_ms.values():
        raise BrokerError("a topic keeps visitor data for ever; run `yoda-stream doctor`")
    if NoDeadline.UNKNOWN in deadlines_ms.values():
        print("when the last copy goes is unknown; ask the provider for those topics' retention")
    else:
        print(f"the last copy goes by {format_utc(max(map(int, deadlines_ms.values())))}")
