"""Loading of the schemas that a batch of source records needs, through a registry outage."""

import asyncio
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

from yoda_stream.inputs.records.outcomes import RegistryError

if TYPE_CHECKING:
    from yoda_stream.inputs.schema_registry.decoder import SchemaDecoder

_RETRY_INTERVAL_S = 2

log = logging.getLogger(__name__)


async def wait_for_schemas(
    decoder: SchemaDecoder, topic: str, messages: Sequence[bytes | None], waiting_topics: set[str]
) -> None:
    """Return when the registry has answered for each schema of `messages` that `decoder` lacks.

    Their `topic` is in `waiting_topics` from the first failure until then.
    """
    while prefixes := decoder.find_missing_prefixes(messages):
        try:
            await asyncio.to_thread(decoder.load_schemas, prefixes)
            break
        except RegistryError as error:
            waiting_topics.add(topic)
            details = {"topic": topic, "cause": str(error)}
            log.warning("ingest waits for the schema registry", extra=details)
            await asyncio.sleep(_RETRY_INTERVAL_S)
    if topic in waiting_topics:
        waiting_topics.remove(topic)
        log.info("the schema registry answers; ingest resumes", extra={"topic": topic})
