"""Settings, from `yoda.toml`, `YODA_*` variables and flags, in increasing order of precedence."""

import difflib
import os
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError, ValidationInfo, field_validator
from pydantic_core import ErrorDetails
from pydantic_settings import BaseSettings, EnvSettingsSource, exceptions

from yoda_stream.errors import SettingsError
from yoda_stream.limits import MAX_TOP
from yoda_stream.settings.base import Section
from yoda_stream.settings.compaction import CompactionSettings
from yoda_stream.settings.experiments import Experiments, check_experiments
from yoda_stream.settings.inputs import InputSettings
from yoda_stream.settings.kafka import KafkaSettings
from yoda_stream.settings.model import ModelSettings
from yoda_stream.settings.profiles import ProfileSettings
from yoda_stream.settings.rules import DEFAULT_PLACEMENTS, IncludedFields, Placements, Rules
from yoda_stream.settings.sessions import SessionSettings
from yoda_stream.settings.web import WebSettings
from yoda_stream.settings.worker import WorkerSettings

DEFAULT_FILE = Path("yoda.toml")
_MAX_PORT = 65535
_MIN_TYPO_SIMILARITY = 0.8


class Settings(Section):
    """All settings: the top-level options and one section for each subsystem."""

    broker: str = "127.0.0.1:9092"
    """Kafka's bootstrap servers: a comma-separated list of `HOST:PORT`."""
    namespace: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$")] = "yoda"
    """The prefix of every topic, group and transactional id."""
    cache_dir: Path = Field(default_factory=lambda: _get_cache_home() / "yoda-stream")
    """The only directory written to. It holds models, spilled data and the local broker's jars."""
    top: Annotated[int, Field(ge=1, le=MAX_TOP)] = 10
    """The number of items in a list."""
    exclude: Literal["none", "current", "seen"] = "current"
    """`current` excludes the current item and purchases; `seen`, every item in the session."""
    include: IncludedFields = []
    """Catalogue fields to include with each recommended item, such as `["title", "price"]`."""
    rules: Rules = Rules()
    placements: Placements = DEFAULT_PLACEMENTS
    """The strategy, length, exclusions and rules of each widget, for the read API."""
    experiments: Experiments = {}
    """Named A/B tests, which start, change and stop as the settings reload."""

    model: ModelSettings = ModelSettings()
    sessions: SessionSettings = SessionSettings()
    profiles: ProfileSettings = ProfileSettings()
    inputs: InputSettings = InputSettings()
    kafka: KafkaSettings = KafkaSettings()
    worker: WorkerSettings = WorkerSettings()
    compaction: CompactionSettings = CompactionSettings()
    web: WebSettings = WebSettings()

    @property
    def profile_days(self) -> float:
        """`profiles.days`, or its default."""
        return self.profiles.days or self.kafka.history_days

    @field_validator("broker")
    @classmethod
    def _check_broker(cls, value: str) -> str:
        servers = [server.strip() for server in value.split(",")]
        for server in servers:
            match = re.fullmatch(r"(?:[\w.-]+|\[[\da-fA-F:]+\]):(\d{1,5})", server)
            if not match or not 0 < int(match[1]) <= _MAX_PORT:
                raise ValueError("expected HOST:PORT, or a comma-separated list of them")
        return ",".join(servers)

    @field_validator("experiments")
    @classmethod
    def _check_experiments(cls, value: Experiments, info: ValidationInfo) -> Experiments:
        if "placements" in info.data:  # Otherwise they have an error of their own.
            check_experiments(value, info.data["placements"])
        return value


class _EnvironmentSettings(BaseSettings, Settings):
    model_config = {"env_prefix": "YODA_", "env_nested_delimiter": "__"}


def find_settings_file(path: Path | str | None = None) -> Path | None:
    """Return `path` if given, else `$YODA_CONFIG`, else `yoda.toml` if that exists."""
    if path is None and (configured_path := os.environ.get("YODA_CONFIG")):
        return Path(configured_path)
    if path is not None:
        return Path(path)
    return DEFAULT_FILE if DEFAULT_FILE.exists() else None


def load_settings(path: Path | str | None = None, /, **flags: Any) -> Settings:
    """Load the settings from the TOML file `path`, the environment and `flags`.

    The flag `web__port=1` sets `web.port`; a flag that is `None` is ignored.
    """
    values: dict[str, Any] = {}
    if path := find_settings_file(path):
        try:
            values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except OSError as error:
            raise SettingsError(f"{path}: {error.strerror}") from error
        except ValueError as error:
            raise SettingsError(f"{path}: {error}") from error
    _reject_misspelled_variables()
    try:
        _merge_nested(values, EnvSettingsSource(_EnvironmentSettings)())
    except exceptions.SettingsError as error:
        raise SettingsError(f"YODA_* variables: {error}") from error
    for name, value in flags.items():
        if value is not None:
            for key in reversed(name.split("__")):
                value = {key: value}
            _merge_nested(values, value)
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        raise SettingsError("; ".join(map(_format_validation_error, error.errors()))) from None


def _get_cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


def _merge_nested(target: dict[str, Any], values: dict[str, Any]) -> None:
    for key, value in values.items():
        if isinstance(value, dict) and isinstance(target.get(key), dict):
            _merge_nested(target[key], value)
        else:
            target[key] = value


def _list_setting_names(section: type[BaseModel], prefix: str = "") -> list[str]:
    names = []
    for name, field in section.model_fields.items():
        names.append(prefix + name)
        if isinstance(field.default, BaseModel):
            names += _list_setting_names(type(field.default), f"{prefix}{name}.")
    return names


def _reject_misspelled_variables() -> None:
    """Reject only near matches, since Kubernetes sets `YODA_*` for a service of that name."""
    for variable, value in os.environ.items():
        prefix, _, name = variable.lower().replace("__", ".").partition("_")
        is_read = name.partition(".")[0] in Settings.model_fields or name == "config"
        if prefix != "yoda" or is_read or value.startswith("tcp://"):
            continue
        known_names = [*_list_setting_names(Settings), "config"]
        if matches := difflib.get_close_matches(name, known_names, 1, _MIN_TYPO_SIMILARITY):
            suggestion = "YODA_" + matches[0].replace(".", "__").upper()
            raise SettingsError(f"unknown variable {variable}; did you mean {suggestion}?")


def _format_validation_error(error: ErrorDetails) -> str:
    """Describe `error` without the offending value, which may be a secret."""
    name = ".".join(map(str, error["loc"]))
    if error["type"] != "extra_forbidden":
        return f'setting "{name}": {error["msg"].removeprefix("Value error, ")}'
    matches = difflib.get_close_matches(name, _list_setting_names(Settings), n=1)
    return f'unknown setting "{name}"' + (f'; did you mean "{matches[0]}"?' if matches else "")
