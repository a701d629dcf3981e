"""The outcomes of a record that yields no click or item."""

import msgspec

from yoda_stream.errors import InputError, YodaError

_MAX_VALUE_LENGTH = 60


class Skip(msgspec.Struct, frozen=True):
    """A record that is counted but is not an error. `reason` may contain the event's name."""

    reason: str
    is_unmapped_type: bool = False


class Rejection(msgspec.Struct, frozen=True):
    """An invalid record. Only `value` contains data, so `reason` is safe to log or publish."""

    reason: str
    value: str | None = None


class RecordError(InputError):
    """One record is invalid because of `reason`, with the offending `value` if there is one.

    Callers that read many records report `rejection` and continue.
    """

    def __init__(self, reason: str, value: object = None) -> None:
        super().__init__(reason)
        self.rejection = Rejection(reason, None if value is None else format_value(value))


class RegistryError(YodaError):
    """The schema registry gives no definite answer. The records that need it are not at fault."""


EMPTY_RECORD = Skip("empty record")
ABSENT_DELETION = Skip("deletion of an item that is not there")


def format_value(value: object) -> str:
    """Return `value` quoted and truncated to one short line, with control characters escaped."""
    text = repr(value[: _MAX_VALUE_LENGTH + 1] if isinstance(value, str) else value)
    return text if len(text) <= _MAX_VALUE_LENGTH else text[:_MAX_VALUE_LENGTH] + "..."
