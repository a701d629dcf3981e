"""`yoda-stream check`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from yoda_stream.cli.options import Broker, Catalog, CatalogFormat, Config, FeedFormat, Format
from yoda_stream.errors import SettingsError

if TYPE_CHECKING:
    from yoda_stream.inputs.report import InputReport
    from yoda_stream.inputs.topic_sample import TopicRecord
    from yoda_stream.settings import Settings

_ROWS_PER_WRITE = 100_000

app = typer.Typer(no_args_is_help=True, help="Show what a file or a topic would be read as.")

InputPath = Annotated[
    Path | None, typer.Argument(help="A file, gzipped or not, or a directory of parts.")
]
Topic = Annotated[str | None, typer.Option(metavar="NAME", help="Read a topic and not a file.")]
RecordCount = Annotated[
    int, typer.Option(min=1, metavar="N", help="Records to read from the end of each partition.")
]
PrintLines = Annotated[
    bool, typer.Option("--print", help="Write canonical JSON lines; the report goes to stderr.")
]


@app.command("events")
def check_events(
    file: InputPath = None,
    format: Format = None,
    catalog: Catalog = None,
    catalog_format: CatalogFormat = None,
    print_lines: PrintLines = False,
    topic: Topic = None,
    last: RecordCount = 1000,
    broker: Broker = None,
    config: Config = None,
) -> None:
    """Count accepted, skipped and rejected events, and warn of what would fail silently."""
    from yoda_stream.common.progress import show_progress
    from yoda_stream.engine.catalog.rule_checks import find_unblocked_fees
    from yoda_stream.inputs import topic_sample
    from yoda_stream.inputs.files import load
    from yoda_stream.inputs.suggestions import suggest_event_settings
    from yoda_stream.inputs.validation import validate_item_ids
    from yoda_stream.settings import load_settings

    show_progress()
    settings = load_settings(config, broker=broker)
    if file and not topic:
        parsed = load.inspect_events(file, settings.inputs, format)
        if _needs_suggestion(file, parsed.report):
            inputs = settings.inputs.model_copy(update={"format": parsed.report.format})
            parsed.report.suggested_settings = suggest_event_settings(file, inputs)
    else:
        parsed = topic_sample.read_sampled_events(
            *_sample_topic(settings, file, topic, last), settings.inputs, format
        )
    items = load.read_catalog(catalog, settings.inputs, catalog_format).items if catalog else []
    parsed.report.warnings += validate_item_ids(parsed.clicks, items)
    parsed.report.warnings += find_unblocked_fees(parsed.clicks, items, settings)
    if print_lines:
        for chunk in parsed.all_events.iter_slices(_ROWS_PER_WRITE):
            sys.stdout.buffer.write(chunk.write_ndjson().encode())
    types = parsed.all_events["type"].value_counts().sort("type").iter_rows()
    _print_report(
        parsed.report, [f"accepted {count:,}: {kind}" for kind, count in types], print_lines
    )


@app.command("catalog")
def check_catalog(
    file: InputPath = None,
    format: FeedFormat = None,
    print_lines: PrintLines = False,
    topic: Topic = None,
    last: RecordCount = 1000,
    broker: Broker = None,
    config: Config = None,
) -> None:
    """Count accepted, skipped and rejected rows, and the items that they leave."""
    from yoda_stream.engine.catalog.rule_checks import validate_rules
    from yoda_stream.inputs import topic_sample
    from yoda_stream.inputs.files import load
    from yoda_stream.inputs.records.catalog import encode_item
    from yoda_stream.inputs.suggestions import suggest_catalog_settings
    from yoda_stream.settings import load_settings

    settings = load_settings(config, broker=broker)
    if file and not topic:
        parsed = load.inspect_catalog(file, settings.inputs, format)
        parsed.report.warnings += validate_rules(parsed.items, settings) if parsed.items else []
        if not parsed.items and _needs_suggestion(file, parsed.report):
            inputs = settings.inputs.model_copy(update={"catalog_format": parsed.report.format})
            parsed.report.suggested_settings = suggest_catalog_settings(file, inputs)
        if parsed.items and not parsed.has_availability:
            parsed.report.warnings.append(
                "no row says whether its item is in stock, so all count as available; "
                "if a column does, name it in inputs.catalog.available"
            )
    else:
        sample = _sample_topic(settings, file, topic, last)
        parsed = topic_sample.read_sampled_catalog(*sample, settings.inputs, format)
    if print_lines:
        sys.stdout.buffer.writelines(encode_item(item) + b"\n" for item in parsed.items)
    n_available = sum(item.available for item in parsed.items)
    n_groups = len({item.group_id for item in parsed.items} - {None})
    summary = (
        f"items: {len(parsed.items):,}; available: {n_available:,}; variant groups: {n_groups:,}"
    )
    _print_report(parsed.report, [summary], print_lines)


def _needs_suggestion(file: Path, report: InputReport) -> bool:
    """Return whether `report` has a problem that no format solves, and `file` can be read again."""
    has_problem = bool(report.rejected or report.warnings)
    return has_problem and not report.likely_format and not file.is_fifo()


def _sample_topic(
    settings: Settings, file: Path | None, topic: str | None, last: int
) -> tuple[str, list[TopicRecord]]:
    import asyncio

    from yoda_stream.inputs.records.framing import KEY_HEADER, VALUE_HEADER, prepend_header
    from yoda_stream.inputs.topic_sample import TopicRecord
    from yoda_stream.kafka.client.sampling import get_record_time, read_latest_records

    if file or not topic:
        raise SettingsError("give either a FILE or --topic NAME")
    # Without a registry, JSON after a GUID header is still read as plain JSON.
    has_registry = bool(settings.inputs.schema_registry.url)
    return topic, [
        TopicRecord(
            f"partition {record.partition} offset {record.offset}",
            prepend_header(record.key, record.headers if has_registry else (), KEY_HEADER),
            prepend_header(record.value, record.headers if has_registry else (), VALUE_HEADER),
            get_record_time(record),
        )
        for record in asyncio.run(read_latest_records(settings, topic, last))
    ]


def _print_report(report: InputReport, summary: list[str], to_stderr: bool) -> None:
    sys.stdout.flush()
    lines = [report.format_counts(), *summary, *report.format_skips(), *report.format_problems()]
    if report.suggested_settings:
        lines += ["these settings read more of it:", report.suggested_settings]
    print("\n".join(lines), file=sys.stderr if to_stderr else sys.stdout, flush=True)
    report.require_accepted()
