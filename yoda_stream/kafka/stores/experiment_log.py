"""Records in the ledger which experiments run."""

from yoda_stream.experiments.phases import Definition, get_running_definitions
from yoda_stream.kafka.client.factory import open_producer
from yoda_stream.kafka.stores.model_log import ExperimentsRecord
from yoda_stream.kafka.stores.model_transfer import ModelReader, ModelWriter
from yoda_stream.settings import Settings


async def record_experiments(settings: Settings, definitions: dict[str, Definition]) -> None:
    """Record in the ledger of `settings` that exactly `definitions` run, unless it says so."""
    async with ModelReader.open(settings) as reader:
        if get_running_definitions(reader.registry.phases) != definitions:
            async with open_producer(settings) as producer:
                writer = ModelWriter(settings, reader, producer)
                await writer.append_record(ExperimentsRecord(definitions))
