"""`yoda-stream experiments`: what the lists earn."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from yoda_stream.cli import options
from yoda_stream.errors import InputError

if TYPE_CHECKING:
    from yoda_stream.experiments.attribution import AttributionReport
    from yoda_stream.experiments.phases import Phase
    from yoda_stream.experiments.report import ExperimentReport
    from yoda_stream.kafka.stores.model_log import ModelRegistryState
    from yoda_stream.settings import Settings

app = typer.Typer(
    no_args_is_help=True, help="Report on A/B experiments, and on what each placement earns."
)

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@app.command("list")
def list_experiments(
    as_json: Json = False,
    broker: options.Broker = None,
    namespace: options.Namespace = None,
    config: options.Config = None,
) -> None:
    """List each phase of each experiment that workers have run."""
    import asyncio

    from yoda_stream.cli.common import format_utc, load_command_settings
    from yoda_stream.common.tables import print_table

    settings = load_command_settings(config, broker=broker, namespace=namespace)
    phases = asyncio.run(_read_registry(settings)).phases
    if as_json:
        _print_json(phases)
        return
    if not phases:
        print("no experiment has run; add [experiments.NAME] to the workers' settings")
        return
    rows = (
        [
            phase.name,
            str(phase.number),
            "running" if phase.stop_ms is None else "stopped",
            format_utc(phase.start_ms),
            "" if phase.stop_ms is None else format_utc(phase.stop_ms),
            ", ".join(phase.definition.placements or ["all"]),
            ", ".join(f"{arm.name} {arm.weight:g}" for arm in phase.definition.arms),
        ]
        for phase in phases
    )
    print_table(["name", "phase", "state", "start", "stop", "placements", "weights"], rows)


@app.command("report")
def report_experiment(
    name: Annotated[str, typer.Argument(help="The experiment.")],
    phase: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="An earlier phase; by default the last.")
    ] = None,
    as_json: Json = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Plot the lift over time: PNG, SVG or PDF.")
    ] = None,
    broker: options.Broker = None,
    namespace: options.Namespace = None,
    config: options.Config = None,
) -> None:
    """Compare the arms of an experiment, and say what can be concluded."""
    import asyncio

    from yoda_stream.cli.common import format_utc, load_command_settings
    from yoda_stream.experiments.display import print_report

    settings = load_command_settings(config, broker=broker, namespace=namespace)
    if plot:
        from yoda_stream.evaluation.plots import check_plot_path
        from yoda_stream.experiments.plots import plot_lift

        check_plot_path(plot)
    report = asyncio.run(_compute_report(settings, name, phase))
    if as_json:
        _print_json(report)
    else:
        end = "now" if report.stop_ms is None else format_utc(report.stop_ms)
        print(f"{name}, phase {report.phase}: from {format_utc(report.start_ms)} to {end}\n")
        print_report(report)
    if plot:
        plot_lift(report, plot)


@app.command("attribution")
def report_attribution(
    days: Annotated[
        float | None,
        typer.Option(min=0, max=3650, metavar="N", help="The last N days; by default all history."),
    ] = None,
    window_days: Annotated[
        float,
        typer.Option(min=0, max=3650, metavar="N", help="How long a click can earn a purchase."),
    ] = 7,
    as_json: Json = False,
    broker: options.Broker = None,
    namespace: options.Namespace = None,
    config: options.Config = None,
) -> None:
    """Report impressions, clicks, orders and revenue by placement, from events' list_id."""
    import asyncio

    from yoda_stream.cli.common import format_utc, load_command_settings
    from yoda_stream.common.clock import DAY_MS, get_epoch_ms
    from yoda_stream.experiments.display import print_attribution

    settings = load_command_settings(config, broker=broker, namespace=namespace)
    since_ms = 0 if days is None else get_epoch_ms() - round(days * DAY_MS)
    report = asyncio.run(_compute_attribution(settings, window_days, since_ms))
    if as_json:
        _print_json(report)
        return
    if report.start_ms:
        print(f"from {format_utc(report.start_ms)} to now\n")
    print_attribution(report)


def _print_json(value: object) -> None:
    import msgspec

    print(msgspec.json.format(msgspec.json.encode(value)).decode())


async def _read_registry(settings: Settings) -> ModelRegistryState:
    from yoda_stream.kafka.admin.topics import ensure_topics
    from yoda_stream.kafka.stores.model_transfer import ModelReader

    await ensure_topics(settings, create=False)
    async with ModelReader.open(settings) as reader:
        return reader.registry


def _find_phase(registry: ModelRegistryState, name: str, number: int | None) -> Phase:
    phases = [phase for phase in registry.phases if phase.name == name]
    if not phases:
        known = ", ".join(sorted({phase.name for phase in registry.phases})) or "none"
        raise InputError(f"no worker has run an experiment {name!r}; those recorded are: {known}")
    if number and number > len(phases):
        raise InputError(f"--phase is {number}, but the last phase of {name!r} is {len(phases)}")
    return phases[number - 1] if number else phases[-1]


async def _compute_report(settings: Settings, name: str, number: int | None) -> ExperimentReport:
    from yoda_stream.kafka.stores.experiment_results import ResultsReader

    registry = await _read_registry(settings)
    phase = _find_phase(registry, name, number)
    results = registry.get_results(phase)
    if results.progress.is_erased and results.report and phase.stop_ms:
        results.report.warnings.append("its outcomes have expired, so this is its last report")
        return results.report
    async with ResultsReader.open(settings) as reader:
        return await reader.compute_report(phase, registry)


async def _compute_attribution(
    settings: Settings, window_days: float, since_ms: int
) -> AttributionReport:
    from yoda_stream.kafka.admin.topics import ensure_topics
    from yoda_stream.kafka.stores.experiment_results import ResultsReader

    await ensure_topics(settings, create=False)
    async with ResultsReader.open(settings) as reader:
        return await reader.compute_attribution(window_days, since_ms)
