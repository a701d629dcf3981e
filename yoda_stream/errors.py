"""Errors that a user can act on."""


class YodaError(Exception):
    """Base class. The message is one line that names the location and the cause."""


class SettingsError(YodaError):
    """A setting is unknown or invalid."""


class InputError(YodaError):
    """An event, a catalogue row or a file cannot be read."""


class ModelError(YodaError):
    """A model cannot be trained, or its file is not safe to serve."""


class BrokerError(YodaError):
    """Kafka is unreachable, denies access, or has a configuration that would lose data."""


class SpillError(YodaError):
    """Temporary data cannot be written under `cache_dir`, usually because the disk is full."""
