"""Writes the reference pages from the code and the alert rules. Run `make reference`."""

import asyncio
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import typer
import yaml
from aiokafka import AIOKafkaClient

from yoda_stream import cli
from yoda_stream.engine.engine import Engine
from yoda_stream.settings import DEFAULT_FILE, Settings
from yoda_stream.worker.agents import reload
from yoda_stream.worker.agents.models import ModelFollower
from yoda_stream.worker.app import build_app
from yoda_stream.worker.collectors import register_collectors
from yoda_stream.worker.context import WorkerContext

DOCS = Path(__file__).parent
_GENERATED_NOTICE = "<!-- Written by `make reference`, from {}. -->"

_SETTINGS = """# Settings

Settings come from a TOML file, then `YODA_*` variables, then flags; the later wins. The file is
`--config`, or `$YODA_CONFIG`, or `yoda.toml` if there is one. An unknown key, or a misspelled
variable, is an error.

```toml
top = 20            # YODA_TOP=20

[web]
port = 8080         # YODA_WEB__PORT=8080
```

In a variable, write a list or a table as JSON. Workers apply edits to `rules` and `placements`
as they run. Other settings need a restart."""

_COMMANDS = """# Commands

Results go to standard output, and progress to standard error. A failure prints one line and exits
with a status other than 0. Flags override [settings](settings.md)."""

_METRICS = """# Metrics and alerts

Each worker serves its own metrics at `/metrics`, with the usual `process_*` ones. `compact` serves
only those of compactions and trend refreshes. No label takes its value from a visitor or an item,
and `version` keeps the last four models. [The console's page](console.md#live-quality) says what
hits measure."""

_ALERTS = """## Alerts

These are the rules of `deploy/prometheus/alerts.yml`. [Operations](operations.md#monitoring) says
how to load them."""

_KINDS = {"string": "text", "boolean": "true or false", "array": "list", "object": "table"}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤"}
_COMPUTED_DEFAULTS = {
    "cache_dir": "`yoda-stream` in `$XDG_CACHE_HOME` or `~/.cache`",
    "placements": "the [shipped ones](rules.md#placements)",
}


def render_pages() -> dict[Path, str]:
    parts = {
        "settings.md": [
            _GENERATED_NOTICE.format("yoda_stream/settings"),
            _SETTINGS,
            *_render_settings(),
        ],
        "commands.md": [
            _GENERATED_NOTICE.format("yoda_stream/cli"),
            _COMMANDS,
            *_render_commands(),
        ],
        "metrics.md": [
            _GENERATED_NOTICE.format("a worker's metrics and the alert rules"),
            _METRICS,
            _format_table(["Metric", "Type", "Labels", "Meaning"], asyncio.run(_render_metrics())),
            _ALERTS,
            _format_table(["Alert", "Severity", "When", "What to do"], _render_alerts()),
        ],
    }
    return {DOCS / name: "\n\n".join(blocks) + "\n" for name, blocks in parts.items()}


def _format_table(headings: list[str], rows: Iterable[list[str]]) -> str:
    def format_row(cells: list[str]) -> str:
        return f"| {' | '.join(' '.join(cell.split()).replace('|', '&#124;') for cell in cells)} |"

    return "\n".join([format_row(headings), "|---" * len(headings) + "|", *map(format_row, rows)])


def _render_settings() -> Iterator[str]:
    schema = Settings.model_json_schema()
    sections = [("", schema)]
    described = dict[str, str]()
    for prefix, section in sections:
        yield f"## `{prefix[:-1]}`" if prefix else "## General"
        if (first := described.setdefault(section["title"], prefix)) != prefix:
            yield f"The same keys as `{first[:-1]}`."
            continue
        rows = []
        inner_sections = []
        for name, field in section["properties"].items():
            if "$ref" not in field:
                about = field["description"]
                rows.append(
                    [f"`{name}`", _format_type(field), _format_default(prefix + name, field), about]
                )
            for suffix, inner in _find_subsections(field):
                inner = schema["$defs"][inner.rpartition("/")[2]]
                inner_sections.append((f"{prefix}{name}{suffix}.", inner))
        index = sections.index((prefix, section)) + 1
        sections[index:index] = inner_sections
        yield _format_table(["Setting", "Takes", "Default", "Meaning"], rows)


def _find_subsections(field: dict[str, Any]) -> Iterator[tuple[str, str]]:
    named = [("", field), ("[]", field.get("items", {}))]
    named += [(".NAME", inner) for inner in field.get("patternProperties", {}).values()]
    return ((suffix, inner["$ref"]) for suffix, inner in named if "$ref" in inner)


def _format_type(field: dict[str, Any]) -> str:
    field = field.get("anyOf", [field])[0]
    if "enum" in field:
        return ", ".join(f"`{value}`" for value in field["enum"])
    kind = {"path": "path", "date-time": "time", "password": "secret"}.get(field.get("format", ""))
    bounds = [f"{sign} {field[key]:,.15g}" for key, sign in _BOUNDS.items() if key in field]
    return f"{kind or _KINDS.get(field['type'], field['type'])} {', '.join(bounds)}"


def _format_default(name: str, field: dict[str, Any]) -> str:
    value = field.get("default")
    return _COMPUTED_DEFAULTS.get(name, "" if value in (None, [], {}) else f"`{json.dumps(value)}`")


def _render_commands() -> Iterator[str]:
    commands = dict(_find_leaf_commands(typer.main.get_command(cli.app), ()))
    rows = (
        [f"[`{name}`](#{name.replace(' ', '-')})", command.help.partition("\n\n")[0]]
        for name, command in commands.items()
    )
    yield _format_table(["Command", "Does"], rows)
    for name, command in commands.items():
        yield f"## {name}"
        yield command.help
        options = [
            [f"`{_format_usage(option)}`", _format_help(option)] for option in command.params
        ]
        yield _format_table(["Argument", "Meaning"], options)


def _find_leaf_commands(command: Any, words: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    if not hasattr(command, "commands"):
        yield " ".join(words), command
    for word, inner in getattr(command, "commands", {}).items():
        yield from _find_leaf_commands(inner, (*words, word))


def _format_usage(option: Any) -> str:
    value = (option.metavar or option.name.upper()).replace("|", "/")
    if option.param_type_name == "argument":
        return value if option.required else f"[{value}]"
    names = ", ".join([*option.opts, *option.secondary_opts])
    return names if option.is_flag else f"{names} {value}"


def _format_help(option: Any) -> str:
    if option.required and option.param_type_name == "option":
        return f"{option.help or ''} Required."
    has_default = option.default is not None and not isinstance(option.default, bool)
    return f"{option.help or ''} {f'Default: `{option.default}`.' * has_default}"


async def _render_metrics() -> list[list[str]]:
    """Wire a worker, and never start it."""
    settings = Settings()
    context = WorkerContext(settings, Engine(settings), AIOKafkaClient(), 1)
    register_collectors(context)
    ModelFollower(context)
    reload.install_agent(build_app(context), context, DEFAULT_FILE, Settings)
    rows = []
    for family in context.metrics.registry.collect():
        name = family.name + "_total" * (family.type == "counter")
        # A family that has no samples yet knows its labels only privately.
        labels = family.samples[0].labels if family.samples else family._labelnames
        named = ", ".join(f"`{label}`" for label in labels if label != "le")
        if name.startswith("yoda_"):
            rows.append([f"`{name}`", family.type, named, family.documentation])
    return sorted(rows)


def _render_alerts() -> Iterator[list[str]]:
    rules = yaml.safe_load((DOCS.parent / "deploy/prometheus/alerts.yml").read_text("utf-8"))
    for rule in (rule for group in rules["groups"] for rule in group["rules"]):
        description = rule["annotations"]
        yield [
            f"`{rule['alert']}`",
            rule["labels"]["severity"],
            description["summary"],
            description["action"],
        ]


if __name__ == "__main__":
    for path, text in render_pages().items():
        path.write_text(text, encoding="utf-8")
