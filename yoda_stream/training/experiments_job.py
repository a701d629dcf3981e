"""The leader's job for experiments: stores their outcomes, publishes reports, and expires both."""

from yoda_stream.common.clock import get_epoch_ms
from yoda_stream.experiments.phases import Phase
from yoda_stream.experiments.progress import ArchiveProgress, is_expired
from yoda_stream.kafka.client.factory import open_producer
from yoda_stream.kafka.protocol.batch_header import BATCH_BYTES
from yoda_stream.kafka.stores.experiment_results import ResultsReader
from yoda_stream.kafka.stores.model_log import ModelRegistryState, ResultsRecord
from yoda_stream.kafka.stores.model_transfer import ModelWriter
from yoda_stream.settings import Settings
from yoda_stream.training.launcher import JobReport


def list_due_phases(registry: ModelRegistryState, settings: Settings) -> list[Phase]:
    """Return the phases in `registry` with outcomes to store, or to expire under `settings`."""
    now_ms = get_epoch_ms()
    due_phases = []
    for phase in registry.phases:
        progress = registry.get_results(phase).progress
        if is_expired(phase, settings.kafka.experiment_days, now_ms):
            is_due = not progress.is_erased
        else:
            is_due = not progress.is_final
        if is_due:
            due_phases.append(phase)
    return due_phases


async def update_experiments(settings: Settings) -> JobReport:
    """Bring the stored outcomes and the report of each due phase of `settings` up to date."""
    async with (
        ModelWriter.open(settings) as ledger,
        ResultsReader.open(settings) as reader,
        open_producer(settings, max_batch_size=BATCH_BYTES) as producer,
    ):
        phases = list_due_phases(ledger.reader.registry, settings)
        for phase in phases:
            results = ledger.reader.registry.get_results(phase)
            progress = results.progress
            report = results.report
            if not progress.is_final:
                progress = await reader.archive_outcomes(producer, phase, progress)
                # Saved first: the report needs more memory, and may fail.
                registry = await ledger.append_record(ResultsRecord(phase.key, progress, report))
                report = await reader.compute_report(phase, registry)
            if is_expired(phase, settings.kafka.experiment_days, get_epoch_ms()):
                if reader.store:
                    await reader.store.erase_phase(producer, phase)
                progress = ArchiveProgress(is_erased=True)
            await ledger.append_record(ResultsRecord(phase.key, progress, report))
    return JobReport("published", ", ".join(phase.key for phase in phases))
