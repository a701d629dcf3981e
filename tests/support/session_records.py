"""Reading single records of the sessions and history topics."""

from yoda_stream.engine.sessions.frames import summarize_records


def summarize_record(record):
    """Return the `SessionSummary` of `record`, a key and a value that is not damaged."""
    _, value = record
    (summary,) = summarize_records([value])
    return summary
