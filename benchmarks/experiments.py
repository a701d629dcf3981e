"""Error rates of simulated experiments, and the time of reports on 10 million events."""

import asyncio
import dataclasses
import time

import polars as pl

from benchmarks.harness import Measurement, Options, main
from benchmarks.importing import time_command
from benchmarks.rig import get_shop, open_deployment
from tests.support.experiments import Scenario, run_experiments_job, start_experiments
from yoda_stream.common.clock import MINUTE_MS, get_epoch_ms
from yoda_stream.demo.broker import LocalBroker
from yoda_stream.kafka.stores.history_import import import_clicks

_RUN_COUNT = 1000
_EVENT_COUNT = 10_000_000
_SESSION_COUNT = 1_750_000
_MAX_ERROR_PERCENT = 5
_MAX_REPORT_S = 60
_LIST_CLICK_PERIOD = 10
_SCENARIOS = {
    "A/A": Scenario(),
    "A/A, split 90 to 10": Scenario(treatment_share=0.1),
    "A/A, a million visitors": Scenario(visitor_count=1_000_000),
    "5% more buyers": Scenario(conversion_lift=0.05),
    "20% more buyers": Scenario(conversion_lift=0.2),
    "5% larger orders": Scenario(order_value_lift=0.05),
    "20% larger orders": Scenario(order_value_lift=0.2),
}


def measure_error_rates() -> list[Measurement]:
    measurements = []
    for label, scenario in _SCENARIOS.items():
        miss_rate, decision_rate = scenario.measure_rates(_RUN_COUNT)
        measurements += [
            Measurement(
                f"{label}: runs whose interval ever misses the true lift",
                100 * miss_rate,
                "%",
                at_most=_MAX_ERROR_PERCENT,
            ),
            Measurement("  runs that ever declare a winner", 100 * decision_rate, "%"),
        ]
    return measurements


def generate_events(event_count: int) -> pl.DataFrame:
    """Return events of the next minutes. Visitors have two sessions, and a tenth name a list."""
    session_count = _SESSION_COUNT * event_count // _EVENT_COUNT
    events = get_shop().generate_history(session_count).head(event_count)
    session_number = pl.col("session_id").str.extract(r"-(\d+)").cast(pl.Int64)
    row = pl.int_range(pl.len())
    return events.with_columns(
        ts=get_epoch_ms() + MINUTE_MS + row * MINUTE_MS // pl.len(),
        visitor_id=pl.format("v{}", session_number // 2),
        list_id=pl.when(row % _LIST_CLICK_PERIOD == 0).then(
            pl.format("home.trial.control.{}", row.cast(pl.String).str.zfill(16))
        ),
    )


def measure_reports(broker: LocalBroker, event_count: int) -> list[Measurement]:
    with open_deployment(broker) as deployment:
        settings = deployment.stream.settings
        deployment.stream.upsert_items(get_shop().build_catalog())
        start_experiments(settings, {"trial": {"arms": {"control": {}, "treatment": {}}}})
        events = generate_events(event_count)
        label = f"{len(events):,} events"
        asyncio.run(import_clicks(settings, events))
        del events

        def time_report(description: str, *arguments: str) -> list[Measurement]:
            wall, cpu = time_command(
                deployment, f"{label}: {description}", "experiments", *arguments
            )
            return [dataclasses.replace(wall, at_most=_MAX_REPORT_S), cpu]

        measurements = time_report("report, from history", "report", "trial")
        measurements += time_report("attribution", "attribution")
        start_s = time.process_time()
        run_experiments_job(settings)
        job_s = time.process_time() - start_s
        measurements.append(Measurement(f"{label}: the leader's first update, CPU", job_s, "s"))
        return measurements + time_report("report, from stored outcomes", "report", "trial")


def run_benchmark(options: Options) -> list[Measurement]:
    with LocalBroker() as broker:
        event_count = _EVENT_COUNT if options.full else _EVENT_COUNT // 10
        return measure_reports(broker, event_count) + measure_error_rates()


if __name__ == "__main__":
    main(run_benchmark)
